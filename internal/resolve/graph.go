package resolve

import (
	"fmt"
	"slices"
	"time"

	"github.com/blang/semver/v4"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/catalog"
)

// node is something that can be part of a solution.
type node struct {
	name   string
	label  string
	traits *bundle.Traits
	// entry and catalog are set for a bundle that could be installed.
	entry   *catalog.Entry
	catalog *Catalog
	// unreadable is set for a stand-in for content that cannot be read. It meets any requirement, and whoever picks it waits.
	unreadable *Unreadable
	// existing is set for a CSV of this namespace.
	existing bool

	needs []*need
	// barred says why the node can never be chosen.
	barred string
}

// need is a requirement with the nodes that meet it, best first. Nodes of one catalog share it.
type need struct {
	requirement
	candidates []*node
}

// root is a Want with its candidates, best first.
type root struct {
	Want
	Outcome
	installed  *node
	candidates []*node
	// earlier are those of the candidates that are a step back.
	earlier []*node
	chosen  *node
}

// graph is the part of the catalogs that the Wants can reach.
type graph struct {
	Problem
	roots            []*root
	existing, shared []*node
	// nodes holds existing ones and bundles, in the order in which they were found.
	nodes      []*node
	bundles    map[bundleKey]*node
	needs      map[needKey]*need
	subscribed map[string]bool
	deadline   time.Time
}

type bundleKey struct {
	catalog *Catalog
	bundle  *catalog.Bundle
}

type needKey struct {
	catalog     *Catalog
	kind, value string
}

func newGraph(problem Problem) *graph {
	g := &graph{Problem: problem, bundles: map[bundleKey]*node{}, needs: map[needKey]*need{}, subscribed: map[string]bool{}, deadline: time.Now().Add(TimeLimit)}
	for i, csv := range problem.Installed {
		label := fmt.Sprintf("@existing/%s//%s", problem.Namespace, csv.Name)
		g.existing = append(g.existing, &node{name: csv.Name, label: label, traits: &problem.Installed[i].Traits, existing: true})
	}
	g.nodes = slices.Clone(g.existing)
	for i, csv := range problem.Shared {
		g.shared = append(g.shared, &node{name: csv.Name, label: csv.Name, traits: &problem.Shared[i].Traits})
	}
	for _, want := range problem.Wants {
		g.roots = append(g.roots, g.root(want))
		g.subscribed[want.Package] = true
	}
	for i := 0; i < len(g.nodes); i++ {
		g.expand(g.nodes[i])
	}
	return g
}

// checkClock abandons a resolution that has run out of time. Resolve recovers.
func (g *graph) checkClock() time.Duration {
	left := time.Until(g.deadline)
	if left <= 0 {
		panic(errTooHard)
	}
	return left
}

func (g *graph) channelsOf(want Want) (*Catalog, []*catalog.Channel, error) {
	missing := func(format string, args ...any) error {
		return Unsatisfiable{"no operators found " + fmt.Sprintf(format, args...) + " referenced by subscription " + want.Name}
	}
	i := slices.IndexFunc(g.Catalogs, func(c *Catalog) bool { return c.NamespacedName == want.Catalog })
	if i < 0 {
		return nil, nil, missing("from catalog %s in namespace %s", want.Catalog.Name, want.Catalog.Namespace)
	}
	source := g.Catalogs[i]
	if source.Index == nil {
		return nil, nil, source.unreadable(nil)
	}
	pkg := source.Index.Package(want.Package)
	switch {
	case pkg == nil:
		return nil, nil, missing("in package %s in the catalog", want.Package)
	case pkg.Err != nil:
		return nil, nil, source.unreadable(pkg)
	case want.Channel == "":
		return source, slices.Concat(channelsBy(pkg, true), channelsBy(pkg, false)), nil
	case pkg.Channel(want.Channel) == nil:
		return nil, nil, missing("in channel %s of package %s in the catalog", want.Channel, want.Package)
	}
	return source, []*catalog.Channel{pkg.Channel(want.Channel)}, nil
}

func (c *Catalog) unreadable(pkg *catalog.Package) *Unreadable {
	if pkg == nil {
		return &Unreadable{Catalog: c.NamespacedName, Cause: c.Err}
	}
	return &Unreadable{Catalog: c.NamespacedName, Cause: fmt.Errorf("package %s is invalid: %w", pkg.Name, pkg.Err)}
}

// channelsBy returns a package's default channel, or its others.
func channelsBy(pkg *catalog.Package, isDefault bool) []*catalog.Channel {
	return slices.DeleteFunc(slices.Clone(pkg.Channels), func(c *catalog.Channel) bool { return (c.Name == pkg.DefaultChannel) != isDefault })
}

