package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/blang/semver/v4"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"

	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/server/packagemanifest"
	"davit.dev/davit/internal/settings"
)

// listing is a package as a cluster or a local catalog offers it. It has the shape of a PackageManifest's status.
type listing struct {
	PackageName, DefaultChannel           string
	CatalogSource, CatalogSourceNamespace string
	Deprecation                           notice
	Channels                              []listedChannel
	// local is set for a package that was read on this machine.
	local *catalog.Package
}

type notice struct{ Message string }

type listedChannel struct {
	Name, CurrentCSV string
	Deprecation      notice
	CurrentCSVDesc   struct {
		v1alpha1.ClusterServiceVersionSpec
		// RelatedImages hides the spec's field, which has another type.
		RelatedImages json.RawMessage `json:"relatedImages"`
	}
	// Entries are in order of version, newest first.
	Entries []listedEntry
}

type listedEntry struct {
	Name    string
	Version semver.Version
}

// catalogFlag lets a command read a catalog itself, in place of asking a cluster.
func (c *command) catalogFlag() *string {
	source := c.Flags().String("catalog", "", "read this directory or image, and use no cluster")
	c.pullFlags()
	return source
}

// listings are those of the package with that name, or with none of all, best catalog first.
func (c *command) listings(source, name string) ([]listing, error) {
	if source == "" {
		if err := c.connect(); err != nil {
			return nil, err
		}
		return c.offered(c.namespace, name)
	}
	index, err := c.loadCatalog(source)
	if err != nil {
		return nil, err
	}
	if name != "" {
		pkg, err := packageIn(index, name)
		if err != nil {
			return nil, err
		}
		return []listing{listingOf(pkg)}, nil
	}
	var listings []listing
	for _, pkg := range index.Packages {
		if pkg.Err == nil {
			listings = append(listings, listingOf(pkg))
		} else {
			c.progress.linef("Warning: package %s is invalid, and left out: %v", pkg.Name, pkg.Err)
		}
	}
	return listings, nil
}

func (c *command) completesPackages(source *string) {
	c.completes(func() (names []string, err error) {
		listings, err := c.listings(*source, "")
		for _, l := range listings {
			names = append(names, l.PackageName)
		}
		return names, err
	})
}

func listingOf(pkg *catalog.Package) listing {
	l := listing{PackageName: pkg.Name, DefaultChannel: pkg.DefaultChannel, Deprecation: notice{pkg.Deprecation}, local: pkg}
	for _, channel := range pkg.Channels {
		head := channel.Order[0]
		listed := listedChannel{Name: channel.Name, CurrentCSV: head.Name, Deprecation: notice{channel.Deprecation}}
		// A package without a description is still found by its name.
		if csv, err := pkg.Display(head.Bundle); err == nil && csv != nil {
			listed.CurrentCSVDesc.ClusterServiceVersionSpec = csv.Spec
			listed.CurrentCSVDesc.Annotations = csv.Annotations
		}
		listed.CurrentCSVDesc.Version.Version = head.Bundle.Version
		for _, entry := range newestFirst(channel.Entries) {
			if !entry.Bundle.Deprecated {
				listed.Entries = append(listed.Entries, listedEntry{entry.Name, entry.Bundle.Version})
			}
		}
		l.Channels = append(l.Channels, listed)
	}
	return l
}

func newestFirst(entries []*catalog.Entry) []*catalog.Entry {
	return slices.SortedFunc(slices.Values(entries), func(a, b *catalog.Entry) int {
		return cmp.Or(b.Bundle.Version.Compare(a.Bundle.Version), cmp.Compare(b.Name, a.Name))
	})
}

