package kube

import (
	"context"
	"sync"
)

// Duty says when this replica may do a kind of work. It begins switched off.
type Duty struct {
	mutex sync.Mutex
	// term is nil while the duty is off.
	term  context.Context
	end   context.CancelFunc
	begun []func()
}

// OnBegin reports each time that the duty comes on, since its loops ignore what happens while it is off.
func (d *Duty) OnBegin(begun func()) { d.begun = append(d.begun, begun) }

// Set switches the duty on for at most as long as the context lasts, or off, which cancels the work that is under way.
func (d *Duty) Set(ctx context.Context, on bool) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	switch {
	case on == (d.term != nil):
	case on:
		d.term, d.end = context.WithCancel(ctx)
		for _, begun := range d.begun {
			go begun()
		}
	default:
		d.end()
		d.term = nil
	}
}

// On reports whether the duty is.
func (d *Duty) On() bool { return d.current() != nil }

// current is nil while the duty is off, and else ends with it.
func (d *Duty) current() context.Context {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	return d.term
}
