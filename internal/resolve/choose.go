package resolve

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/go-air/gini/z"
)

// solution is the chosen nodes in the order of choosing, and which of them meets each need.
type solution struct {
	nodes []*node
	has   map[*node]bool
	meets map[*need]*node
}

func (s *solution) add(n *node) {
	if !s.has[n] {
		s.has[n], s.nodes = true, append(s.nodes, n)
	}
}

// solve admits the Wants that can be met, and chooses for them.
func (f *formula) solve() *solution {
	rules := f.admit()
	// The first choices nearly always fit together, which one test shows.
	if best := f.choose(rules, func(...[]z.Lit) bool { return true }); f.satisfiable(rules, f.literalsOf(best.nodes)) {
		return best
	}
	return f.choose(rules, f.satisfiable)
}

// choose takes the best candidate at each turn that still leaves a solution.
// Only what a turn takes is in the result, so nothing unneeded is.
func (f *formula) choose(rules []z.Lit, satisfiable func(...[]z.Lit) bool) *solution {
	chosen := &solution{has: map[*node]bool{}, meets: map[*need]*node{}}
	var taken []z.Lit
	take := func(candidates []*node) *node {
		for i, n := range candidates {
			// The rules are satisfiable, so the last candidate needs no test.
			if i == len(candidates)-1 || satisfiable(rules, taken, []z.Lit{f.literal(n)}) {
				taken = append(taken, f.literal(n))
				chosen.add(n)
				return n
			}
		}
		return nil
	}
	served := map[*node]bool{}
	for _, r := range f.roots {
		if r.Err != nil {
			continue
		}
		before := taken
		r.chosen = take(r.candidates)
		served[r.chosen] = true
		if best := r.candidates[0]; best != r.chosen {
			conflict := f.explain(rules, append(slices.Clone(before), f.literal(best))...)
			r.HeldBack = fmt.Sprintf("%s is held back: %s", best.name, cmp.Or(strings.Join(conflict, ", "), "another subscription chose otherwise"))
		}
	}
	for _, csv := range f.existing {
		if !slices.ContainsFunc(f.roots, func(r *root) bool { return r.installed == csv && r.Err == nil }) {
			take([]*node{csv})
		}
	}
	for i := 0; i < len(chosen.nodes); i++ {
		n := chosen.nodes[i]
		for _, needed := range n.needs {
			if chosen.meets[needed] != nil || n.existing && !served[n] && !needed.metAlready() {
				continue
			}
			if at := slices.IndexFunc(needed.candidates, func(c *node) bool { return chosen.has[c] }); at >= 0 {
				chosen.meets[needed] = needed.candidates[at]
			} else {
				chosen.meets[needed] = take(needed.candidates)
			}
		}
	}
	return chosen
}

// admit returns the rules with the demands of every Want that can be met, and fails the others.
func (f *formula) admit() []z.Lit {
	rules := f.admitInOrder(f.rules, slices.DeleteFunc(slices.Clone(f.roots), func(r *root) bool { return r.Err != nil }))
	wanted := map[*node]bool{}
	for _, r := range f.roots {
		for _, n := range r.candidates {
			wanted[n] = wanted[n] || r.Err == nil
		}
	}
	// A Want that failed moves nowhere, so nothing may count on its candidates.
	known := len(f.rules)
	for _, r := range f.roots {
		for _, n := range r.candidates {
			if !n.existing && !wanted[n] {
				f.rules = append(f.rules, f.rule(fmt.Sprintf("subscription %s cannot be resolved", r.Name), f.literal(n).Not()))
			}
		}
		if r.Err != nil {
			r.candidates = nil
		}
	}
	if len(f.rules) > known {
		return f.admit()
	}
	return rules
}

// admitInOrder adds the demands of each Want that fits with those before it. Halving finds the few that do not in few tests.
func (f *formula) admitInOrder(rules []z.Lit, roots []*root) []z.Lit {
	all := slices.Clip(rules)
	for _, r := range roots {
		all = append(all, f.demands[r]...)
	}
	switch {
	case len(roots) == 0 || f.satisfiable(all):
		return all
	case len(roots) == 1:
		roots[0].Err = f.explain(all)
		return rules
	}
	half := len(roots) / 2
	return f.admitInOrder(f.admitInOrder(rules, roots[:half]), roots[half:])
}