// offered asks the cluster for the PackageManifests that a namespace sees.
func (c *command) offered(namespace, name string) ([]listing, error) {
	request := c.clientset.Discovery().RESTClient().Get().AbsPath("apis", packagemanifest.GroupVersion.String()).Namespace(namespace).Resource("packagemanifests")
	if name != "" {
		request.Param("fieldSelector", fields.OneTermEqualSelector("metadata.name", name).String())
	}
	result := request.Do(c.ctx)
	if err := result.Error(); apierrors.IsNotFound(err) || apierrors.IsServiceUnavailable(err) {
		return nil, fmt.Errorf("the cluster serves no packages, so Davit is not installed or not running: %w", err)
	} else if err != nil {
		return nil, err
	}
	body, _ := result.Raw()
	var list struct{ Items []struct{ Status listing } }
	if err := json.Unmarshal(body, &list); err != nil {
		return nil, fmt.Errorf("reading PackageManifests: %w", err)
	}
	var listings []listing
	for _, item := range list.Items {
		if item.Status.channel("") != nil {
			listings = append(listings, item.Status)
		}
	}
	return listings, nil
}

// best picks the listing of the named catalog or, with no name, of the one that the cluster prefers.
func (c *command) best(listings []listing, pkg, source string) (listing, error) {
	for _, l := range listings {
		if source == "" || source == l.CatalogSource || source == l.catalog() {
			return l, nil
		}
	}
	which := "no catalog"
	if source != "" {
		which += " named " + source
	}
	return listing{}, exitf(exitNo, `%s offers %s to namespace %s; see "davit search" and "davit catalog list"`, which, pkg, c.namespace)
}

func (l listing) catalog() string {
	return strings.TrimPrefix(l.CatalogSourceNamespace+"/"+l.CatalogSource, "/")
}

// channel returns the named one, with no name the default one, or nil.
func (l listing) channel(name string) *listedChannel {
	if at := slices.IndexFunc(l.Channels, func(c listedChannel) bool { return c.Name == cmp.Or(name, l.DefaultChannel) }); at >= 0 {
		return &l.Channels[at]
	}
	return nil
}

// pick finds a channel and the version to show of it: the head if that is in range, else the newest that is.
// With no channel named it tries the default one, and then takes the one that offers the most.
func (l listing) pick(name string, versions *settings.Range) (channel *listedChannel, entry listedEntry, err error) {
	if l.channel(name) == nil {
		return nil, entry, exitf(exitNo, `%s has no channel %s; "davit show" lists those that it has`, l.PackageName, name)
	}
	if entry, found := l.channel(name).within(versions); found {
		return l.channel(name), entry, nil
	}
	for i := range l.Channels {
		if other, found := l.Channels[i].within(versions); name == "" && found && (channel == nil || other.Version.GT(entry.Version)) {
			channel, entry = &l.Channels[i], other
		}
	}
	if channel == nil {
		err = exitf(exitNo, `%s has no version %s in %s; "davit show" lists those that it has`, l.PackageName, versions, cmp.Or(name, "any channel"))
	}
	return channel, entry, err
}

func (c *listedChannel) within(versions *settings.Range) (listedEntry, bool) {
	for _, entry := range slices.Concat([]listedEntry{{c.CurrentCSV, c.CurrentCSVDesc.Version.Version}}, c.Entries) {
		if versions.Has(entry.Version) {
			return entry, true
		}
	}
	return listedEntry{}, false
}

// offer is empty where the Subscription's catalog is missing, or lacks its package.
func (c *command) offer(o *explain.Operator) (explain.Offer, error) {
	offer := explain.Offer{Heads: map[string]explain.Head{}}
	if o.Subscription == nil {
		return offer, nil
	}
	listings, err := c.offered(o.Namespace, o.Name)
	l, _ := c.best(listings, o.Name, o.Subscription.Spec.CatalogSourceNamespace+"/"+o.Subscription.Spec.CatalogSource)
	offer.DefaultChannel = l.DefaultChannel
	for _, channel := range l.Channels {
		offer.Heads[channel.Name] = explain.Head{Name: channel.CurrentCSV, Version: channel.CurrentCSVDesc.Version.String()}
	}
	return offer, err
}

func summaryOf(spec v1alpha1.ClusterServiceVersionSpec) string {
	line, _, _ := strings.Cut(strings.TrimLeft(cmp.Or(spec.Annotations["description"], spec.Description, spec.DisplayName), "# \r\n"), "\n")
	return strings.TrimSpace(line)
}

func supportedModes(spec v1alpha1.ClusterServiceVersionSpec) (modes []string) {
	for _, mode := range spec.InstallModes {
		if mode.Supported {
			modes = append(modes, string(mode.Type))
		}
	}
	return modes
}
