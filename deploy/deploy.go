// Package deploy holds the manifests that install Davit.
package deploy

import (
	_ "embed"
	"fmt"
	"io"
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

//go:embed davit.yaml
var source string

var manifests = template.Must(template.New("davit.yaml").Funcs(template.FuncMap{
	"json": func(value any) string { return string(naming.JSON(value)) },
}).Parse(source))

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
	values.Args = append([]string{"serve", "--namespace=" + values.Namespace, "--image=" + values.Image}, values.Args...)
	return manifests.Execute(out, values)
}
