package catalog_test

import (
	"testing"

	"davit.dev/davit/internal/catalog"
)

// usable walks what every user of an index relies on.
func usable(t *testing.T, index *catalog.Index) {
	for _, pkg := range index.Packages {
		for _, channel := range pkg.Channels {
			if pkg.Err != nil {
				break
			}
			if len(channel.Order) == 0 || pkg.Channel(pkg.DefaultChannel) == nil {
				t.Fatalf("valid package %s has no head or no default channel", pkg.Name)
			}
			for _, entry := range channel.Entries {
				if wire, err := entry.Wire(); err == nil {
					_ = pkg.AddManifests(wire) // Malformed display data is an error, and must be no crash.
				}
			}
		}
	}
}

func FuzzFromFiles(f *testing.F) {
	f.Add(valid, "*.md\n!a/**")
	f.Fuzz(func(t *testing.T, text, ignored string) {
		if index, err := load(map[string]string{"dir/catalog": text, "dir/.indexignore": ignored}); err == nil {
			usable(t, index)
		}
	})
}

func FuzzFromConfigMap(f *testing.F) {
	f.Add("- {metadata: {name: as.g}, spec: {group: g, names: {kind: A}, versions: [{name: v1}]}}",
		"- {metadata: {name: a1}, spec: {version: 1.0.0}}\n- {metadata: {name: a2}, spec: {replaces: a1, skips: [a1], customresourcedefinitions: {owned: [{name: as.g}]}}}",
		"- {packageName: a, channels: [{name: c, currentCSV: a2}]}")
	f.Fuzz(func(t *testing.T, crds, csvs, packages string) {
		if index, err := catalog.FromConfigMap(map[string]string{"customResourceDefinitions": crds, "clusterServiceVersions": csvs, "packages": packages}); err == nil {
			usable(t, index)
		}
	})
}
