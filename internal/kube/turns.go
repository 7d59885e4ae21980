package kube

import (
	"slices"
	"sync"
)

// turns lets one of the loops that install things work on a namespace at a time, so that none of them sees, and reports,
// another's half-done work. They go in the order of asking: a pass over all of a namespace's Subscriptions then runs once for
// each round of its plans and CSVs, and not once for each of them.
type turns struct {
	mutex sync.Mutex
	// The first of each namespace's line has the turn.
	lines map[string][]ticket
}

type ticket struct {
	loop *Loop
	key  Key
}

// take reports whether it is a ticket's turn. If not, its key is queued again when it is.
func (t *turns) take(asking ticket) bool {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	namespace := asking.key.Namespace
	if !slices.Contains(t.lines[namespace], asking) {
		t.lines[namespace] = append(t.lines[namespace], asking)
	}
	return t.lines[namespace][0] == asking
}

func (t *turns) pass(namespace string) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if line := t.lines[namespace][1:]; len(line) > 0 {
		t.lines[namespace] = line
		line[0].loop.queue.Add(line[0].key)
	} else {
		delete(t.lines, namespace)
	}
}
