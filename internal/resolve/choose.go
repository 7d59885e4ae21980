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

// choose admits the Wants one by one, then takes the best candidate at each turn that still leaves a solution.
// Only what a turn takes is in the result, so nothing unneeded is.
func (f *formula) choose() *solution {
	rules := f.admit()
	chosen := &solution{has: map[*node]bool{}, meets: map[*need]*node{}}
	var taken []z.Lit
	take := func(candidates []*node) *node {
		for i, n := range candidates {
			// The rules are satisfiable, so the last candidate needs no test.
			if i == len(candidates)-1 || f.satisfiable(rules, taken, []z.Lit{f.literal(n)}) {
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
	rules := f.rules
	for _, r := range f.roots {
		if r.Err != nil {
			continue
		}
		if f.satisfiable(rules, f.demands[r]) {
			rules = append(rules, f.demands[r]...)
		} else {
			r.Err = f.explain(slices.Concat(rules, f.demands[r]))
		}
	}
	// A Want that failed moves nowhere, so nothing may count on its candidates.
	for _, failed := range f.roots {
		for _, n := range failed.candidates {
			wanted := func(r *root) bool { return r.Err == nil && slices.Contains(r.candidates, n) }
			if failed.Err == nil || n.existing || slices.ContainsFunc(f.roots, wanted) {
				continue
			}
			f.rules = append(f.rules, f.rule(fmt.Sprintf("subscription %s cannot be resolved", failed.Name), f.literal(n).Not()))
		}
		if failed.Err != nil && slices.ContainsFunc(failed.candidates, func(n *node) bool { return !n.existing }) {
			failed.candidates = nil
			return f.admit()
		}
	}
	return rules
}
