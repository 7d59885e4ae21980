package samples_test

import (
	"flag"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	. "github.com/onsi/gomega"

	"davit.dev/davit/samples"
	"davit.dev/davit/tools/publish"
)

var update = flag.Bool("update", false, "rewrite the catalog from the bundles")

func TestCatalogListsTheBundles(t *testing.T) {
	g := NewWithT(t)
	dirs, err := fs.Glob(samples.Bundles, "bundles/*/*")
	g.Expect(err).NotTo(HaveOccurred())
	listing := publish.Listing{Repository: "registry.example/samples"}
	for _, dir := range dirs {
		files, err := publish.ReadDir(samples.Bundles, dir)
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(listing.Add(files)).NotTo(BeEmpty())
	}
	want, err := listing.Files(publish.YAMLDocument, ".yaml", nil)
	g.Expect(err).NotTo(HaveOccurred())
	if *update {
		for name, text := range want {
			g.Expect(os.WriteFile(filepath.Join("catalog", name), text, 0o644)).To(Succeed())
		}
	}
	g.Expect(publish.ReadDir(os.DirFS("."), "catalog")).To(Equal(want), "run: go test ./samples -update")
}
