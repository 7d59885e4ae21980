package crdcheck

import (
	"context"
	"fmt"
	"slices"

	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

type (
	// CRD is a CustomResourceDefinition.
	CRD = extensionsv1.CustomResourceDefinition
	// Version is one of a CRD's versions.
	Version = extensionsv1.CustomResourceDefinitionVersion
	// Objects are some of a CRD's custom resources.
	Objects = []unstructured.Unstructured
)

// PageSize is how many objects are asked for at a time.
const PageSize = 500

// VersionOf returns a CRD's version of that name, or nil.
func VersionOf(crd *CRD, name string) *Version {
	return findVersion(crd, func(version Version) bool { return version.Name == name })
}

// StorageVersion returns the version at which a CRD's objects are written. It is nil only for an invalid CRD.
func StorageVersion(crd *CRD) *Version {
	return findVersion(crd, func(version Version) bool { return version.Storage })
}

// ReadableVersion returns the served version that is least likely to need a conversion webhook, or nil.
func ReadableVersion(crd *CRD) *Version {
	if storage := StorageVersion(crd); storage != nil && storage.Served {
		return storage
	}
	return findVersion(crd, func(version Version) bool { return version.Served })
}

func findVersion(crd *CRD, matches func(Version) bool) *Version {
	at := slices.IndexFunc(crd.Spec.Versions, matches)
	if at < 0 {
		return nil
	}
	return &crd.Spec.Versions[at]
}

// HasWebhook reports whether a webhook converts a CRD's objects.
func HasWebhook(crd *CRD) bool {
	return crd.Spec.Conversion != nil && crd.Spec.Conversion.Strategy == extensionsv1.WebhookConverter
}

// ListKind is the kind of a list of a CRD's objects.
func ListKind(crd *CRD, version string) schema.GroupVersionKind {
	return schema.GroupVersionKind{Group: crd.Spec.Group, Version: version, Kind: crd.Spec.Names.Kind + "List"}
}

// Each visits every object of a CRD, as one version shows it.
func Each(ctx context.Context, reader client.Reader, crd *CRD, version string, visit func(*unstructured.Unstructured)) error {
	return eachPage(ctx, reader, crd, version, func(objects Objects) error {
		for i := range objects {
			visit(&objects[i])
		}
		return nil
	})
}

func eachPage(ctx context.Context, reader client.Reader, crd *CRD, version string, visit func(Objects) error) error {
	token := ""
	for {
		page := &unstructured.UnstructuredList{}
		page.SetGroupVersionKind(ListKind(crd, version))
		if err := reader.List(ctx, page, client.Limit(PageSize), client.Continue(token)); err != nil {
			return fmt.Errorf("reading the objects of %s: %w", crd.Name, err)
		}
		if len(page.Items) > 0 {
			if err := visit(page.Items); err != nil {
				return err
			}
		}
		token = page.GetContinue()
		if token == "" {
			return nil
		}
	}
}
