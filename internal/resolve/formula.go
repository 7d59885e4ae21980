package resolve

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/go-air/gini"
	"github.com/go-air/gini/z"
	"k8s.io/apimachinery/pkg/util/sets"

	"davit.dev/davit/internal/naming"
)

// formula is a graph as clauses. Each rule has a literal that switches it on, so that a conflict names its rules.
type formula struct {
	*graph
	solver     *gini.Gini
	literals   map[*node]z.Lit
	met        map[*need]z.Lit
	statements map[z.Lit]string
	// rules always hold. They can, since leaving the namespace as it is meets them.
	rules []z.Lit
	// demands are the rules of each Want, which are dropped if they cannot be met.
	demands map[*root][]z.Lit
}

func newFormula(g *graph) *formula {
	f := &formula{
		graph: g, solver: gini.New(), literals: map[*node]z.Lit{}, met: map[*need]z.Lit{},
		statements: map[z.Lit]string{}, demands: map[*root][]z.Lit{},
	}
	for _, n := range g.nodes {
		if n.existing {
			f.keep(n)
			continue
		}
		if n.barred != "" {
			f.rules = append(f.rules, f.rule(n.barred, f.literal(n).Not()))
		}
		for _, needed := range n.needs {
			f.rules = append(f.rules, f.require(n, needed))
		}
	}
	for _, r := range g.roots {
		if r.Err == nil {
			statement := fmt.Sprintf("subscription %s requires %s", r.Name, alternatives(r.candidates))
			f.demands[r] = append(f.demands[r], f.rule(statement, f.literalsOf(r.candidates)...))
		}
	}
	f.onePerPackage()
	f.onePerAPI()
	return f
}

// keep lets an existing CSV go only for a successor, and protects the requirements that it has met.
func (f *formula) keep(csv *node) {
	stays := []*node{csv}
	var subscribers []*root
	for _, r := range f.roots {
		if r.installed == csv {
			subscribers = append(subscribers, r)
			stays = append(stays, r.candidates[:len(r.candidates)-1]...)
		}
	}
	statement := fmt.Sprintf("clusterserviceversion %s exists and is not referenced by a subscription", csv.name)
	if len(subscribers) > 0 {
		statement = fmt.Sprintf("subscription %s requires %s", subscribers[0].Name, alternatives(subscribers[0].candidates))
	}
	f.rules = append(f.rules, f.rule(statement, f.literalsOf(stays)...))
	for _, successor := range stays[1:] {
		f.clause(f.literal(csv).Not(), f.literal(successor).Not())
	}
	for _, needed := range csv.needs {
		if needed.metAlready() {
			f.rules = append(f.rules, f.require(csv, needed))
			continue
		}
		for _, r := range subscribers {
			f.demands[r] = append(f.demands[r], f.require(csv, needed))
		}
	}
}

// metAlready reports whether something that runs meets the need. Such candidates come first.
func (n *need) metAlready() bool {
	return len(n.candidates) > 0 && n.candidates[0].entry == nil && n.candidates[0].unreadable == nil
}

func (f *formula) require(n *node, needed *need) z.Lit {
	if f.met[needed] == z.LitNull {
		f.met[needed] = f.solver.Lit()
		f.clause(append(f.literalsOf(needed.candidates), f.met[needed].Not())...)
	}
	statement := fmt.Sprintf("bundle %s requires an operator %s", n.name, needed.text)
	return f.rule(statement, f.literal(n).Not(), f.met[needed])
}