func (g *graph) bundleNode(source *Catalog, entry *catalog.Entry) *node {
	key := bundleKey{source, entry.Bundle}
	if known := g.bundles[key]; known != nil {
		return known
	}
	n := &node{
		name: entry.Name, traits: &entry.Bundle.Traits, entry: entry, catalog: source,
		label: fmt.Sprintf("%s/%s/%s/%s", source.Name, source.Namespace, entry.Channel.Name, entry.Name),
	}
	minimum, err := semver.ParseTolerant(entry.Bundle.MinKubeVersion)
	switch {
	case n.traits.Deprecated:
		n.barred = fmt.Sprintf("bundle %s is deprecated", n.name)
	case err == nil && minimum.GT(g.KubeVersion):
		n.barred = fmt.Sprintf("bundle %s needs Kubernetes %s and the cluster runs %s", n.name, minimum, g.KubeVersion)
	}
	g.bundles[key] = n
	g.nodes = append(g.nodes, n)
	return n
}

func (g *graph) expand(n *node) {
	for _, property := range n.traits.Properties {
		if !bundle.IsRequirement(property) || n.barred != "" {
			continue
		}
		key := needKey{n.catalog, property.Type, string(property.Value)}
		if g.needs[key] == nil {
			needed, err := g.need(property, n.catalog)
			if err != nil {
				// Passing the bundle over would install another without a word.
				if !n.existing {
					cause := &Unreadable{Catalog: n.catalog.NamespacedName, Cause: fmt.Errorf("bundle %s has a malformed %s: %w", n.name, property.Type, err)}
					n.needs = append(n.needs, &need{requirement: requirement{matches: func(*bundle.Traits) bool { return false }}, candidates: []*node{{unreadable: cause}}})
				}
				continue
			}
			g.needs[key] = needed
		}
		n.needs = append(n.needs, g.needs[key])
	}
}

// need fails for a requirement that cannot be read or costs too much to test, which is the fault of its bundle alone.
func (g *graph) need(property bundle.Property, home *Catalog) (_ *need, err error) {
	defer atLimit(errTooCostly, func() { err = errTooCostly })
	parsed, err := parseRequirement(property)
	if err != nil {
		return nil, err
	}
	return &need{requirement: parsed, candidates: g.candidates(parsed, home)}, nil
}

// candidates lists what meets a requirement of a bundle from home: what runs, what is subscribed to, then the catalogs.
func (g *graph) candidates(required requirement, home *Catalog) []*node {
	found := slices.Concat(g.existing, g.shared)
	for _, r := range g.roots {
		found = append(found, r.candidates...)
	}
	found = slices.DeleteFunc(found, func(n *node) bool { return !required.matches(n.traits) })
	sources := slices.Clone(g.Catalogs)
	slices.SortStableFunc(sources, func(a, b *Catalog) int { return trueFirst(a == home, b == home) })
	for _, source := range sources {
		found = append(found, g.search(source, required)...)
	}
	seen := map[*node]bool{}
	return slices.DeleteFunc(found, func(n *node) bool {
		repeated := seen[n]
		seen[n] = true
		return repeated
	})
}

func (g *graph) search(source *Catalog, required requirement) []*node {
	if g.subscribed[required.pkg] {
		return nil
	}
	if source.Index == nil {
		return []*node{{unreadable: source.unreadable(nil)}}
	}
	packages := source.Index.Packages
	if required.api != nil {
		packages = source.Index.Providers(*required.api)
	} else if required.pkg != "" {
		packages = slices.DeleteFunc([]*catalog.Package{source.Index.Package(required.pkg)}, func(p *catalog.Package) bool { return p == nil })
	}
	var found []*node
	for _, isDefault := range []bool{true, false} {
		for _, pkg := range packages {
			switch {
			case g.subscribed[pkg.Name]: // Its Subscription decides which version runs.
			case pkg.Err == nil:
				found = append(found, g.matching(source, channelsBy(pkg, isDefault), required)...)
			case isDefault && couldMeet(pkg, required):
				found = append(found, &node{unreadable: source.unreadable(pkg)})
			}
		}
	}
	return found
}

func (g *graph) matching(source *Catalog, channels []*catalog.Channel, required requirement) []*node {
	var found []*node
	for _, channel := range channels {
		for _, entry := range channel.Order {
			if g.checkClock(); required.matches(&entry.Bundle.Traits) {
				found = append(found, g.bundleNode(source, entry))
			}
		}
	}
	return found
}

func couldMeet(invalid *catalog.Package, required requirement) bool {
	for _, b := range invalid.Bundles {
		if required.matches(&b.Traits) {
			return true
		}
	}
	return invalid.Name == required.pkg
}
