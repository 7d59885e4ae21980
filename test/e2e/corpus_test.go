//go:build e2e

package e2e_test

import (
	"encoding/json"
	"flag"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/test/corpus"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

var corpusStride = flag.Int("corpus-stride", 12, "install every nth real bundle")

// olmResult is what OLM made of a real bundle, installed alone and with no dependency declared.
type olmResult struct {
	Package, Version, Namespace, Scope, Plan, CSV string
	Steps, Deployments                            []string
}

func TestRealBundlesInstallAsUnderOLM(test *testing.T) {
	root := corpus.Unpack(test, "bundles")
	setup := cluster.Begin(test)
	for _, kind := range []struct{ name, plural string }{{"ServiceMonitor", "servicemonitors"}, {"PrometheusRule", "prometheusrules"}, {"PodMonitor", "podmonitors"}} {
		setup.Must(client.IgnoreAlreadyExists(setup.Client.Create(setup.Ctx, OpenCRD("monitoring.coreos.com", kind.name, kind.plural, extensionsv1.NamespaceScoped))))
	}
	file, err := os.Open(corpus.File(test, "olm-results.jsonl"))
	setup.Must(err)
	defer file.Close()
	lines, err := manifest.All(file)
	setup.Must(err)
	for i := 0; i < len(lines); i += *corpusStride {
		var want olmResult
		setup.Must(json.Unmarshal(lines[i], &want))
		test.Run(want.Package, func(test *testing.T) {
			installReal(cluster.Begin(test).In(want.Namespace), filepath.Join(root, want.Package, want.Version), want)
		})
	}
}

func installReal(t *T, dir string, want olmResult) {
	namespace := &corev1.Namespace{ObjectMeta: Named(t.NS)}
	t.Create(namespace)
	files, err := publish.ReadDir(os.DirFS(dir), ".")
	t.Must(err)
	content, err := bundle.Read(os.DirFS(dir))
	t.Must(err)
	// An earlier bundle may have defined the same kinds.
	for _, object := range content.Objects {
		if object.GroupVersionKind() == kube.CRDKind && t.Exists(object) && bundle.CRDAPIs(object)[0].Group != "monitoring.coreos.com" {
			t.Delete(object)
			t.Gone(object)
		}
	}
	image := "registry.example/corpus/" + want.Package + ":1"
	t.Must(t.Registry.Bundle(t.Ctx, image, files))
	t.Must(t.Registry.CatalogFiles(t.Ctx, t.CatalogImage(), publish.Files{"catalog.json": slices.Concat(
		naming.JSON(map[string]any{"schema": "olm.package", "name": want.Package, "defaultChannel": publish.Channel}),
		naming.JSON(map[string]any{"schema": "olm.channel", "package": want.Package, "name": publish.Channel, "entries": []any{map[string]any{"name": content.CSV.Name}}}),
		naming.JSON(map[string]any{"schema": "olm.bundle", "package": want.Package, "name": content.CSV.Name, "image": image, "properties": []any{
			bundle.NewProperty(bundle.TypePackage, bundle.PackageValue{PackageName: want.Package, Version: content.CSV.Spec.Version.String()}),
		}}))}))
	t.Group(map[string][]string{"own": {t.NS}, "single": {"default"}}[want.Scope]...)
	source := NewSource(t.Meta("catalog"), t.CatalogImage())
	source.Spec.UpdateStrategy = nil
	t.Create(source)
	subscription := t.Subscribe(want.Package)
	csv := &CSV{ObjectMeta: t.Meta(content.CSV.Name)}
	t.Cleanup(func() {
		t.Delete(subscription, namespace)
		t.Must(client.IgnoreNotFound(t.Client.Delete(t.Ctx, csv)))
		t.Gone(csv) // Its webhooks have no server.
	})

	phase := olm.InstallPlanPhaseComplete
	if want.Plan == string(olm.InstallPlanPhaseFailed) {
		phase = olm.InstallPlanPhaseFailed
	}
	plan := t.Plan(subscription, phase)
	steps := sets.New[string]()
	for _, step := range plan.Status.Plan {
		steps.Insert(step.Resource.Kind + "/" + step.Resource.Name)
	}
	t.Expect(sets.List(steps)).To(ContainElements(sets.List(sets.New(want.Steps...))))
	if phase == olm.InstallPlanPhaseFailed {
		t.Expect(plan.Status.Message).To(ContainSubstring("not found on the cluster"))
		return
	}
	for _, step := range plan.Status.Plan {
		object := kube.Empty(schema.GroupVersionKind{Group: step.Resource.Group, Version: step.Resource.Version, Kind: strings.TrimPrefix(step.Resource.Kind, "Bundle")})
		object.SetNamespace(t.NS)
		object.SetName(step.Resource.Name)
		Get(t, object)
	}
	if want.CSV != "Pending" {
		t.Until(csv, func(g Gomega) {
			g.Expect(History(csv)).To(ContainElement("Installing/InstallSucceeded"), csv.Status.Message)
		})
		t.Expect(t.Names(&appsv1.DeploymentList{}, client.InNamespace(t.NS))).To(ContainElements(want.Deployments))
	}
}
