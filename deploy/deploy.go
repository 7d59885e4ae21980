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

	// This is text/template without method calls, for whose sake the linker would keep every method: a sixth of the program.
	template "github.com/DataDog/datadog-agent/pkg/template/text"
	"github.com/operator-framework/api/crds"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/yaml"

	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
)

// Name is that of Davit's Deployment and of most of its other objects.
const Name = "davit"

// SubscriberRole is the ClusterRole that lets a user write Subscriptions where no scoped OperatorGroup limits them.
const SubscriberRole = "davit-unscoped-subscriber"

// DefaultNamespace is OLM's.
const DefaultNamespace = "olm"

// unreleasedImage stands in Chart.yaml too. No registry has it.
const unreleasedImage = "davit.dev/davit:latest"

// DefaultImage is set by the linker, in a release, to the image of that release.
var DefaultImage = unreleasedImage

//go:embed chart
var chart embed.FS

var manifests = template.Must(template.New("davit.yaml").Option("missingkey=error").Funcs(template.FuncMap{
	"toJson": func(value any) string { return string(naming.JSON(value)) },
}).ParseFS(chart, "chart/templates/*.yaml"))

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
	if err := writeCRDs(out); err != nil || values.CRDsOnly {
		return err
	}
	defaults, err := chart.ReadFile("chart/values.yaml")
	chosen := map[string]any{}
	if err := errors.Join(err, yaml.Unmarshal(defaults, &chosen)); err != nil {
		return err
	}
	chosen["image"], chosen["globalCatalogNamespace"], chosen["extraArgs"] = values.Image, values.GlobalCatalogNamespace, values.Args
	data := map[string]any{
		"Values": chosen, "Release": map[string]string{"Namespace": values.Namespace, "Service": Name},
		"Chart": map[string]any{"Annotations": map[string]string{"image": DefaultImage}},
	}
	if err := manifests.Execute(out, data); err != nil {
		return err
	}
	return manifests.ExecuteTemplate(out, "subscribers.yaml", data)
}

func writeCRDs(out io.Writer) error {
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
	return nil
}

// WriteChart makes a directory that holds the Helm chart of an image. Helm never deletes what is in its crds.
func WriteChart(dir, image string) error {
	files, filesErr := fs.Sub(chart, "chart")
	description, descriptionErr := chart.ReadFile("chart/Chart.yaml")
	var crds bytes.Buffer
	if err := errors.Join(filesErr, descriptionErr, writeCRDs(&crds)); err != nil {
		return err
	}
	// This refuses to overwrite a file, so a chart that is there stays as it is.
	if err := os.CopyFS(dir, files); err != nil {
		return err
	}
	return errors.Join(
		os.WriteFile(filepath.Join(dir, "Chart.yaml"), bytes.Replace(description, []byte(unreleasedImage), naming.JSON(image), 1), 0o644),
		os.Mkdir(filepath.Join(dir, "crds"), 0o755),
		os.WriteFile(filepath.Join(dir, "crds", "crds.yaml"), crds.Bytes(), 0o644),
	)
}
