package api_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/test/corpus"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

var allRealHistories = flag.Bool("all-histories", false, "upgrade every listed real package, not just the small ones")

// realHistory is a package of the corpus that has several releases.
type realHistory struct {
	pkg string
	// always marks the small ones, which run without -all-histories.
	always bool
	// without are releases that cannot be installed, or are not on the way to the head.
	without []string
	// stops has, for each release that is right to stop, the stored field that it would drop or refuse.
	stops map[string]string
}

// realHistories leaves out the packages that need other operators, or whose webhooks intercept built-in kinds.
var realHistories = []realHistory{
	{pkg: "ack-rds-controller"},
	{pkg: "ack-s3-controller"},
	{pkg: "argocd-operator"},
	{pkg: "authorino-operator"},
	{pkg: "camel-karavan-operator", stops: map[string]string{"3.20.0": "spec.type"}},
	{pkg: "cert-manager"},
	{pkg: "cert-utils-operator"},
	{pkg: "cockroachdb", without: []string{"2.0.9", "2.1.1", "2.1.11", "3.0.7"}}, // These have v1beta1 CRDs.
	{pkg: "debezium-operator"},
	{pkg: "deployment-validation-operator"},
	{pkg: "dns-operator", stops: map[string]string{"0.6.0": "spec.rootHost: Required value"}},
	{pkg: "eventing-kogito"},
	{pkg: "grafana-operator"},
	{pkg: "hawtio-operator", always: true},
	{pkg: "infinispan"},
	{pkg: "kiali", always: true},
	{pkg: "kube-green"},
	{pkg: "limitador-operator"},
	{pkg: "namespace-configuration-operator"},
	{pkg: "pelorus-operator"},
	{pkg: "project-quay", always: true},
	{pkg: "prometheus-exporter-operator"},
	{pkg: "skupper-operator"},
	{pkg: "snapscheduler", without: []string{"1.1.1"}}, // This has v1beta1 CRDs.
	{pkg: "strimzi-kafka-operator"},
}

// A refusal too many is a fault too: real upgrades must go through without a question that protects nothing.
func TestRealPackagesGoFromTheirOldestReleaseToTheirHead(test *testing.T) {
	var chosen []realHistory
	var packages []string
	for _, history := range realHistories {
		if history.always || *allRealHistories {
			chosen, packages = append(chosen, history), append(packages, history.pkg)
		}
	}
	root := corpus.Unpack(test, "bundles", packages...)
	t := alone(test)
	for _, kind := range []string{"ServiceMonitor", "PrometheusRule"} {
		crd := OpenCRD("monitoring.coreos.com", kind, strings.ToLower(kind)+"s", extensionsv1.NamespaceScoped)
		t.Create(crd)
		t.Cleanup(func() { t.Delete(crd) })
	}
	for _, history := range chosen {
		test.Run(history.pkg, func(test *testing.T) { history.follow(begin(test), filepath.Join(root, history.pkg)) })
	}
}

func (h realHistory) follow(t *T, dir string) {
	releases := h.publish(t, dir)
	lacksOwnNamespace := func(release realRelease) bool {
		mode := olm.InstallMode{Type: olm.InstallModeTypeOwnNamespace, Supported: true}
		return !slices.Contains(release.CSV.Spec.InstallModes, mode)
	}
	if slices.ContainsFunc(releases, lacksOwnNamespace) {
		t.Group()
	} else {
		t.Group(t.NS)
	}
	subscription := t.Subscribe(h.pkg, "davit.dev/version", releases[0].version, "davit.dev/on-delete", "uninstall")
	t.Cleanup(func() { removeRealOperator(t, subscription, releases) })

	var examples []realExample
	for i, release := range releases {
		t.Annotate(subscription, "davit.dev/version", release.version)
		examples = h.await(t, release, examples)
		if i == 0 {
			examples = storeRealExamples(t, release.CSV)
		}
	}
	for _, example := range examples {
		h.expectKept(t, example)
	}
	t.Logf("%s to %s in %d hops, with %d stored examples",
		releases[0].version, releases[len(releases)-1].version, len(releases)-1, len(examples))
}

