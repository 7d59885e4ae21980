package kube

import (
	"context"
	"fmt"
	"runtime/debug"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Key names what a Loop works on: an object, a namespace or a name.
type Key = types.NamespacedName

// Work is one pass.
type Work func(context.Context, Key) error

// Loop runs one function for each key that is woken, never twice at once, and again with back-off after an error.
type Loop struct {
	name    string
	workers int
	work    Work
	duty    *Duty
	turns   *turns
	queue   workqueue.TypedRateLimitingInterface[Key]
}

const minBackoff, maxBackoff = 20 * time.Millisecond, 30 * time.Second

// NewLoop adds a loop that works during a duty or, with none, on every replica. It must be called before Run.
func (c *Cluster) NewLoop(name string, workers int, duty *Duty, work Work) *Loop {
	// The queue has no name, since a named one wakes twice a second to update its metrics.
	queue := workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[Key](minBackoff, maxBackoff))
	loop := &Loop{name: name, workers: workers, work: work, duty: duty, queue: queue}
	c.loops = append(c.loops, loop)
	return loop
}

// Manage adds a loop for the replica that manages the cluster. When that duty begins, every object is reported as new.
func (c *Cluster) Manage(name string, workers int, work Work) *Loop {
	return c.NewLoop(name, workers, &c.Managing, func(ctx context.Context, key Key) error {
		if err := c.filled(); err != nil {
			return err
		}
		return work(ctx, key)
	})
}

// ManageInTurn is Manage for a loop whose passes need their key's namespace to themselves.
func (c *Cluster) ManageInTurn(name string, workers int, work Work) *Loop {
	loop := c.Manage(name, workers, work)
	loop.turns = &c.turns
	return loop
}

// Work runs the loops until the context ends.
func (c *Cluster) Work(ctx context.Context) {
	var workers sync.WaitGroup
	for _, loop := range c.loops {
		context.AfterFunc(ctx, loop.queue.ShutDown)
		for range loop.workers {
			workers.Go(func() {
				for key, stopped := loop.queue.Get(); !stopped; key, stopped = loop.queue.Get() {
					loop.visit(ctx, key)
				}
			})
		}
	}
	workers.Wait()
}

func (l *Loop) visit(ctx context.Context, key Key) {
	defer l.queue.Done(key)
	if l.turns != nil {
		if !l.turns.take(ticket{l, key}) {
			return
		}
		defer l.turns.pass(key.Namespace)
	}
	if l.duty != nil {
		ctx = l.duty.current()
	}
	if ctx == nil || ctx.Err() != nil {
		return
	}
	err := l.attempt(ctx, key)
	if err == nil {
		l.queue.Forget(key)
		return
	}
	// A race is no news, but one that never ends must not spin.
	if l.queue.AddRateLimited(key); !Raced(err) && ctx.Err() == nil {
		klog.ErrorS(err, "A pass failed, and will be repeated", "loop", l.name, "key", key)
	}
}

// attempt keeps an object that causes a panic from harming the others.
func (l *Loop) attempt(ctx context.Context, key Key) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	return l.work(ctx, key)
}

// Wake asks for a pass.
func (l *Loop) Wake(key Key) { l.WakeAfter(key, 0) }

// WakeFor asks for a pass on an object.
func (l *Loop) WakeFor(object client.Object) { l.Wake(client.ObjectKeyFromObject(object)) }

// WakeAfter asks for a pass at the latest after a delay.
func (l *Loop) WakeAfter(key Key, delay time.Duration) {
	if l.duty == nil || l.duty.On() {
		l.queue.AddAfter(key, delay)
	}
}

// WakeAll asks for a pass on each object.
func WakeAll[T client.Object](l *Loop, objects []T) {
	for _, object := range objects {
		l.WakeFor(object)
	}
}
