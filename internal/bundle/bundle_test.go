package bundle_test

import (
	"os"
	"path/filepath"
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
		"needs both apiVersion":          csv + "---\nkind: Service",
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
