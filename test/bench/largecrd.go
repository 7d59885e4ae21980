package main

import (
	"context"
	"errors"
	"fmt"

	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/test/bench/figures"
	"davit.dev/davit/tools/publish"
)

// largeCRD is 2 MiB as YAML, for it is nested as real ones are, and 1.2 MiB as JSON, where etcd takes 1.5. Each version adds a field.
func (r release) largeCRD() *extensionsv1.CustomResourceDefinition {
	crd := r.crd()
	object := crd.Spec.Versions[0].Schema.OpenAPIV3Schema.Properties["spec"]
	describeFields(object, r.pkg, crdBytes)
	for version := range r.version {
		object.Properties[fmt.Sprint("added", version)] = extensionsv1.JSONSchemaProps{Type: "string"}
	}
	for range 3 {
		object.Properties["template"] = extensionsv1.JSONSchemaProps{Type: "object", Properties: map[string]extensionsv1.JSONSchemaProps{}}
		object = object.Properties["template"]
	}
	describeFields(object, r.pkg, 1_350_000)
	return crd
}

// crdUpgrade times an upgrade of a large CRD with stored objects, from the moment that the CatalogSource names the image that offers it.
func (b *bench) crdUpgrade(ctx context.Context, objects int) (measured, error) {
	pkg := fmt.Sprint(b.name, "-crd", objects)
	var bundles []publish.Files
	for version := range 2 {
		r := release{pkg, version}
		bundles = append(bundles, publish.Bundle(pkg, r.fullCSV(), r.largeCRD()))
	}
	first, next, nextCatalog := release{pkg, 0}, release{pkg, 1}, pkg+"-next"
	b.deleteAtEnd(first.crd())
	outline := func(version int) publish.Files { return release{pkg, version}.outline() }
	if err := errors.Join(b.pushListing(ctx, nextCatalog, 2, outline), b.offer(ctx, pkg, 1, outline, bundles...)); err != nil {
		return nil, err
	}
	namespaces, err := b.groups(ctx, 1, ownNamespace)
	if err != nil {
		return nil, err
	}
	if _, err := b.subscribe(ctx, b.order(pkg, namespaces[0], first)); err != nil {
		return nil, err
	}
	spec := map[string]any{}
	for i := range 10 {
		spec[fmt.Sprint("field", i)] = prose(fmt.Sprint(i), 100)
	}
	err = each(objects, writers, func(i int) error {
		return b.Create(ctx, &unstructured.Unstructured{Object: map[string]any{
			"apiVersion": first.apiGroup() + "/v1", "kind": "Widget", "spec": spec,
			"metadata": map[string]any{"namespace": namespaces[0], "name": fmt.Sprint("widget", i)},
		}})
	})
	return func() (timings, error) {
		taken, err := succeeded(b.order(pkg, namespaces[0], next).csv()).time(ctx, b, func() error {
			return b.Patch(ctx, b.source(pkg), client.RawPatch(client.Merge.Type(), fmt.Appendf(nil, `{"spec": {"image": %q}}`, b.catalogImage(nextCatalog))))
		})
		return timings{figures.Time("upgraded", taken).Of(0, len(bundles[1]["manifests/01.yaml"]))}, err
	}, err
}
