package kube

import (
	"context"
	"sync"
)

// Duty says when this replica may do a kind of work. It begins switched off.
type Duty struct {
	mutex sync.Mutex
	// term is nil while the duty is off, and changed is closed when it comes on.
	term    context.Context
	end     context.CancelFunc
	changed chan struct{}
}

// Set switches the duty on for at most as long as the context lasts, or off, which cancels the work that is under way.
func (d *Duty) Set(ctx context.Context, on bool) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	switch {
	case on == (d.term != nil):
	case on:
		if d.term, d.end = context.WithCancel(ctx); d.changed != nil {
			close(d.changed)
			d.changed = nil
		}
	default:
		d.end()
		d.term = nil
	}
}

// On reports whether the duty is.
func (d *Duty) On() bool {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	return d.term != nil
}

// await returns a context that ends with the duty, once that is on, or else the given one when it has ended.
func (d *Duty) await(ctx context.Context) context.Context {
	for ctx.Err() == nil {
		d.mutex.Lock()
		if d.term == nil && d.changed == nil {
			d.changed = make(chan struct{})
		}
		term, changed := d.term, d.changed
		d.mutex.Unlock()
		if term != nil {
			return term
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	return ctx
}
