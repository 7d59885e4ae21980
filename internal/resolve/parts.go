package resolve

// partition is a set of disjoint sets, in which whatever has not been joined stands alone.
type partition[T comparable] map[T]T

// find returns the member that stands for a member's set.
func (p partition[T]) find(member T) T {
	parent, joined := p[member]
	if !joined {
		return member
	}
	p[member] = p.find(parent)
	return p[member]
}

func (p partition[T]) join(a, b T) {
	if a, b = p.find(a), p.find(b); a != b {
		p[a] = b
	}
}

// parts splits a graph where no rule connects it. A solver's every answer takes time for all that it knows, so each part gets its own.
func (g *graph) parts() (parts []*graph) {
	connected := partition[any]{}
	for _, n := range g.nodes {
		if n.traits.Package != "" {
			connected.join(n, n.traits.Package)
		}
		for _, api := range n.traits.APIs {
			connected.join(n, api)
		}
		for _, needed := range n.needs {
			if len(needed.candidates) > 0 {
				connected.join(n, needed.candidates[0])
			}
		}
	}
	for _, needed := range g.needs {
		for _, n := range needed.candidates {
			connected.join(n, needed.candidates[0])
		}
	}
	for _, r := range g.roots {
		for _, n := range r.candidates {
			connected.join(r, n)
		}
	}
	byLeader := map[any]*graph{}
	partOf := func(member any) *graph {
		leader := connected.find(member)
		if byLeader[leader] == nil {
			byLeader[leader] = &graph{deadline: g.deadline}
			parts = append(parts, byLeader[leader])
		}
		return byLeader[leader]
	}
	for _, r := range g.roots {
		part := partOf(r)
		part.roots = append(part.roots, r)
	}
	for _, n := range g.nodes {
		part := partOf(n)
		if part.nodes = append(part.nodes, n); n.existing {
			part.existing = append(part.existing, n)
		}
	}
	return parts
}
