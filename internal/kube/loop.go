package kube

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

// Key names what a Loop works on: an object, a namespace or a name.
type Key = types.NamespacedName

// Loop runs one function for each key that is woken, never twice at once, and again with back-off after an error.
type Loop struct {
	Name    string
	Workers int

	queue workqueue.TypedRateLimitingInterface[Key]
}

const maxBackoff = 30 * time.Second

// Register adds the loop to a manager. It can be woken from then on, and works during a duty or, with none, on every replica.
func (l *Loop) Register(mgr manager.Manager, duty *Duty, work func(context.Context, Key) error) error {
	l.queue = workqueue.NewTypedRateLimitingQueueWithConfig(
		workqueue.NewTypedItemExponentialFailureRateLimiter[Key](20*time.Millisecond, maxBackoff),
		workqueue.TypedRateLimitingQueueConfig[Key]{Name: l.Name})
	_, err := controller.NewTyped(l.Name, mgr, controller.TypedOptions[Key]{
		MaxConcurrentReconciles: l.Workers, SkipNameValidation: new(true),
		NewQueue: func(string, workqueue.TypedRateLimiter[Key]) workqueue.TypedRateLimitingInterface[Key] {
			return l.queue
		},
		Reconciler: reconcile.TypedFunc[Key](func(ctx context.Context, key Key) (reconcile.Result, error) {
			if duty != nil {
				ctx = duty.await(ctx)
			}
			err := ctx.Err()
			if err == nil {
				err = work(ctx, key)
			}
			if Raced(err) || ctx.Err() != nil {
				// Quietly, but with back-off: a race that never ends must not spin.
				return reconcile.Result{Requeue: true}, nil //nolint:staticcheck // RequeueAfter has no back-off.
			}
			return reconcile.Result{}, err
		}),
	})
	return err
}

// Raced reports whether an error only says that something else changed the cluster first.
func Raced(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || apierrors.IsNotFound(err) ||
		apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause)
}

// Passing reports whether an error says nothing about the request itself, so that the same one may soon succeed.
func Passing(err error) bool {
	var network net.Error
	return Raced(err) || apierrors.IsServiceUnavailable(err) || apierrors.IsTooManyRequests(err) || apierrors.IsTimeout(err) ||
		apierrors.IsServerTimeout(err) || errors.As(err, &network) || errors.Is(err, context.Canceled)
}

// Wake asks for a pass.
func (l *Loop) Wake(key Key) { l.queue.Add(key) }

// WakeFor asks for a pass on an object.
func (l *Loop) WakeFor(object client.Object) { l.Wake(client.ObjectKeyFromObject(object)) }

// WakeAfter asks for a pass at the latest after a delay.
func (l *Loop) WakeAfter(key Key, delay time.Duration) { l.queue.AddAfter(key, delay) }

// WakeAll asks for a pass on each object.
func WakeAll[T client.Object](l *Loop, objects []T) {
	for _, object := range objects {
		l.WakeFor(object)
	}
}

// Turns lets one of the loops that install things work on a namespace at a time,
// so that none of them sees, and reports, another's half-done work.
type Turns struct {
	mutex   sync.Mutex
	waiting map[string][]func()
}

// Take claims a namespace. If it is busy, Take returns nil and the key is woken when it is free.
func (t *Turns) Take(loop *Loop, key Key) (release func()) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if waiting, busy := t.waiting[key.Namespace]; busy {
		t.waiting[key.Namespace] = append(waiting, func() { loop.Wake(key) })
		return nil
	}
	if t.waiting == nil {
		t.waiting = map[string][]func(){}
	}
	t.waiting[key.Namespace] = nil
	return func() {
		t.mutex.Lock()
		waiting := t.waiting[key.Namespace]
		delete(t.waiting, key.Namespace)
		t.mutex.Unlock()
		for _, wake := range waiting {
			wake()
		}
	}
}
