package bundle_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	. "github.com/onsi/gomega"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/test/corpus"
)

const csv = "apiVersion: operators.coreos.com/v1alpha1\nkind: ClusterServiceVersion\nmetadata: {name: a}\nspec: {install: {strategy: deployment}}\n"

func read(files map[string]string) (*bundle.Bundle, error) {
	tree := fstest.MapFS{}
	for name, text := range files {
		tree[name] = &fstest.MapFile{Data: []byte(text)}
	}
	return bundle.Read(tree)
}

func TestEveryDocumentOfTheManifestsDirectoryIsRead(t *testing.T) {
	found, err := read(map[string]string{
		"elsewhere/annotations.yaml": "annotations: {" + bundle.ManifestsKey + ": content/, channel: 1.0}",
		"content/all.yaml":           csv + "---\napiVersion: v1\nkind: Service\nmetadata: {name: s}\n---\nnot: an object",
		"content/README":             "{ prose",
	})
	g := NewWithT(t)
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(found.CSV.Name).To(Equal("a"))
	g.Expect(found.Objects).To(ConsistOf(HaveField("GetKind()", "Service")))
}

func TestAMalformedBundleNamesItsFault(t *testing.T) {
	for cause, text := range map[string]string{
		"has no ClusterServiceVersion":   "",
		"has two ClusterServiceVersions": csv + "---\n" + csv,
		"a is missing APIVersion":        csv[len("apiVersion: operators.coreos.com/v1alpha1\n"):],
		"a is missing Kind":              "metadata: {name: a}\nspec: {install: {}}",
		"manifests/all.yaml: yaml: line": csv + "---\na: [",
		"three digits in its exponent": strings.Replace(csv, "strategy: deployment",
			`spec: {deployments: [{spec: {template: {spec: {overhead: {cpu: "1e-999999999"}}}}}]}`, 1),
		"needs both apiVersion": csv + "---\nkind: Service",
	} {
		_, err := read(map[string]string{"manifests/all.yaml": text})
		NewWithT(t).Expect(err).To(MatchError(ContainSubstring(cause)))
	}
}

func TestRealBundlesAreReadAndRendered(t *testing.T) {
	g := NewWithT(t)
	dirs, err := filepath.Glob(filepath.Join(corpus.Unpack(t, "bundles"), "*", "*", "manifests"))
	g.Expect(dirs, err).NotTo(BeEmpty())
	for _, dir := range dirs {
		found, err := bundle.Read(os.DirFS(filepath.Dir(dir)))
		if err != nil {
			t.Errorf("%s: %v", dir, err)
			continue
		}
		g.Expect(render.Bundle(found, render.Install{Namespace: "ns"})).NotTo(BeEmpty(), dir)
	}
}

// Each of these is found in a published bundle.
func TestOddBundlesAreRead(t *testing.T) {
	const service = "---\nkind: Service\nmetadata: {name: s}\n"
	withSpec := func(fields string) map[string]string {
		return map[string]string{"manifests/a.yaml": strings.Replace(csv, "spec: {", "spec: {"+fields+", ", 1)}
	}
	for name, files := range map[string]map[string]string{
		"foreign apiVersion":       {"manifests/a.yaml": strings.Replace(csv, "operators.coreos.com/", "", 1)},
		"no apiVersion, in a .yml": {"manifests/a.yml": csv + service},
		"repeated keys":            {"manifests/a.yaml": csv + "kind: ClusterServiceVersion\nmetadata:\n"},
		"unknown and cased fields": withSpec("skipRange: x, MinKubeVersion: 1.19.0-0, installModes: [{type: OwnNamespace, supported: true}]"),
		"resources without a name": withSpec("customresourcedefinitions: {owned: [{name: as.g, resources: [{Kind: Pod}]}]}"),
		"null and odd annotations": {"manifests/a.yaml": strings.Replace(csv, "{name: a}", "{name: a, annotations: {a: null, olm.skipRange: <v1.0.0}}", 1)},
		"odd metadata": {
			"manifests/a.yaml": csv, "metadata/annotations.yaml": "annotations: {flag: true}",
			"metadata/dependencies.yaml": "not: [yaml", "metadata/dependency.yaml": "extra: key",
		},
	} {
		t.Run(name, func(t *testing.T) {
			g := NewWithT(t)
			found, err := read(files)
			g.Expect(err).NotTo(HaveOccurred())
			objects, err := render.Bundle(found, render.Install{Namespace: "ns"})
			g.Expect(err).NotTo(HaveOccurred())
			g.Expect(objects[0].GetAPIVersion()).To(Equal("operators.coreos.com/v1alpha1"))
			g.Expect(objects).To(HaveEach(HaveField("GetAPIVersion()", Not(BeEmpty()))))
		})
	}
}

func FuzzRead(f *testing.F) {
	f.Add(csv+"---\nkind: Role\nmetadata: {name: r}", "annotations: {a: b}")
	f.Fuzz(func(t *testing.T, manifests, annotations string) {
		found, err := read(map[string]string{"manifests/a.yaml": manifests, "metadata/annotations.yaml": annotations})
		if err != nil {
			return
		}
		_, _ = found.Properties("a") // An error is an answer, and a crash is not.
		if objects, err := render.Bundle(found, render.Install{}); err == nil && objects[0].GetKind() != "ClusterServiceVersion" {
			t.Fatal("the CSV is not first")
		}
	})
}
