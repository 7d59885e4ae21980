package resolve

import (
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
)

// linker finds which changes depend on each other.
type linker struct {
	partition[*node]
	// replaced maps a chosen bundle to the CSV that it upgrades, and successor is the reverse.
	replaced, successor map[*node]*node
}

// arrives reports whether the node is not running yet.
func (n *node) arrives() bool { return n != nil && (n.entry != nil || n.unreadable != nil) }

func (l *linker) link(chosen *solution) {
	for _, n := range chosen.nodes {
		for _, needed := range n.needs {
			provider := chosen.meets[needed]
			if !provider.arrives() {
				continue
			}
			// An upgrade whose old version meets the need as well can go its own way.
			if old := l.replaced[provider]; old == nil || !needed.matches(old.traits) {
				l.join(n, provider)
			}
		}
	}
	for old, upgrade := range l.successor {
		for _, n := range chosen.nodes {
			if n.entry == nil {
				continue
			}
			takesAPI := slices.ContainsFunc(n.traits.APIs, old.traits.Provides)
			breaksOld := l.replaced[n] != nil && slices.ContainsFunc(old.needs, func(needed *need) bool {
				return needed.matches(l.replaced[n].traits) && !needed.matches(n.traits)
			})
			if takesAPI || breaksOld {
				l.join(n, upgrade)
			}
		}
		for _, n := range chosen.nodes {
			// What leaned on the old version, and now leans on a newcomer, must not be left without either.
			for _, needed := range n.needs {
				if provider := chosen.meets[needed]; n.existing && provider.arrives() && needed.matches(old.traits) {
					l.join(provider, upgrade)
				}
			}
		}
	}
}

// groups splits a solution into independent sets of changes. A set that rests on unreadable content fails its Wants.
func (g *graph) groups(chosen *solution) []*Group {
	l := &linker{partition: partition[*node]{}, replaced: map[*node]*node{}, successor: map[*node]*node{}}
	for _, r := range g.roots {
		if r.installed != nil && r.chosen.arrives() {
			l.replaced[r.chosen], l.successor[r.installed] = r.installed, r.chosen
		}
	}
	l.link(chosen)

	var groups []*Group
	byLeader := map[*node]*Group{}
	waitsFor := map[*Group]*Unreadable{}
	for _, n := range chosen.nodes {
		if !n.arrives() {
			continue
		}
		group := byLeader[l.find(n)]
		if group == nil {
			group = &Group{}
			byLeader[l.find(n)], groups = group, append(groups, group)
		}
		if n.unreadable != nil {
			waitsFor[group] = n.unreadable
			continue
		}
		choice := &Choice{Entry: n.entry, Catalog: n.catalog.NamespacedName, Replaces: n.entry.Replaces}
		if old := l.replaced[n]; old != nil {
			choice.Replaces = old.name
		}
		for _, r := range g.roots {
			if r.chosen == n {
				choice.Wants, choice.Back = append(choice.Wants, r.Name), slices.Contains(r.earlier, n)
			}
		}
		group.Choices = append(group.Choices, choice)
	}
	for _, r := range g.roots {
		group := byLeader[l.find(r.chosen)]
		if group == nil {
			continue
		}
		group.Wants = sets.List(sets.New(group.Wants...).Insert(r.Name))
		if cause := waitsFor[group]; cause != nil {
			r.Err = cause
		}
	}
	return slices.DeleteFunc(groups, func(group *Group) bool { return waitsFor[group] != nil })
}
