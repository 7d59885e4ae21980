package catalog_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/blang/semver/v4"
	. "github.com/onsi/gomega"

	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/test/corpus"
)

const valid = `
schema: olm.package
name: a
defaultChannel: stable
---
Schema: olm.channel
package: a
name: stable
entries: [{name: a1}, {name: a2, replaces: a1}, {name: a3, replaces: a1, skips: [a2]}]
---
{schema: olm.bundle, package: a, name: a1, image: example.com/a, properties: [{type: olm.package, value: {packageName: a, version: 1.0.0}}]}
---
{schema: olm.bundle, package: a, name: a2, image: example.com/a, properties: [{type: olm.package, value: {packageName: a, version: 2.0.0}}]}
---
{schema: olm.bundle, package: a, name: a3, image: example.com/a, properties: [{type: olm.package, value: {packageName: a, version: 3.0.0}}]}
---
{schema: unknown, entries: 5}
`

func load(files map[string]string) (*catalog.Index, error) {
	tree := fstest.MapFS{}
	for name, text := range files {
		tree[name] = &fstest.MapFile{Data: []byte(text)}
	}
	return catalog.FromFiles(tree)
}

func TestAChannelRunsFromItsHeadPastSkippedEntries(t *testing.T) {
	g := NewWithT(t)
	index, err := load(map[string]string{
		"deep/a.yaml": valid, ".indexignore": "\uFEFF*.md\r\n*.yaml\r\n/notes\r\n", "deep/.indexignore": "!a.yaml\nobjects/",
		"deep/README.md": "[", "notes": "[", "deep/objects/csv.json": "[",
	})
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(index.Package("a").Err).NotTo(HaveOccurred())
	g.Expect(index.Package("a").Channel("stable").Order).To(HaveExactElements(HaveField("Name", "a3"), HaveField("Name", "a1")))
}

func TestAnInvalidPackageIsNamedAndHarmsNoOther(t *testing.T) {
	other := strings.NewReplacer("name: a\n", "name: b\n", "package: a", "package: b", "packageName: a", "packageName: b").Replace(valid)
	for cause, edit := range map[string][2]string{
		`default channel "beta" does not exist`: {"defaultChannel: stable", "defaultChannel: beta"},
		"needs one head, and has 2":             {", skips: [a2]", ""},
		"cycle":                                 {"{name: a1}", "{name: a1, replaces: a1}"},
		`entry "a0" has no bundle`:              {"{name: a1}", "{name: a1}, {name: a0}"},
		"skipRange":                             {"{name: a1}", "{name: a1, skipRange: old}"},
		"same version":                          {"2.0.0", "1.0.0"},
		"property olm.package":                  {"2.0.0", "two"},
		"is no image reference":                 {"example.com/a", "EXAMPLE com"},
		"has no message or names nothing":       {"{schema: unknown, entries: 5}", "{schema: olm.deprecations, package: a, entries: [{reference: {schema: olm.bundle, name: z}}]}"},
	} {
		g := NewWithT(t)
		index, err := load(map[string]string{"a": strings.Replace(valid, edit[0], edit[1], 1), "b": other})
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(index.Package("a").Err).To(MatchError(ContainSubstring(cause)))
		g.Expect(index.Package("b").Err).NotTo(HaveOccurred())
	}
}

func TestAFileThatDoesNotParseIsNamed(t *testing.T) {
	_, err := load(map[string]string{"a": valid, "broken.yaml": "name: x"})
	NewWithT(t).Expect(err).To(MatchError("broken.yaml: an object has no schema"))
}

func TestRealCatalogsLoad(t *testing.T) {
	root := corpus.Unpack(t, "catalogs")
	dirs, err := filepath.Glob(filepath.Join(root, "*"))
	NewWithT(t).Expect(dirs, err).NotTo(BeEmpty())
	for _, dir := range dirs {
		t.Run(filepath.Base(dir), func(t *testing.T) {
			g := NewWithT(t)
			index, err := catalog.FromFiles(os.DirFS(dir))
			g.Expect(err).NotTo(HaveOccurred())
			g.Expect(index.Packages).NotTo(BeEmpty())
			for _, pkg := range index.Packages {
				if filepath.Base(dir) == "odf" && pkg.Name == "odf-operator" { // Published without the bundle of its one entry.
					g.Expect(pkg.Err).To(MatchError(ContainSubstring("has no bundle")))
					continue
				}
				g.Expect(pkg.Err).NotTo(HaveOccurred(), pkg.Name)
				_, err := pkg.Display(pkg.Channel(pkg.DefaultChannel).Order[0].Bundle)
				g.Expect(err).NotTo(HaveOccurred(), pkg.Name)
			}
		})
	}
}

// Each of these is found in a published catalog.
func TestAnOddCatalogLoads(t *testing.T) {
	entry := func(name, version, extra string) string {
		return `{"schema": "olm.bundle", "package": "a", "name": "` + name + `", "image": "example.com/a", "relatedImages": [{"name": "", "image": ""}],
			"properties": [{"type": "olm.package", "value": {"packageName": "a", "version": "` + version + `"}}` + extra + `]}`
	}
	index, err := load(map[string]string{"a.json": `{"schema": "olm.package", "name": "a", "defaultChannel": "c", "icon": {"base64data": "", "mediatype": ""}}
		{"schema": "olm.channel", "package": "a", "name": "c", "entries": [{"name": "first", "replaces": "absent"},
			{"name": "second", "replaces": "first", "skips": ["gone"], "skipRange": ">=2.1.x <2.2.1"}]}` +
		entry("first", "3.0.0", "") + entry("second", "3.0.0+rebuild", `, {"type": "olm.maxOpenShiftVersion", "value": 4.18}`)})
	g := NewWithT(t)
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(index.Package("a").Err).NotTo(HaveOccurred())
	g.Expect(index.Package("a").Channel("c").Order[0].Succeeds("other", semver.MustParse("2.1.7"))).To(BeTrue())
}
