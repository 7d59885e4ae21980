// Package lint finds every fault in a file-based catalog or a bundle, with its file and line.
package lint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"

	"k8s.io/client-go/util/workqueue"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/resolve"
)

// Severities. An error keeps something from being installed, and a warning may.
const (
	Error   = "error"
	Warning = "warning"
)

// Finding is one fault. Line is 0 where the whole file is at fault.
type Finding struct {
	File     string `json:"file"`
	Line     int    `json:"line,omitempty"`
	Severity string `json:"severity"`
	Message  string `json:"message"`
}

type linter struct{ faults []manifest.Fault }

// warning marks the error of a fault that is no more than that.
type warning struct{ error }

func (l *linter) fail(at manifest.Place, field, format string, args ...any) {
	l.faults = append(l.faults, at.Faultf(field, format, args...))
}

func (l *linter) warn(at manifest.Place, field, format string, args ...any) {
	l.fail(at, field, "%w", warning{fmt.Errorf(format, args...)})
}

func (l *linter) findings(files fs.FS) []Finding {
	faults, found := make([]*manifest.Fault, len(l.faults)), make([]Finding, len(l.faults))
	for i := range l.faults {
		faults[i] = &l.faults[i]
	}
	manifest.Pinpoint(files, faults)
	for i, fault := range faults {
		found[i] = Finding{File: fault.File, Line: fault.Line, Severity: Error, Message: fault.Err.Error()}
		if errors.As(fault.Err, new(warning)) {
			found[i].Severity = Warning
		}
	}
	slices.SortFunc(found, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(a.File, b.File), cmp.Compare(a.Line, b.Line), cmp.Compare(a.Message, b.Message))
	})
	return slices.Compact(found)
}

// Files checks a bundle or, if the files are none, a file-based catalog. It pulls no image that they name.
func Files(files fs.FS) ([]Finding, error) {
	for _, sign := range []string{"metadata/annotations.yaml", "manifests"} {
		if _, err := fs.Stat(files, sign); err == nil {
			return bundleFindings(files), nil
		}
	}
	report, err := catalog.Inspect(files)
	if err != nil {
		return nil, err
	}
	l := &linter{faults: slices.Concat(report.Unread, report.Invalid)}
	if len(report.Index.Packages)+len(l.faults) == 0 {
		l.fail(manifest.Place{}, "", "there is no package here, and no bundle")
	}
	perPackage := make([]linter, len(report.Index.Packages))
	// One resolution proves all that it installs. In no order, few of a long chain's members need their own.
	var installable sync.Map
	order := rand.Perm(len(perPackage))
	workqueue.ParallelizeUntil(context.Background(), runtime.GOMAXPROCS(0), len(perPackage), func(i int) {
		pkg, malformed := report.Index.Packages[order[i]], map[string]error{}
		for _, b := range pkg.Bundles {
			perPackage[i].listedBundle(b, report.Places[b], malformed)
		}
		if pkg.Err == nil {
			perPackage[i].heads(report, pkg, &installable)
		}
	})
	for _, found := range perPackage {
		l.faults = append(l.faults, found.faults...)
	}
	return l.findings(files), nil
}

// listedBundle remembers the verdict on each requirement, since most versions of a package repeat them.
func (l *linter) listedBundle(b *catalog.Bundle, at manifest.Place, malformed map[string]error) {
	for _, property := range b.Properties {
		if !bundle.IsRequirement(property) {
			continue
		}
		key := property.Type + string(property.Value)
		if _, known := malformed[key]; !known {
			malformed[key] = resolve.Malformed(property)
		}
		if err := malformed[key]; err != nil {
			l.fail(at, "properties", "bundle %q has a malformed %s: %w", b.Name, property.Type, err)
		}
	}
	if b.Image != "" {
		return // The image is what gets installed, whatever is embedded.
	}
	content, err := b.Content()
	if err != nil {
		l.fail(at, "properties", "bundle %q: %w", b.Name, err)
		return
	}
	if content.CSV.Name != b.Name {
		l.fail(at, "name", "bundle %q holds ClusterServiceVersion %q; the names must agree", b.Name, content.CSV.Name)
	}
	var embedded linter
	embedded.content(&bundle.Report{Bundle: *content})
	for _, fault := range embedded.faults {
		l.fail(at, "properties", "bundle %q: %w", b.Name, fault.Err)
	}
}

// heads checks what a newcomer to each channel would be shown and get.
func (l *linter) heads(report *catalog.Report, pkg *catalog.Package, installable *sync.Map) {
	seen := map[*catalog.Bundle]bool{}
	for _, channel := range pkg.Channels {
		head := channel.Order[0].Bundle
		if seen[head] {
			continue
		}
		seen[head] = true
		if _, err := pkg.Display(head); err != nil {
			l.warn(report.Places[head], "properties", "bundle %q has a malformed description, which hides its channel from searches: %w", head.Name, err)
		}
		if _, proven := installable.Load(head); proven || !slices.ContainsFunc(head.Properties, bundle.IsRequirement) {
			continue
		}
		want := resolve.Want{Name: pkg.Name, Package: pkg.Name, Channel: channel.Name, StartingCSV: head.Name}
		result := resolve.Resolve(resolve.Problem{Catalogs: []*resolve.Catalog{{Index: report.Index}}, Wants: []resolve.Want{want}, KubeVersion: resolve.NewestKube})
		if errors.As(result.Outcomes[pkg.Name].Err, new(resolve.Unsatisfiable)) {
			l.warn(report.Places[head], "name", "bundle %q cannot be installed from this catalog alone; \"davit plan %s@%s\" says why", head.Name, pkg.Name, head.Version)
		}
		for _, group := range result.Groups {
			for _, choice := range group.Choices {
				installable.Store(choice.Entry.Bundle, true)
			}
		}
	}
}
