package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/test/harness"
)

// writers is how many requests the benchmark has under way when it makes many objects.
const writers = 30

func sleep(ctx context.Context, duration time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(duration):
	}
}

// poll is for what cannot be watched.
func poll(ctx context.Context, done wait.ConditionWithContextFunc) error {
	return wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, done)
}

// each calls do for 0 to count-1, so many at once.
func each(count, atOnce int, do func(i int) error) error {
	group, failed := errgroup.WithContext(context.Background())
	group.SetLimit(atOnce)
	for i := 0; i < count && failed.Err() == nil; i++ {
		group.Go(func() error { return do(i) })
	}
	return group.Wait()
}

// deleteAtEnd is for objects that do not go with one of the run's namespaces.
func (b *bench) deleteAtEnd(object client.Object) client.Object {
	b.createdLock.Lock()
	defer b.createdLock.Unlock()
	b.created = append(b.created, object)
	return object
}

func (b *bench) cleanUp(ctx context.Context) error {
	if b.keep {
		return nil
	}
	return each(len(b.created), writers, func(i int) error { return client.IgnoreNotFound(b.Delete(ctx, b.created[i])) })
}

func (b *bench) namespaceNames(count int) (names []string) {
	for range count {
		b.serial++
		names = append(names, fmt.Sprint(b.name, "-ns", b.serial))
	}
	return names
}

func (b *bench) createNamespace(ctx context.Context, name string) error {
	return b.Create(ctx, b.deleteAtEnd(&corev1.Namespace{ObjectMeta: harness.Named(name)}))
}

// namespaces makes some, and waits until Kubernetes has put into each what a pod needs.
func (b *bench) namespaces(ctx context.Context, count int) ([]string, error) {
	names := b.namespaceNames(count)
	return names, each(count, 4, func(i int) error {
		if err := b.createNamespace(ctx, names[i]); err != nil {
			return err
		}
		return poll(ctx, func(ctx context.Context) (bool, error) {
			err := b.Get(ctx, kube.Key{Namespace: names[i], Name: "default"}, &corev1.ServiceAccount{})
			if err == nil {
				err = b.Get(ctx, kube.Key{Namespace: names[i], Name: "kube-root-ca.crt"}, &corev1.ConfigMap{})
			}
			return err == nil, client.IgnoreNotFound(err)
		})
	})
}

// goal is a set of objects that must each come to pass a test.
type goal[T client.Object] struct {
	list    client.ObjectList
	filter  []client.ListOption
	keys    []kube.Key
	reached func(T) bool
}

// time runs start, and returns how long it takes from then on to reach the goal.
func (g goal[T]) time(ctx context.Context, cluster client.WithWatch, start func() error) (time.Duration, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	missing, filter := sets.New(g.keys...), g.filter
	if len(g.keys) == 1 {
		filter = append(filter, client.InNamespace(g.keys[0].Namespace))
	}
	see := func(item runtime.Object) error {
		if object, ok := item.(T); ok && g.reached(object) {
			missing.Delete(client.ObjectKeyFromObject(object))
		}
		return nil
	}
	existing := g.list.DeepCopyObject().(client.ObjectList)
	if err := errors.Join(cluster.List(ctx, existing, filter...), meta.EachListItem(existing, see)); err != nil {
		return 0, err
	}
	// A busy API server ends watches that fall behind. To begin again with all that exists would keep it busy.
	changes, err := watchtools.NewRetryWatcherWithContext(ctx, existing.GetResourceVersion(), &cache.ListWatch{
		WatchFuncWithContext: func(ctx context.Context, from metav1.ListOptions) (watch.Interface, error) {
			return cluster.Watch(ctx, g.list, append(filter, &client.ListOptions{Raw: &from})...)
		},
	})
	if err != nil {
		return 0, err
	}
	began := time.Now()
	var starting errgroup.Group
	starting.Go(func() error {
		err := start()
		if err != nil {
			cancel(err)
		}
		return err
	})
	for missing.Len() > 0 {
		switch change, open := <-changes.ResultChan(); {
		case change.Type == watch.Error:
			cancel(apierrors.FromObject(change.Object))
		case !open:
			example, _ := missing.Clone().PopAny()
			return 0, fmt.Errorf("waiting for %d of %d objects, such as %s: %w", missing.Len(), len(g.keys), example, cmp.Or(starting.Wait(), context.Cause(ctx)))
		case change.Type != watch.Deleted:
			_ = see(change.Object)
		}
	}
	taken := time.Since(began)
	return taken, starting.Wait()
}