// await follows one hop, and returns the examples that are left. It does what each stop asks for, as a user would,
// so that one run shows every stop of a history.
func (h realHistory) await(t *T, release realRelease, left []realExample) []realExample {
	subscription := t.Subscription(h.pkg)
	var stops []string
	t.Eventually(func(g Gomega) {
		ready := currentReadiness(g, Get(t, subscription))
		story := release.version + " is " + ready.Reason + ": " + ready.Message
		stopped := ready.Reason == "RequiresApproval" || ready.Reason == "InstallPlanFailed"
		if stopped && !slices.Contains(stops, story) {
			t.Log(story)
			stops = append(stops, story)
			plan := &olm.InstallPlan{ObjectMeta: t.Meta(subscription.Status.InstallPlanRef.Name)}
			left = clearRealStop(t, Get(t, plan), ready.Message, left)
		}
		g.Expect(ready.Reason).To(Equal("Running"), story)
		g.Expect(subscription.Status.InstalledCSV).To(Equal(release.CSV.Name), story)
	}).Should(Succeed())
	if field, expected := h.stops[release.version]; expected {
		t.Expect(stops).To(ContainElement(ContainSubstring(field)))
	} else if len(stops) > 0 {
		t.Errorf("the upgrade to %s stopped", release.version)
	}
	return left
}

// clearRealStop consents to what a plan asks or, if it has failed over examples, deletes those and tries again.
func clearRealStop(t *T, plan *olm.InstallPlan, message string, examples []realExample) (left []realExample) {
	if plan.Status.Phase != olm.InstallPlanPhaseFailed {
		for _, asked := range consentAskedBy(t, plan) {
			asked.write(t)
		}
		return examples
	}
	for _, example := range examples {
		if strings.Contains(message, t.NS+"/"+example.GetName()) {
			t.Delete(example.Unstructured)
		} else {
			left = append(left, example)
		}
	}
	t.Expect(len(left)).To(BeNumerically("<", len(examples)), message)
	t.Delete(plan)
	return left
}

type realRelease struct {
	*bundle.Bundle
	version string
	files   publish.Files
}

// admissionPath matches where a CSV says that its admission webhooks are served.
var admissionPath = regexp.MustCompile(`webhookPath: /(mutate|validate)\S*`)

// publish makes one chain of all releases, as the corpus lacks some that their own edges name.
func (h realHistory) publish(t *T, dir string) (releases []realRelease) {
	entries, err := os.ReadDir(dir)
	t.Must(err)
	for _, entry := range entries {
		if slices.Contains(h.without, entry.Name()) {
			continue
		}
		tree := os.DirFS(filepath.Join(dir, entry.Name()))
		content, err := bundle.Read(tree)
		t.Must(err)
		files, err := publish.ReadDir(tree, ".")
		t.Must(err)
		for name, text := range files {
			// The stand-in for the operator's pod admits at one path only.
			files[name] = admissionPath.ReplaceAll(text, []byte("webhookPath: /admit"))
		}
		version := content.CSV.Spec.Version.String()
		releases = append(releases, realRelease{Bundle: content, version: version, files: files})
	}
	slices.SortFunc(releases, func(a, b realRelease) int {
		return a.CSV.Spec.Version.Compare(b.CSV.Spec.Version.Version)
	})

	var catalog []byte
	add := func(document map[string]any) {
		text, err := publish.YAMLDocument(document)
		t.Must(err)
		catalog = append(catalog, text...)
	}
	var chain []map[string]string
	var previous string
	for i, release := range releases {
		image := fmt.Sprintf("registry.example/%s/bundle:%d", t.NS, i)
		t.Must(t.Registry.Bundle(t.Ctx, image, release.files))
		identity := bundle.PackageValue{PackageName: h.pkg, Version: release.version}
		add(map[string]any{
			"schema": "olm.bundle", "package": h.pkg, "name": release.CSV.Name, "image": image,
			"properties": []any{bundle.NewProperty(bundle.TypePackage, identity)},
		})
		chain = append(chain, map[string]string{"name": release.CSV.Name, "replaces": previous})
		previous = release.CSV.Name
	}
	add(map[string]any{"schema": "olm.package", "name": h.pkg, "defaultChannel": publish.Channel})
	add(map[string]any{"schema": "olm.channel", "package": h.pkg, "name": publish.Channel, "entries": chain})
	t.Must(t.Registry.CatalogFiles(t.Ctx, t.CatalogImage(), publish.Files{"catalog.yaml": catalog}))
	source := NewSource(t.Meta("catalog"), t.CatalogImage())
	source.Spec.UpdateStrategy = nil
	t.Create(source)
	return releases
}

