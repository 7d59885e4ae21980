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
	"davit.dev/davit/internal/manifest"
)

// draft is a package of a file-based catalog while it is being read.
type draft struct {
	*Package
	declared     int
	deprecations []deprecations
	// malformed has the schema and name of each document that was refused, so that what refers to it is not blamed as well.
	malformed map[[2]string]bool
	// at is the olm.package object, or failing that the first to name the package.
	at        manifest.Place
	channelAt map[*Channel]manifest.Place
	report    *Report
}

func newDraft(first declaration, spool *spool, report *Report) *draft {
	return &draft{
		Package:   &Package{Name: first.pkg, Bundles: map[string]*Bundle{}, spool: spool},
		malformed: map[[2]string]bool{}, at: first.place, channelAt: map[*Channel]manifest.Place{}, report: report,
	}
}

func (d *draft) fault(at manifest.Place, field, format string, args ...any) {
	d.reject(format, args...)
	d.report.Invalid = append(d.report.Invalid, at.Faultf(field, "package %q: %w", d.Name, fmt.Errorf(format, args...)))
}

type deprecations struct {
	at      manifest.Place
	entries []deprecation
}

type deprecation struct {
	Reference struct {
		Schema string `json:"schema"`
		Name   string `json:"name"`
	} `json:"reference"`
	Message string `json:"message"`
}

func (d *draft) validate() {
	if d.declared != 1 && !d.malformed[[2]string{SchemaPackage, d.Name}] {
		d.fault(d.at, "name", "it has %d olm.package objects, and needs one", d.declared)
	}
	if len(validation.IsDNS1123Label(d.Name)) > 0 {
		d.fault(d.at, "name", "its name is no DNS label")
	}
	if d.declared > 0 && d.Channel(d.DefaultChannel) == nil && !d.malformed[[2]string{SchemaChannel, d.DefaultChannel}] {
		d.fault(d.at, "defaultChannel", "its default channel %q does not exist", d.DefaultChannel)
	}
	listed, channels := sets.New[string](), sets.New[string]()
	for _, channel := range d.Channels {
		if channel.Name == "" || channels.Has(channel.Name) {
			d.fault(d.channelAt[channel], "name", "channel name %q is empty or used twice", channel.Name)
		}
		channels.Insert(channel.Name)
		d.link(channel, listed)
	}
	versions := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(d.Bundles)) {
		at := d.report.Places[d.Bundles[name]]
		version, err := d.identity(d.Bundles[name])
		if err != nil {
			d.fault(at, "name", "bundle %q: %w", name, err)
		}
		if !listed.Has(name) {
			d.fault(at, "name", "bundle %q is in no channel", name)
		}
		if err == nil && versions[version] != "" {
			d.fault(at, "name", "bundles %q and %q have the same version", versions[version], name)
		}
		versions[version] = name
	}
	d.deprecate()
}

// link ties a channel's entries to their bundles and orders them.
func (d *draft) link(channel *Channel, listed sets.Set[string]) {
	seen := sets.New[string]()
	for i, entry := range channel.Entries {
		fault := func(field, format string, args ...any) {
			d.fault(d.channelAt[channel], fmt.Sprintf("entries.%d.%s", i, field), "channel %q: %w", channel.Name, fmt.Errorf(format, args...))
		}
		if entry == nil {
			fault("name", "an entry is empty")
			continue
		}
		entry.Bundle, entry.Channel = d.Bundles[entry.Name], channel
		if entry.Bundle == nil && !d.malformed[[2]string{SchemaBundle, entry.Name}] {
			fault("name", "entry %q has no bundle", entry.Name)
		}
		if seen.Has(entry.Name) {
			fault("name", "entry %q is listed twice", entry.Name)
		}
		if slices.Contains(entry.Skips, "") {
			fault("skips", "entry %q skips an empty name", entry.Name)
		}
		if entry.SkipRange != "" {
			if _, err := semver.ParseRange(entry.SkipRange); err != nil {
				fault("skipRange", "skipRange of entry %q: %w", entry.Name, err)
			}
		}
		seen.Insert(entry.Name)
		listed.Insert(entry.Name)
	}
	channel.Entries = slices.DeleteFunc(channel.Entries, func(entry *Entry) bool { return entry == nil })
	if err := channel.order(); err != nil {
		d.fault(d.channelAt[channel], "entries", "channel %q: %w", channel.Name, err)
	}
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
	for i, listed := range d.deprecations {
		if i > 0 {
			d.fault(listed.at, "schema", "it has more than one olm.deprecations object")
		}
		for j, entry := range listed.entries {
			message := d.deprecationOf(entry.Reference.Schema, entry.Reference.Name)
			if message == nil || *message != "" || entry.Message == "" {
				d.fault(listed.at, fmt.Sprint("entries.", j), "the deprecation of %s %q is repeated, has no message or names nothing", entry.Reference.Schema, entry.Reference.Name)
				continue
			}
			*message = entry.Message
		}
	}
}

func (d *draft) deprecationOf(schema, name string) *string {
	switch {
	case schema == SchemaPackage && name == "":
		return &d.Deprecation
	case schema == SchemaChannel && d.Channel(name) != nil:
		return &d.Channel(name).Deprecation
	case schema == SchemaBundle && d.Bundles[name] != nil:
		return &d.Bundles[name].Deprecation
	}
	return nil
}
