package catalog

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/blang/semver/v4"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"

	"davit.dev/davit/internal/bundle"
)

// draft is a package of a file-based catalog while it is being read.
type draft struct {
	*Package
	declared     int
	deprecations [][]deprecation
}

type deprecation struct {
	Reference struct {
		Schema string `json:"schema"`
		Name   string `json:"name"`
	} `json:"reference"`
	Message string `json:"message"`
}

func (d *draft) validate() {
	switch {
	case d.declared != 1:
		d.reject("it has %d olm.package objects, and needs one", d.declared)
	case len(validation.IsDNS1123Label(d.Name)) > 0:
		d.reject("its name is no DNS label")
	case d.Channel(d.DefaultChannel) == nil:
		d.reject("its default channel %q does not exist", d.DefaultChannel)
	}
	listed, channels := sets.New[string](), sets.New[string]()
	for _, channel := range d.Channels {
		if channel.Name == "" || channels.Has(channel.Name) {
			d.reject("channel name %q is empty or used twice", channel.Name)
		}
		channels.Insert(channel.Name)
		if err := d.link(channel, listed); err != nil {
			d.reject("channel %q: %w", channel.Name, err)
		}
	}
	versions := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(d.Bundles)) {
		version, err := d.identity(d.Bundles[name])
		switch {
		case err != nil:
			d.reject("bundle %q: %w", name, err)
		case !listed.Has(name):
			d.reject("bundle %q is in no channel", name)
		case versions[version] != "":
			d.reject("bundles %q and %q have the same version", versions[version], name)
		}
		versions[version] = name
	}
	d.deprecate()
}

// link ties a channel's entries to their bundles and orders them.
func (d *draft) link(channel *Channel, listed sets.Set[string]) error {
	seen := sets.New[string]()
	for _, entry := range channel.Entries {
		if entry == nil {
			return errors.New("an entry is empty")
		}
		entry.Bundle, entry.Channel = d.Bundles[entry.Name], channel
		switch {
		case entry.Bundle == nil:
			return fmt.Errorf("entry %q has no bundle", entry.Name)
		case seen.Has(entry.Name):
			return fmt.Errorf("entry %q is listed twice", entry.Name)
		case slices.Contains(entry.Skips, ""):
			return fmt.Errorf("entry %q skips an empty name", entry.Name)
		}
		if entry.SkipRange != "" {
			if _, err := semver.ParseRange(entry.SkipRange); err != nil {
				return fmt.Errorf("skipRange of entry %q: %w", entry.Name, err)
			}
		}
		seen.Insert(entry.Name)
		listed.Insert(entry.Name)
	}
	return channel.order()
}

var errStranded = errors.New("no upgrade leads to the head")

// order finds the head and follows its replaces chain.
func (c *Channel) order() error {
	entries := map[string]*Entry{}
	skipped, replaced := sets.New[string](), sets.New[string]()
	for _, entry := range c.Entries {
		entries[entry.Name] = entry
		skipped.Insert(entry.Skips...)
		replaced.Insert(entry.Replaces)
	}
	heads := sets.List(sets.KeySet(entries).Difference(skipped).Difference(replaced))
	if len(heads) != 1 {
		return fmt.Errorf("it needs one head, and has %d: [%s]", len(heads), strings.Join(heads, ", "))
	}
	reached := sets.New[string]()
	for entry := entries[heads[0]]; entry != nil && !skipped.Has(entry.Name); entry = entries[entry.Replaces] {
		if reached.Has(entry.Name) {
			return fmt.Errorf("replaces forms a cycle at %q", entry.Name)
		}
		reached.Insert(entry.Name)
		c.Order = append(c.Order, entry)
	}
	if stranded := sets.List(sets.KeySet(entries).Difference(skipped).Difference(reached)); len(stranded) > 0 {
		return fmt.Errorf("%w from %s", errStranded, strings.Join(stranded, ", "))
	}
	return nil
}

const maxReleaseLength = 20

// identity checks a bundle and returns its version with its release.
func (d *draft) identity(b *Bundle) (string, error) {
	var identities []bundle.PackageValue
	for _, property := range b.Properties {
		if property.Type == bundle.TypePackage {
			var value bundle.PackageValue
			if err := decode(property.Value, &value); err != nil {
				return "", err
			}
			identities = append(identities, value)
		}
	}
	switch {
	case len(identities) != 1 || identities[0].PackageName != d.Name:
		return "", fmt.Errorf("it needs exactly one olm.package property, naming %q", d.Name)
	case b.Image == "" && len(b.objects) == 0:
		return "", errors.New("it has neither an image nor embedded objects")
	}
	release := identities[0].Release
	if release == "" {
		return b.Version.String(), nil
	}
	if _, err := semver.Parse("0.0.0-" + release); err != nil || len(release) > maxReleaseLength || strings.Contains(release, "+") || len(b.Version.Build) > 0 {
		return "", fmt.Errorf("release %q must be a semver pre-release of at most %d characters, on a version without build metadata", release, maxReleaseLength)
	}
	if want := fmt.Sprintf("%s-v%s-%s", d.Name, b.Version, release); b.Name != want {
		return "", fmt.Errorf("a bundle with a release must be named %q", want)
	}
	return b.Version.String() + " " + release, nil
}

func (d *draft) deprecate() {
	if len(d.deprecations) > 1 {
		d.reject("it has more than one olm.deprecations object")
	}
	for _, entry := range slices.Concat(d.deprecations...) {
		var message *string
		switch schema, name := entry.Reference.Schema, entry.Reference.Name; {
		case schema == SchemaPackage && name == "":
			message = &d.Deprecation
		case schema == SchemaChannel && d.Channel(name) != nil:
			message = &d.Channel(name).Deprecation
		case schema == SchemaBundle && d.Bundles[name] != nil:
			message = &d.Bundles[name].Deprecation
		}
		if message == nil || *message != "" || entry.Message == "" {
			d.reject("the deprecation of %s %q is repeated, has no message or names nothing", entry.Reference.Schema, entry.Reference.Name)
			continue
		}
		*message = entry.Message
	}
}
