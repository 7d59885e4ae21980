package main

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"

	"davit.dev/davit/internal/naming"
	"davit.dev/davit/test/harness"
	"davit.dev/davit/test/publish"
)

// The size of the generated catalog.
const (
	versions    = 20
	iconBytes   = 9_000
	csvBytes    = 25_000
	crdBytes    = 45_000
	upgradeHops = 5
	repeats     = 5
)

func (b *bench) packageName(i int) string { return fmt.Sprintf("%s-%04d", b.run, i) }

func (b *bench) csvName(i, version int) string {
	return fmt.Sprintf("%s.v1.%d.0", b.packageName(i), version)
}

// prose is text of about that length that compresses no better than real descriptions do.
func prose(length int) string {
	var text strings.Builder
	for text.Len() < length {
		text.WriteString("The operator reconciles field " + rand.Text()[:8] + " of each resource. ")
	}
	return text.String()
}

// bundle has a large CSV and CRD only if it is to be installed. The catalog says the same of it either way.
func (b *bench) bundle(i, version int, installed bool) publish.Files {
	pkg := b.packageName(i)
	crd := harness.NewCRD(pkg+".example.com", nil, "v1")
	csv := harness.NewCSV(pkg, fmt.Sprintf("1.%d.0", version), harness.Owns(crd), harness.Permits(harness.Rule("pods")), harness.ClusterPermits(harness.Rule("nodes")))
	csv.Spec.Description = prose(2_000)
	if version > 0 {
		csv.Spec.Replaces = b.csvName(i, version-1)
	}
	if installed {
		csv.Spec.Keywords = []string{prose(csvBytes - len(naming.JSON(csv)))}
		const perField = 250
		for field := range crdBytes / perField {
			crd.Spec.Versions[0].Schema.OpenAPIV3Schema.Properties["spec"].Properties[fmt.Sprint("field", field)] = extensionsv1.JSONSchemaProps{Type: "string", Description: prose(perField - 80)}
		}
	}
	return publish.Bundle(pkg, csv, crd)
}

// publish pushes the catalog, and those of its bundles that the workloads install.
func (b *bench) publish(ctx context.Context, image string) error {
	listing := publish.Listing{Repository: "registry.example/" + b.run}
	for i := range b.packages {
		for version := range versions {
			installed := i < installedPackages && version == versions-1 || i == repeats && version >= versions-1-upgradeHops
			files := b.bundle(i, version, installed)
			reference, err := listing.Add(files)
			if err == nil && installed {
				err = b.registry.Bundle(ctx, reference, files)
			}
			if err != nil {
				return err
			}
		}
	}
	icon := map[string]string{"mediatype": "image/svg+xml", "base64data": base64.StdEncoding.EncodeToString([]byte(prose(iconBytes)))}
	files, err := listing.Files(func(value any) ([]byte, error) { return append(naming.JSON(value), '\n'), nil }, ".json", map[string]any{"icon": icon})
	if err != nil {
		return err
	}
	if b.base == "" {
		return b.registry.CatalogFiles(ctx, image, files)
	}
	reference, err := name.ParseReference(b.base, name.Insecure)
	if err != nil {
		return err
	}
	base, err := remote.Image(reference, remote.WithContext(ctx))
	if err == nil {
		_, err = b.registry.PushOnto(ctx, image, base, files.Under("configs"))
	}
	return err
}
