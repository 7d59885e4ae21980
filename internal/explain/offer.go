package explain

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/blang/semver/v4"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"

	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/settings"
)

// Offer is a package as a cluster or a local catalog offers it. It has the shape of a PackageManifest's status.
type Offer struct {
	PackageName, DefaultChannel           string
	CatalogSource, CatalogSourceNamespace string
	Deprecation                           Notice
	Channels                              []Channel
	// Local is set for a package that was read on this machine.
	Local *catalog.Package `json:"-"`
}

// Notice says why something is deprecated, if it is.
type Notice struct{ Message string }

// Channel describes its head, and lists its versions newest first.
type Channel struct {
	Name, CurrentCSV string
	Deprecation      Notice
	Head             struct {
		v1alpha1.ClusterServiceVersionSpec
		// RelatedImages hides the spec's field, which has another type.
		RelatedImages json.RawMessage `json:"relatedImages"`
	} `json:"currentCSVDesc"`
	Entries []Entry
}

// Entry is a version and the name of its CSV.
type Entry struct {
	Name    string
	Version semver.Version
}

// OfferOf describes a valid package of a local catalog.
func OfferOf(pkg *catalog.Package) Offer {
	offer := Offer{PackageName: pkg.Name, DefaultChannel: pkg.DefaultChannel, Deprecation: Notice{pkg.Deprecation}, Local: pkg}
	for _, channel := range pkg.Channels {
		head := channel.Order[0]
		listed := Channel{Name: channel.Name, CurrentCSV: head.Name, Deprecation: Notice{channel.Deprecation}}
		// A package without a description is still found by its name.
		if csv, err := pkg.Display(head.Bundle); err == nil && csv != nil {
			listed.Head.ClusterServiceVersionSpec = csv.Spec
			listed.Head.Annotations, listed.Head.Icon = csv.Annotations, nil
		}
		listed.Head.Version.Version = head.Bundle.Version
		for _, entry := range channel.NewestFirst() {
			if !entry.Bundle.Deprecated {
				listed.Entries = append(listed.Entries, Entry{entry.Name, entry.Bundle.Version})
			}
		}
		offer.Channels = append(offer.Channels, listed)
	}
	return offer
}

// Best is the offer of the named catalog or, with no name, the first.
func Best(offers []Offer, source string) (_ Offer, found bool) {
	for _, offer := range offers {
		if source == "" || source == offer.CatalogSource || source == offer.Catalog() {
			return offer, true
		}
	}
	return Offer{}, false
}

// Catalog is NAMESPACE/NAME, or empty for a local one.
func (f Offer) Catalog() string {
	return strings.TrimPrefix(f.CatalogSourceNamespace+"/"+f.CatalogSource, "/")
}

// Channel returns the named one, with no name the default one, or nil.
func (f Offer) Channel(name string) *Channel {
	if at := slices.IndexFunc(f.Channels, func(c Channel) bool { return c.Name == cmp.Or(name, f.DefaultChannel) }); at >= 0 {
		return &f.Channels[at]
	}
	return nil
}

// Pick finds a channel and the version to show of it: the head if that is in range, else the newest that is.
// With no channel named it tries the default one, and then takes the one that offers the most.
func (f Offer) Pick(name string, versions *settings.Range) (channel *Channel, entry Entry, err error) {
	if f.Channel(name) == nil {
		return nil, entry, fmt.Errorf("%s has no channel %s", f.PackageName, name)
	}
	if entry, found := f.Channel(name).within(versions); found {
		return f.Channel(name), entry, nil
	}
	for i := range f.Channels {
		if other, found := f.Channels[i].within(versions); name == "" && found && (channel == nil || other.Version.GT(entry.Version)) {
			channel, entry = &f.Channels[i], other
		}
	}
	if channel == nil {
		err = fmt.Errorf("%s has no version %s in %s", f.PackageName, versions, cmp.Or(name, "any channel"))
	}
	return channel, entry, err
}

func (c *Channel) within(versions *settings.Range) (Entry, bool) {
	for _, entry := range slices.Concat([]Entry{{c.CurrentCSV, c.Head.Version.Version}}, c.Entries) {
		if versions.Has(entry.Version) {
			return entry, true
		}
	}
	return Entry{}, false
}
