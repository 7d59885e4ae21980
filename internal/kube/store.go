// Package kube is Davit's view of a cluster and its connection to it.
package kube

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
)

// Store is a watched set of objects. It hands out the cached objects themselves, which must never be changed.
// Its handlers are added before it runs. They run one after another, and must not wait for anything.
type Store[T client.Object] struct{ *watched }

// AnyStore is a Store of any kind.
type AnyStore = *Store[client.Object]

type watched struct {
	informer cache.SharedIndexInformer
	// holds says whether an object is one that the watch selects.
	holds    func(client.Object) bool
	handlers []func(before, after client.Object)
	// passing is told of objects that the watch sees and does not keep.
	passing []func(types.NamespacedName)

	mutex    sync.Mutex
	seen     string
	advanced chan struct{}
}

// Get returns the named object, or nil.
func (s *Store[T]) Get(namespace, name string) T {
	item, _, _ := s.informer.GetStore().GetByKey(cache.NewObjectName(namespace, name).String())
	object, _ := item.(T)
	return object
}

// All returns every object. Like every list of a Store, it is sorted by namespace and name.
func (s *Store[T]) All() []T { return sorted[T](s.informer.GetStore().List()) }

// In returns the objects of a namespace.
func (s *Store[T]) In(namespace string) []T { return s.By(cache.NamespaceIndex, namespace) }

// OwnedBy returns the objects that name the owner in their labels or, for a CSV, their owner references.
func (s *Store[T]) OwnedBy(owner naming.Owner) []T { return s.By(ByOwner, owner.String()) }

// By returns the objects with that key in an index.
func (s *Store[T]) By(index, key string) []T {
	items, err := s.informer.GetIndexer().ByIndex(index, key)
	if err != nil {
		panic(err) // The index does not exist.
	}
	return sorted[T](items)
}

func sorted[T client.Object](items []any) []T {
	objects := make([]T, len(items))
	for i, item := range items {
		objects[i] = item.(T)
	}
	slices.SortFunc(objects, func(a, b T) int {
		return cmp.Or(cmp.Compare(a.GetNamespace(), b.GetNamespace()), cmp.Compare(a.GetName(), b.GetName()))
	})
	return objects
}

// Untyped is the store for code that treats several kinds alike.
func (s *Store[T]) Untyped() AnyStore { return &Store[client.Object]{s.watched} }

// OnChange reports each change. Before is nil for a new object and after is nil for a deleted one.
func (s *Store[T]) OnChange(changed func(before, after T)) {
	s.handlers = append(s.handlers, func(before, after client.Object) {
		b, _ := before.(T)
		a, _ := after.(T)
		changed(b, a)
	})
}

// OnEach reports both the old and the new state of whatever changes.
func (s *Store[T]) OnEach(touched func(T)) {
	s.Untyped().OnChange(func(before, after client.Object) {
		for _, object := range []client.Object{before, after} {
			if object != nil {
				touched(object.(T))
			}
		}
	})
}

// Wakes asks for a pass on whatever changes.
func (s *Store[T]) Wakes(loop *Loop) { s.Untyped().OnEach(loop.WakeFor) }

// OnDelete reports each object that is gone.
func (s *Store[T]) OnDelete(gone func(types.UID)) {
	s.Untyped().OnChange(func(before, after client.Object) {
		if before != nil && (after == nil || after.GetUID() != before.GetUID()) {
			gone(before.GetUID())
		}
	})
}

// OnPassing reports changes to objects that the store is told of and does not keep.
func (s *Store[T]) OnPassing(passed func(types.NamespacedName)) {
	s.passing = append(s.passing, passed)
}

// listener is the informer's one handler: each further one would cost two goroutines and a buffer.
type listener struct{ *watched }

func (l listener) OnAdd(item any, _ bool) { l.report(nil, item.(client.Object)) }

func (l listener) OnUpdate(before, after any) {
	l.report(before.(client.Object), after.(client.Object))
}

func (l listener) OnDelete(item any) {
	if tombstone, ok := item.(cache.DeletedFinalStateUnknown); ok {
		item = tombstone.Obj
	}
	if object, ok := item.(client.Object); ok {
		l.report(object, nil)
	}
}

func (s *watched) report(before, after client.Object) {
	for _, changed := range s.handlers {
		changed(before, after)
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if version := cmp.Or(after, before).GetResourceVersion(); !atLeast(s.seen, version) {
		s.seen = version
	}
	close(s.advanced)
	s.advanced = make(chan struct{})
}

func atLeast(version, other string) bool {
	order, err := resourceversion.CompareResourceVersion(version, other)
	return err == nil && order >= 0
}

// maxWatchLag bounds the wait for a watch that is down. Writes carry preconditions, so going on is safe.
const maxWatchLag = 5 * time.Second

// await returns once the store shows a write, so that no pass acts on the state from before the last one.
func (s *Store[T]) await(ctx context.Context, written client.Object, deleted bool) {
	if !deleted && !s.holds(written) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, maxWatchLag)
	defer cancel()
	for {
		s.mutex.Lock()
		done, advanced := atLeast(s.seen, written.GetResourceVersion()), s.advanced
		s.mutex.Unlock()
		if deleted {
			cached := s.Untyped().Get(written.GetNamespace(), written.GetName())
			done = cached == nil || cached.GetUID() != written.GetUID() || cached.GetDeletionTimestamp() != nil
		}
		if done {
			return
		}
		select {
		case <-advanced:
		case <-ctx.Done():
			return
		}
	}
}