// storeRealExamples stores those examples of a CSV that the API server accepts.
func storeRealExamples(t *T, csv *CSV) (stored []realExample) {
	var examples []map[string]any
	if text := csv.Annotations["alm-examples"]; text != "" {
		t.Must(json.Unmarshal([]byte(text), &examples))
	}
	for i, content := range examples {
		example := &unstructured.Unstructured{Object: content}
		example.Object["metadata"] = map[string]any{"namespace": t.NS, "name": fmt.Sprintf("example-%02d", i)}
		written := leafValues("spec", example.Object["spec"])
		if err := t.Client.Create(t.Ctx, example); err != nil {
			t.Logf("the example of %s is not stored: %.200s", example.GetKind(), err)
			continue
		}
		// Defaults are not the user's values, and a release may change them.
		values := leafValues("spec", example.Object["spec"])
		maps.DeleteFunc(values, func(path, _ string) bool { return written[path] == "" })
		mapping, err := t.Client.RESTMapper().RESTMapping(example.GroupVersionKind().GroupKind())
		t.Must(err)
		stored = append(stored, realExample{example, mapping.Resource.GroupResource().String(), values})
	}
	return stored
}

// realExample is a stored custom resource, and the values that its author wrote, by their paths.
type realExample struct {
	*unstructured.Unstructured
	crd    string
	values map[string]string
}

// expectKept reads an example at the version that it was written in or, if that has gone, at the storage version.
func (h realHistory) expectKept(t *T, example realExample) {
	kind, live := example.GroupVersionKind(), example.DeepCopy()
	crd := Get(t, &extensionsv1.CustomResourceDefinition{ObjectMeta: Named(example.crd)})
	serves := func(v extensionsv1.CustomResourceDefinitionVersion) bool { return v.Served && v.Name == kind.Version }
	if !slices.ContainsFunc(crd.Spec.Versions, serves) {
		live.SetAPIVersion(kind.Group + "/" + storageVersionOf(crd).Name)
	}
	values := leafValues("spec", Get(t, live).Object["spec"])
	for path, value := range example.values {
		consented := func(field string) bool { return strings.HasPrefix(path, field) }
		if values[path] != value && !slices.ContainsFunc(slices.Collect(maps.Values(h.stops)), consented) {
			t.Errorf("%s of the example of %s was %s and is %q", path, kind.Kind, value, values[path])
		}
	}
}

// leafValues flattens JSON into its scalars, by their paths.
func leafValues(path string, value any) map[string]string {
	leaves := map[string]string{}
	switch typed := value.(type) {
	case nil:
	case map[string]any:
		for key, child := range typed {
			maps.Copy(leaves, leafValues(path+"."+key, child))
		}
	case []any:
		for i, child := range typed {
			maps.Copy(leaves, leafValues(fmt.Sprintf("%s[%d]", path, i), child))
		}
	default:
		leaves[path] = fmt.Sprintf("%#v", value)
	}
	return leaves
}

// removeRealOperator removes the CRDs too, since their names are not the test's own.
func removeRealOperator(t *T, subscription *olm.Subscription, releases []realRelease) {
	t.Delete(subscription)
	t.Gone(subscription)
	for _, release := range releases {
		for _, object := range release.Objects {
			if object.GetKind() == bundle.CRDKind {
				crd := &extensionsv1.CustomResourceDefinition{ObjectMeta: Named(object.GetName())}
				t.Must(client.IgnoreNotFound(t.Client.Delete(t.Ctx, crd)))
			}
		}
	}
}
