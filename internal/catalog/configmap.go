package catalog

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/sets"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/naming"
)

// listedPackage is an item of a catalog ConfigMap's "packages".
type listedPackage struct {
	PackageName    string
	DefaultChannel string
	Channels       []struct{ Name, CurrentCSV string }
}

// listing is a catalog ConfigMap's manifests, by name.
type listing struct {
	crds, csvs map[string][]byte
	spool      *spool
}

// FromConfigMap reads the data of a catalog ConfigMap.
func FromConfigMap(data map[string]string) (*Index, error) {
	crds, crdErr := readList[map[string]any](data, "customResourceDefinitions")
	csvs, csvErr := readList[map[string]any](data, "clusterServiceVersions")
	listed, packageErr := readList[listedPackage](data, "packages")
	spool, spoolErr := newSpool()
	if err := errors.Join(crdErr, csvErr, packageErr, spoolErr); err != nil {
		return nil, err
	}
	all := listing{crds: map[string][]byte{}, csvs: map[string][]byte{}, spool: spool}
	defined := sets.New[bundle.API]()
	for _, fields := range crds {
		crd := &unstructured.Unstructured{Object: fields}
		for _, api := range bundle.CRDAPIs(crd) {
			if defined.Has(api) {
				return nil, fmt.Errorf("customResourceDefinitions defines %s twice", api.Key())
			}
			defined.Insert(api)
		}
		all.crds[crd.GetName()] = withType(crd, "apiextensions.k8s.io/v1", bundle.CRDKind)
	}
	for _, fields := range csvs {
		csv := &unstructured.Unstructured{Object: fields}
		all.csvs[csv.GetName()] = withType(csv, "operators.coreos.com/v1alpha1", naming.CSVKind)
	}
	packages := map[string]*Package{}
	for _, item := range listed {
		packages[item.PackageName] = all.pkg(item)
	}
	return newIndex(packages), nil
}

// withType encodes an item, which may leave its type to the key that it is listed under.
func withType(object *unstructured.Unstructured, apiVersion, kind string) []byte {
	if object.GetAPIVersion() == "" {
		object.SetAPIVersion(apiVersion)
	}
	object.SetKind(kind)
	return naming.JSON(object.Object)
}

func readList[T any](data map[string]string, key string) ([]T, error) {
	text, ok := data[key]
	if !ok {
		return nil, fmt.Errorf("the ConfigMap has no key %s", key)
	}
	var all []T
	for document, err := range manifest.Documents(strings.NewReader(text)) {
		var items []T
		if err == nil {
			err = json.Unmarshal(document, &items)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", key, err)
		}
		all = append(all, items...)
	}
	return all, nil
}

func (l listing) pkg(item listedPackage) *Package {
	pkg := &Package{Name: item.PackageName, DefaultChannel: item.DefaultChannel, Bundles: map[string]*Bundle{}, spool: l.spool}
	for _, listed := range item.Channels {
		channel := &Channel{Name: listed.Name}
		pkg.Channels = append(pkg.Channels, channel)
		if err := l.follow(pkg, channel, listed.CurrentCSV); err != nil {
			pkg.reject("channel %q: %w", channel.Name, err)
		}
	}
	// With one channel there is no doubt, whatever the default is said to be.
	if len(pkg.Channels) == 1 {
		pkg.DefaultChannel = pkg.Channels[0].Name
	}
	if pkg.Channel(pkg.DefaultChannel) == nil {
		pkg.reject("its default channel %q does not exist", pkg.DefaultChannel)
	}
	return pkg
}

// follow fills a channel from its head down.
func (l listing) follow(pkg *Package, channel *Channel, head string) error {
	chain, skipped := sets.New[string](), sets.New[string]()
	for name := head; name != "" || len(chain) == 0; {
		if chain.Has(name) {
			return fmt.Errorf("replaces forms a cycle at %q", name)
		}
		chain.Insert(name)
		entry, err := l.addEntry(pkg, channel, name)
		if err != nil {
			return err
		}
		if !skipped.Has(name) {
			channel.Order = append(channel.Order, entry)
		}
		skipped.Insert(entry.Skips...)
		name = entry.Replaces
	}
	for _, name := range sets.List(skipped.Difference(chain)) {
		if l.csvs[name] == nil {
			continue
		}
		if _, err := l.addEntry(pkg, channel, name); err != nil {
			return err
		}
	}
	return nil
}

func (l listing) addEntry(pkg *Package, channel *Channel, name string) (*Entry, error) {
	if l.csvs[name] == nil {
		return nil, fmt.Errorf("ClusterServiceVersion %q is not listed", name)
	}
	documents := [][]byte{l.csvs[name]}
	content, err := bundle.FromDocuments(documents)
	if err != nil {
		return nil, err
	}
	csv := content.CSV
	if pkg.Bundles[name] == nil {
		owned := sets.New[string]()
		for _, crd := range csv.Spec.CustomResourceDefinitions.Owned {
			owned.Insert(crd.Name)
		}
		for _, crd := range sets.List(owned) {
			if l.crds[crd] == nil {
				return nil, fmt.Errorf("%s owns CustomResourceDefinition %q, which is not listed", name, crd)
			}
			documents = append(documents, l.crds[crd])
		}
		if err := addInline(pkg, name, documents); err != nil {
			return nil, err
		}
	}
	entry := &Entry{
		Name: name, Replaces: csv.Spec.Replaces, Skips: csv.Spec.Skips, SkipRange: csv.Annotations["olm.skipRange"],
		Bundle: pkg.Bundles[name], Channel: channel,
	}
	channel.Entries = append(channel.Entries, entry)
	return entry, nil
}

func addInline(pkg *Package, name string, documents [][]byte) error {
	content, err := bundle.FromDocuments(documents)
	if err != nil {
		return err
	}
	properties, err := content.Properties(pkg.Name)
	if err != nil {
		return err
	}
	b := &Bundle{Name: name, spool: pkg.spool}
	if b.Traits, err = bundle.Describe(properties); err != nil {
		return err
	}
	for _, document := range documents {
		if err := b.addObject(document); err != nil {
			return err
		}
	}
	pkg.Bundles[name] = b
	return nil
}