func (f *formula) onePerPackage() {
	packages := map[string][]*node{}
	for _, n := range f.nodes {
		if n.traits.Package != "" {
			packages[n.traits.Package] = append(packages[n.traits.Package], n)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(packages)) {
		statement := fmt.Sprintf("%s originate from package %s", listed(packages[name], "and"), name)
		f.atMostOne(statement, packages[name], func(n *node) string { return n.label })
	}
}

func (f *formula) onePerAPI() {
	providers := map[string][]*node{}
	for _, n := range f.nodes {
		for _, api := range n.traits.APIs {
			key := fmt.Sprintf("%s (%s/%s)", api.Kind, api.Group, api.Version)
			providers[key] = append(providers[key], n)
		}
	}
	for _, api := range slices.Sorted(maps.Keys(providers)) {
		// Versions of one package exclude each other already.
		statement := fmt.Sprintf("%s provide %s", listed(providers[api], "and"), api)
		f.atMostOne(statement, providers[api], func(n *node) string { return n.traits.Package })
	}
}

// atMostOne allows members of only one party. Existing CSVs are one party: their conflicts are not resolution's to settle.
func (f *formula) atMostOne(statement string, members []*node, partyOf func(*node) string) {
	parties := map[string][]*node{}
	for _, n := range members {
		party := "@existing"
		if !n.existing {
			party = partyOf(n)
		}
		parties[party] = append(parties[party], n)
	}
	if len(parties) < 2 {
		return
	}
	on := f.solver.Lit()
	f.statements[on], f.rules = statement, append(f.rules, on)
	// A ladder of "one of the parties so far is in" keeps the number of clauses linear.
	earlier := f.solver.Lit()
	for _, party := range slices.Sorted(maps.Keys(parties)) {
		soFar := f.solver.Lit()
		f.clause(earlier.Not(), soFar)
		for _, n := range parties[party] {
			f.clause(f.literal(n).Not(), soFar)
			f.clause(on.Not(), f.literal(n).Not(), earlier.Not())
		}
		earlier = soFar
	}
}

func (f *formula) rule(statement string, anyOf ...z.Lit) z.Lit {
	on := f.solver.Lit()
	f.statements[on] = statement
	f.clause(append(anyOf, on.Not())...)
	return on
}

func (f *formula) clause(anyOf ...z.Lit) {
	for _, literal := range anyOf {
		f.solver.Add(literal)
	}
	f.solver.Add(z.LitNull)
}

func (f *formula) literal(n *node) z.Lit {
	if f.literals[n] == z.LitNull {
		f.literals[n] = f.solver.Lit()
	}
	return f.literals[n]
}

func (f *formula) literalsOf(nodes []*node) []z.Lit {
	literals := make([]z.Lit, len(nodes))
	for i, n := range nodes {
		literals[i] = f.literal(n)
	}
	return literals
}

func (f *formula) satisfiable(assumptions ...[]z.Lit) bool {
	for _, some := range assumptions {
		f.solver.Assume(some...)
	}
	answer := f.solver.Try(f.checkClock())
	if answer == 0 {
		panic(errTooHard)
	}
	return answer == 1
}

// maxMinimised bounds the work of explaining: each rule of a conflict costs one more solve.
const maxMinimised = 200

// explain returns a smallest conflict among rules that cannot hold together with the given facts.
func (f *formula) explain(rules []z.Lit, facts ...z.Lit) Unsatisfiable {
	f.satisfiable(facts, rules)
	core := slices.DeleteFunc(f.solver.Why(nil), func(l z.Lit) bool { return f.statements[l] == "" })
	slices.Sort(core)
	for i := 0; i < len(core) && len(core) <= maxMinimised; {
		if without := slices.Delete(slices.Clone(core), i, i+1); f.satisfiable(facts, without) {
			i++
		} else {
			core = without
		}
	}
	statements := sets.New[string]()
	for _, rule := range core {
		statements.Insert(f.statements[rule])
	}
	const shown = 12
	return naming.Abridge(sets.List(statements), shown, "and ")
}

func alternatives(nodes []*node) string {
	if len(nodes) == 1 {
		return nodes[0].label
	}
	return "at least one of " + listed(nodes, "or")
}

func listed(nodes []*node, conjunction string) string {
	const shown = 4
	var labels []string
	for _, n := range nodes {
		labels = append(labels, n.label)
	}
	return strings.Join(naming.Abridge(labels, shown, ""), " "+conjunction+" ")
}
