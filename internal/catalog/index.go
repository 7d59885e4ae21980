// Package catalog turns a catalog's content into an immutable index.
package catalog

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/blang/semver/v4"

	"davit.dev/davit/internal/bundle"
)

// Index is one catalog's content. What resolution needs is in memory and the rest is on disk.
type Index struct {
	// Packages are sorted by name and include the invalid ones.
	Packages  []*Package
	byName    map[string]*Package
	providers map[bundle.API][]*Package
}

// Package is an operator with all its versions.
type Package struct {
	Name           string
	DefaultChannel string
	Deprecation    string
	// Channels are sorted by name.
	Channels []*Channel
	Bundles  map[string]*Bundle
	// Err says why the package is invalid. Only Name and Bundles of such a package mean anything.
	Err error

	spool   *spool
	about   blob
	summary struct {
		sync.Mutex
		head any
		body blob
	}
}

// Channel is one upgrade graph of a package.
type Channel struct {
	Name        string
	Deprecation string
	Entries     []*Entry
	// Order is the head, then its chain of replaced entries without those that are skipped.
	Order []*Entry
}

// Entry is a bundle's place in a channel.
type Entry struct {
	Name      string   `json:"name"`
	Replaces  string   `json:"replaces,omitempty"`
	Skips     []string `json:"skips,omitempty"`
	SkipRange string   `json:"skipRange,omitempty"`
	Bundle    *Bundle  `json:"-"`
	Channel   *Channel `json:"-"`
}

// Bundle is what a catalog says of one version.
type Bundle struct {
	bundle.Traits
	Name           string
	Image          string
	MinKubeVersion string
	Deprecation    string

	spool         *spool
	objects       []blob
	csv           blob
	csvMetadata   blob
	relatedImages blob
}

// Package returns the named package, or nil.
func (x *Index) Package(name string) *Package { return x.byName[name] }

// Providers lists the packages in which some bundle provides the API.
func (x *Index) Providers(api bundle.API) []*Package { return x.providers[api] }

// Channel returns the named channel, or nil.
func (p *Package) Channel(name string) *Channel {
	if i := slices.IndexFunc(p.Channels, func(c *Channel) bool { return c.Name == name }); i >= 0 {
		return p.Channels[i]
	}
	return nil
}

// NewestFirst sorts a copy of the entries.
func (c *Channel) NewestFirst() []*Entry {
	return slices.SortedFunc(slices.Values(c.Entries), func(a, b *Entry) int {
		return cmp.Or(b.Bundle.Version.Compare(a.Bundle.Version), cmp.Compare(b.Name, a.Name))
	})
}

// Succeeds reports whether the entry is an upgrade from that CSV.
func (e *Entry) Succeeds(name string, version semver.Version) bool {
	return e.Edges()(name, version) != ""
}

// Edges returns a function that names the field by which the entry is an upgrade from a CSV, if any. It parses the skipRange once.
func (e *Entry) Edges() func(name string, version semver.Version) string {
	var inRange semver.Range
	if e.SkipRange != "" {
		inRange, _ = semver.ParseRange(e.SkipRange) // A malformed one, which only a server can send, skips nothing.
	}
	return func(name string, version semver.Version) string {
		switch {
		case e.Name == name:
		case e.Replaces == name:
			return "replaces"
		case slices.Contains(e.Skips, name):
			return "skips"
		case inRange != nil && inRange(version):
			return "skipRange"
		}
		return ""
	}
}

// Content reads the manifests of a bundle that has no image.
func (b *Bundle) Content() (*bundle.Bundle, error) {
	var documents [][]byte
	for _, object := range b.objects {
		document, err := b.spool.read(object)
		if err != nil {
			return nil, err
		}
		documents = append(documents, document)
	}
	return bundle.FromDocuments(documents)
}

func (p *Package) reject(format string, args ...any) {
	if p.Err == nil {
		p.Err = fmt.Errorf(format, args...)
	}
}

func newIndex(packages map[string]*Package) *Index {
	index := &Index{byName: packages, providers: map[bundle.API][]*Package{}}
	for _, name := range slices.Sorted(maps.Keys(packages)) {
		pkg := packages[name]
		index.Packages = append(index.Packages, pkg)
		slices.SortFunc(pkg.Channels, func(a, b *Channel) int { return cmp.Compare(a.Name, b.Name) })
		pkg.shareRepeats()
		for _, b := range pkg.Bundles {
			for _, api := range b.APIs {
				if known := index.providers[api]; len(known) == 0 || known[len(known)-1] != pkg {
					index.providers[api] = append(known, pkg)
				}
			}
		}
	}
	return index
}

// shareRepeats keeps one copy of what a package's versions have in common, which is most of what they say.
func (p *Package) shareRepeats() {
	properties, previous := map[[2]string]bundle.Property{}, &Bundle{}
	for _, name := range slices.Sorted(maps.Keys(p.Bundles)) {
		b := p.Bundles[name]
		if slices.Equal(b.APIs, previous.APIs) {
			b.APIs = previous.APIs
		}
		for i, property := range b.Properties {
			key := [2]string{property.Type, string(property.Value)}
			if known, repeated := properties[key]; repeated {
				b.Properties[i] = known
			}
			properties[key] = b.Properties[i]
		}
		previous = b
	}
}
