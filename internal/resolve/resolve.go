// Package resolve chooses which bundles a namespace installs next, or explains why it cannot.
package resolve

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/blang/semver/v4"
	"k8s.io/apimachinery/pkg/types"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/settings"
)

// Problem is everything that one namespace's resolution depends on.
type Problem struct {
	Namespace string
	Catalogs  []*Catalog
	Wants     []Want
	// Installed leaves out CSVs whose successor exists.
	Installed []Installed
	// Shared are operators of other namespaces that serve this one. They meet requirements and conflict with nothing.
	Shared      []Installed
	KubeVersion semver.Version
}

// NewestKube is a version of Kubernetes that no bundle is too new for.
var NewestKube = semver.Version{Major: math.MaxInt32}

// Catalog is a visible catalog. Index is nil, and Err says why, while it has never been read.
type Catalog struct {
	types.NamespacedName
	Priority int
	Index    *catalog.Index
	Err      error
}

// Want is a Subscription.
type Want struct {
	Name, Package, Channel, StartingCSV string
	Catalog                             types.NamespacedName
	// Installed names one of Problem.Installed, or nothing.
	Installed string
	// Hold says why there is no upgrade for now, if so.
	Hold string
	// Range holds the versions that will do. Downgrade allows a step back into it.
	Range     *settings.Range
	Downgrade bool
	// Origins are versions whose successors may take the installed one's place too, and Rejected names releases that may not.
	Origins  []Origin
	Rejected []string
	// Unproven says that the installed version never ran well, so that its own successors do not count.
	Unproven bool
	// LastHealthy is the first choice for a step back, and RollBack asks for that step unless an upgrade will do.
	LastHealthy *catalog.Bundle
	RollBack    bool
	// Prefer names a bundle that stays chosen while it is a candidate: that of a plan under review.
	Prefer string
}

// Origin is a version that an upgrade may start from.
type Origin struct {
	Name    string         `json:"name"`
	Version semver.Version `json:"version"`
}

// Installed is an existing CSV.
type Installed struct {
	Name string
	bundle.Traits
}

// Result has an outcome for each Want, and the bundles to install.
type Result struct {
	Outcomes map[string]*Outcome
	Groups   []*Group
}

// Outcome is what became of one Want.
type Outcome struct {
	Err error
	// HeldBack says why a better candidate was passed over.
	HeldBack string
}

// Group is a set of bundles that must be installed together. Groups are independent of each other.
type Group struct {
	Choices []*Choice
	// Wants are those that have a choice here or need one.
	Wants []string
}

// Choice is a bundle to install.
type Choice struct {
	Entry   *catalog.Entry
	Catalog types.NamespacedName
	// Replaces is the CSV that it upgrades, else what the catalog says it replaces.
	Replaces string
	// Back says that it is a rollback or a downgrade.
	Back bool
	// Wants chose it. A dependency has none.
	Wants []string
}

// Unsatisfiable is a set of statements that cannot all hold.
type Unsatisfiable []string

func (u Unsatisfiable) Error() string {
	return "constraints not satisfiable: " + strings.Join(u, ", ")
}

// Unreadable says that the answer depends on a catalog that cannot be read.
type Unreadable struct {
	Catalog types.NamespacedName
	Cause   error
}

func (u *Unreadable) Error() string {
	return fmt.Sprintf("error using catalogsource %s: %v", u.Catalog, u.Cause)
}

func (u *Unreadable) Unwrap() error { return u.Cause }

// TimeLimit bounds the resolution of one namespace.
const TimeLimit = 10 * time.Second

// limitError abandons work, as a panic, from wherever in the search a limit is passed.
type limitError string

func (e limitError) Error() string { return string(e) }

// atLimit is deferred to catch one.
func atLimit(limit limitError, passed func()) {
	if cause := recover(); cause == any(limit) {
		passed()
	} else if cause != nil {
		panic(cause)
	}
}

var errTooHard = limitError("resolution is over the limit of " + TimeLimit.String())

// Resolve solves a problem. A Want that cannot be met fails alone, and its CSV stays as it is.
func Resolve(problem Problem) (result Result) {
	defer atLimit(errTooHard, func() {
		result = Result{Outcomes: map[string]*Outcome{}}
		for _, want := range problem.Wants {
			result.Outcomes[want.Name] = &Outcome{Err: errTooHard}
		}
	})
	problem.Catalogs = slices.SortedFunc(slices.Values(problem.Catalogs), func(a, b *Catalog) int {
		return cmp.Or(cmp.Compare(b.Priority, a.Priority), trueFirst(a.Namespace == problem.Namespace, b.Namespace == problem.Namespace),
			cmp.Compare(a.Name, b.Name))
	})
	// What runs already outranks a newcomer.
	problem.Wants = slices.SortedFunc(slices.Values(problem.Wants), func(a, b Want) int {
		return cmp.Or(trueFirst(a.Installed != "", b.Installed != ""), cmp.Compare(a.Name, b.Name))
	})
	byName := func(a, b Installed) int { return cmp.Compare(a.Name, b.Name) }
	problem.Installed = slices.SortedFunc(slices.Values(problem.Installed), byName)
	problem.Shared = slices.SortedFunc(slices.Values(problem.Shared), byName)

	graph := newGraph(problem)
	result = Result{Outcomes: map[string]*Outcome{}}
	for _, part := range graph.parts() {
		result.Groups = append(result.Groups, part.groups(newFormula(part).solve())...)
	}
	for _, root := range graph.roots {
		result.Outcomes[root.Name] = &root.Outcome
	}
	return result
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}
