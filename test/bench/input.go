package main

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"

	"davit.dev/davit/internal/naming"
	"davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

// The size of the generated input.
const (
	versions         = 20
	head             = versions - 1
	iconBytes        = 9_000
	descriptionBytes = 2_000
	csvBytes         = 25_000
	crdBytes         = 45_000
)

// prose is text of about that length that compresses no better than real descriptions do. One seed always gives the same.
func prose(seed string, length int) string {
	random := rand.New(rand.NewChaCha8(sha256.Sum256([]byte(seed))))
	var text strings.Builder
	for text.Len() < length {
		fmt.Fprintf(&text, "The operator reconciles field %010x of each resource. ", random.Uint64()>>24)
	}
	return text.String()
}

func icon(seed string) v1alpha1.Icon {
	return v1alpha1.Icon{MediaType: "image/svg+xml", Data: base64.StdEncoding.EncodeToString([]byte(prose(seed+" icon", iconBytes)))}
}

// release is one version of a package. It replaces the one before, and owns a CRD.
type release struct {
	pkg     string
	version int
}

func (r release) csvName() string  { return fmt.Sprintf("%s.v1.%d.0", r.pkg, r.version) }
func (r release) apiGroup() string { return r.pkg + ".example.com" }

func (r release) crd() *extensionsv1.CustomResourceDefinition {
	return harness.NewCRD(r.apiGroup(), nil, "v1")
}

// csv has what a catalog says of the release.
func (r release) csv(options ...harness.Option) *harness.CSV {
	csv := harness.NewCSV(r.pkg, fmt.Sprintf("1.%d.0", r.version),
		harness.Deploys(r.pkg), harness.Owns(r.crd()), harness.Permits(harness.Rule("pods")), harness.ClusterPermits(harness.Rule("nodes")))
	strategy := &csv.Spec.InstallStrategy.StrategySpec
	// Operators that share a namespace do not share an account.
	strategy.Permissions[0].ServiceAccountName, strategy.ClusterPermissions[0].ServiceAccountName = r.pkg, r.pkg
	csv.Spec.Description = prose(csv.Name, descriptionBytes)
	if r.version > 0 {
		csv.Spec.Replaces = release{r.pkg, r.version - 1}.csvName()
	}
	for _, option := range options {
		option(csv)
	}
	return csv
}

// fullCSV has its weight where real ones do: in the icon, the description and the examples.
func (r release) fullCSV(options ...harness.Option) *harness.CSV {
	csv := r.csv(options...)
	csv.Spec.Icon = []v1alpha1.Icon{icon(r.pkg)}
	note := prose(csv.Name+" example", csvBytes-len(naming.JSON(csv)))
	csv.Annotations = map[string]string{"alm-examples": string(naming.JSON([]any{
		map[string]any{"apiVersion": r.apiGroup() + "/v1", "kind": "Widget", "metadata": map[string]string{"name": "example"}, "spec": map[string]string{"field0": note}},
	}))}
	return csv
}

// fullCRD differs from one version to the next in its descriptions.
func (r release) fullCRD() *extensionsv1.CustomResourceDefinition {
	crd := r.crd()
	describeFields(crd.Spec.Versions[0].Schema.OpenAPIV3Schema.Properties["spec"], r.csvName(), crdBytes)
	return crd
}

// describeFields adds string fields to an object's schema, of about that many bytes in all.
func describeFields(object extensionsv1.JSONSchemaProps, seed string, bytes int) {
	const perField = 250
	for i := range bytes / perField {
		name := fmt.Sprint("field", i)
		object.Properties[name] = extensionsv1.JSONSchemaProps{Type: "string", Description: prose(seed+name, perField-80)}
	}
}

// outline is enough of a bundle for the catalog's entry, and much quicker to make than the whole.
func (r release) outline(options ...harness.Option) publish.Files {
	return publish.Bundle(r.pkg, r.csv(options...), r.crd())
}

func (r release) bundle(options ...harness.Option) publish.Files {
	return publish.Bundle(r.pkg, r.fullCSV(options...), r.fullCRD())
}
