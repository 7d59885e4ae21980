package controller

import "context"

// Memory that is set aside for the runtime with its warm Python, and for each run.
const (
	baseMemory = 192 << 20
	runMemory  = 96 << 20
)

// Slots limit the runs of all watches together. Each watch has one of its own besides, since a play may wait for another
// watch's resource. The zero value sets no limit.
type Slots struct{ own, shared chan struct{} }

// SlotsFor returns a function that makes each watch's Slots, for a limit of memory in bytes. Zero is no limit.
func SlotsFor(memory uint64) func() Slots {
	if memory == 0 {
		return func() Slots { return Slots{} }
	}
	shared := make(chan struct{}, (max(memory, baseMemory+runMemory)-baseMemory)/runMemory-1)
	return func() Slots { return Slots{own: make(chan struct{}, 1), shared: shared} }
}

func (s Slots) take(ctx context.Context) (release func(), err error) {
	if s.own == nil || ctx.Err() != nil {
		return func() {}, ctx.Err()
	}
	select { // The shared ones are better left to others.
	case s.own <- struct{}{}:
		return func() { <-s.own }, nil
	default:
	}
	select {
	case s.own <- struct{}{}:
		return func() { <-s.own }, nil
	case s.shared <- struct{}{}:
		return func() { <-s.shared }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
