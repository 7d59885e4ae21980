// Package deploy holds the Helm chart that installs Davit, and renders it without Helm.
package deploy

import (
	"bytes"
	"embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"text/template"

	"github.com/operator-framework/api/crds"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/yaml"

	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
)

// Name is that of Davit's Deployment and of most of its other objects.
const Name = "davit"

// Defaults of Values.
const (
	DefaultNamespace = "olm"
	DefaultImage     = "davit.dev/davit:latest"
)

//go:embed chart
var chart embed.FS

var manifests = template.Must(template.New("davit.yaml").Option("missingkey=error").Funcs(template.FuncMap{
	"toJson": func(value any) string { return string(naming.JSON(value)) },
}).ParseFS(chart, "chart/templates/davit.yaml"))

// Values are what differs between installations.
type Values struct {
	Namespace, Image string
	// GlobalCatalogNamespace is created too, if it is set.
	GlobalCatalogNamespace string
	// Args are added to those of "davit serve".
	Args     []string
	CRDsOnly bool
}

// CRDs are OLM's, unchanged.
func CRDs() []*extensionsv1.CustomResourceDefinition {
	return []*extensionsv1.CustomResourceDefinition{
		crds.CatalogSource(), crds.ClusterServiceVersion(), crds.InstallPlan(), crds.OLMConfig(),
		crds.OperatorCondition(), crds.OperatorGroup(), crds.Operator(), crds.Subscription(),
	}
}

// Write prints the manifests as YAML.
func Write(out io.Writer, values Values) error {
	if faults := validation.IsDNS1123Label(values.Namespace); len(faults) > 0 {
		return fmt.Errorf("namespace %q: %s", values.Namespace, strings.Join(faults, "; "))
	}
	for _, crd := range CRDs() {
		object, err := render.Unstructured(crd)
		if err != nil {
			return err
		}
		text, err := yaml.Marshal(object.Object)
		if err != nil {
			return err
		}
		if _, err := fmt.Fprintf(out, "---\n%s", text); err != nil {
			return err
		}
	}
	if values.CRDsOnly {
		return nil
	}
	defaults, err := chart.ReadFile("chart/values.yaml")
	chosen := map[string]any{}
	if err := errors.Join(err, yaml.Unmarshal(defaults, &chosen)); err != nil {
		return err
	}
	chosen["image"], chosen["globalCatalogNamespace"], chosen["extraArgs"] = values.Image, values.GlobalCatalogNamespace, values.Args
	return manifests.Execute(out, map[string]any{
		"Values": chosen, "Chart": map[string]string{"AppVersion": "latest"}, "Release": map[string]string{"Namespace": values.Namespace, "Service": Name},
	})
}

// WriteChart makes a directory that holds the Helm chart. Helm never deletes what is in its crds.
func WriteChart(dir string) error {
	files, err := fs.Sub(chart, "chart")
	var crds bytes.Buffer
	if err := errors.Join(err, os.CopyFS(dir, files), Write(&crds, Values{Namespace: DefaultNamespace, CRDsOnly: true}), os.Mkdir(filepath.Join(dir, "crds"), 0o755)); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, "crds", "crds.yaml"), crds.Bytes(), 0o644)
}
