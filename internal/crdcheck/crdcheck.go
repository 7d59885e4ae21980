// Package crdcheck finds out what a CRD's new form would do to the objects that are stored under it.
package crdcheck

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apiextensions-apiserver/pkg/apis/apiextensions"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	structural "k8s.io/apiextensions-apiserver/pkg/apiserver/schema"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/defaulting"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/pruning"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/validation"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/plan"
)

const (
	pageSize = 500
	// maxLosses bounds the values that are named. More may exist.
	maxLosses = 10
)

func refuse(format string, args ...any) error {
	return plan.Lasting(fmt.Errorf("the CRD cannot be updated: "+format, args...))
}

// Findings are what is wrong short of a refusal.
type Findings struct {
	// Losses name stored values that the new schema would drop.
	Losses []string
	// Violation is a stored object that fails the new schema, which a conversion webhook may yet put right.
	Violation string
}

type crd = extensionsv1.CustomResourceDefinition

// Check reads the stored objects page by page.
func Check(ctx context.Context, reader client.Reader, live, next *crd, converts bool) (Findings, error) {
	var findings Findings
	for _, stored := range live.Status.StoredVersions {
		if !slices.ContainsFunc(next.Spec.Versions, named(stored)) {
			return findings, refuse("risk of data loss updating %q: new CRD removes version %s that is listed as a stored version on the existing CRD", live.Name, stored)
		}
	}
	for _, old := range live.Spec.Versions {
		for _, version := range next.Spec.Versions {
			kept := version.Name == old.Name && version.Served
			// Without a webhook, an object moves to a new storage version unchanged, and is pruned by that one's schema.
			moves := old.Storage && version.Storage && !converts
			if !old.Served || !kept && !moves || version.Schema == nil || equality.Semantic.DeepEqual(old.Schema, version.Schema) {
				continue
			}
			inspect, err := newInspector(version.Schema.OpenAPIV3Schema, kept, &findings)
			if err != nil {
				return findings, refuse("schema of version %s: %w", version.Name, err)
			}
			if err := each(ctx, reader, live, old.Name, inspect); err != nil {
				return findings, fmt.Errorf("reading the objects of %s: %w", live.Name, err)
			}
		}
	}
	if findings.Violation != "" && !converts {
		return findings, refuse("error validating existing CRs against new CRD's schema for %q: updated validation is too restrictive: %s", live.Name, findings.Violation)
	}
	return findings, nil
}

func named(name string) func(extensionsv1.CustomResourceDefinitionVersion) bool {
	return func(v extensionsv1.CustomResourceDefinitionVersion) bool { return v.Name == name }
}

func shapeOf(props *extensionsv1.JSONSchemaProps) (*apiextensions.JSONSchemaProps, *structural.Structural, error) {
	internal := &apiextensions.JSONSchemaProps{}
	if err := extensionsv1.Convert_v1_JSONSchemaProps_To_apiextensions_JSONSchemaProps(props, internal, nil); err != nil {
		return nil, nil, err
	}
	shape, err := structural.NewStructural(internal)
	return internal, shape, err
}

// newInspector treats an object as the API server would: it prunes, defaults and validates.
func newInspector(props *extensionsv1.JSONSchemaProps, validate bool, findings *Findings) (func(*unstructured.Unstructured), error) {
	internal, shape, err := shapeOf(props)
	if err != nil {
		return nil, err
	}
	validator, _, err := validation.NewSchemaValidator(internal)
	return func(object *unstructured.Unstructured) {
		name := object.GetKind() + " " + strings.TrimPrefix(object.GetNamespace()+"/"+object.GetName(), "/")
		for _, path := range pruning.PruneWithOptions(object.Object, shape, true, structural.UnknownFieldPathOptions{TrackUnknownFieldPaths: true}) {
			if loss := path + " of " + name; len(findings.Losses) < maxLosses && !slices.Contains(findings.Losses, loss) {
				findings.Losses = append(findings.Losses, loss)
			}
		}
		if !validate || findings.Violation != "" {
			return
		}
		defaulting.PruneNonNullableNullsWithoutDefaults(object.Object, shape)
		defaulting.Default(object.Object, shape)
		// The fields and not their values: the object may be another tenant's.
		var faults []string
		for _, fault := range validation.ValidateCustomResource(nil, object.Object, validator) {
			faults = append(faults, fault.Field+": "+fault.Type.String())
		}
		if slices.Sort(faults); len(faults) > 0 {
			findings.Violation = name + ": " + strings.Join(faults[:min(len(faults), maxLosses)], ", ")
		}
	}, err
}

func each(ctx context.Context, reader client.Reader, live *crd, version string, visit func(*unstructured.Unstructured)) error {
	for token := ""; ; {
		page := &unstructured.UnstructuredList{}
		page.SetGroupVersionKind(schema.GroupVersionKind{Group: live.Spec.Group, Version: version, Kind: live.Spec.Names.Kind + "List"})
		if err := reader.List(ctx, page, client.Limit(pageSize), client.Continue(token)); err != nil {
			return err
		}
		for i := range page.Items {
			visit(&page.Items[i])
		}
		if token = page.GetContinue(); token == "" {
			return nil
		}
	}
}
