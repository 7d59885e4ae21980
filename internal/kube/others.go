package kube

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// ErrNotServed says that the cluster lacks a kind.
var ErrNotServed = errors.New("the cluster does not serve that kind")

// laterWatch is one of a kind that is watched only since an operator shipped it.
type laterWatch struct {
	*Store[*Metadata]
	stop context.CancelFunc
}

// OnAny reports each change to any watched object, with its kind. It must be called before Run.
func (c *Cluster) OnAny(touched func(schema.GroupKind, client.Object)) {
	c.onAny = append(c.onAny, touched)
	for kind, stores := range c.stores {
		for _, store := range stores {
			store.OnEach(func(object client.Object) { touched(kind, object) })
		}
	}
}

// Seen returns at least the metadata of an object that Davit manages, or nil if there is none.
// A kind that no store holds is watched from then on.
func (c *Cluster) Seen(ctx context.Context, like *Metadata) (client.Object, error) {
	kind := like.GroupVersionKind()
	stores := c.stores[kind.GroupKind()]
	if stores == nil {
		store, err := c.watchLater(ctx, kind)
		if err != nil {
			return nil, err
		}
		stores = []AnyStore{store.Untyped()}
	}
	for _, store := range stores {
		if object := store.Get(like.Namespace, like.Name); object != nil {
			return object, nil
		}
	}
	return nil, nil
}

func (c *Cluster) watchLater(ctx context.Context, kind schema.GroupVersionKind) (*Store[*Metadata], error) {
	if served, err := c.Serves(ctx, kind); err != nil {
		return nil, err
	} else if !served {
		if known, ok := c.later.LoadAndDelete(kind); ok {
			known.(laterWatch).stop()
		}
		return nil, ErrNotServed
	}
	known, ok := c.later.Load(kind)
	if !ok {
		watching, stop := context.WithCancel(c.life)
		fresh := laterWatch{buildStore(c, metadataOf(kind), selection{labels: managedOnly}), stop}
		if known, ok = c.later.LoadOrStore(kind, fresh); ok {
			stop()
		} else {
			for _, touched := range c.onAny {
				fresh.OnEach(func(object *Metadata) { touched(kind.GroupKind(), object) })
			}
			go fresh.informer.RunWithContext(watching)
		}
	}
	store := known.(laterWatch).Store
	ctx, cancel := context.WithTimeout(ctx, maxWatchLag)
	defer cancel()
	if !cache.WaitFor(ctx, "", store.informer.HasSyncedChecker()) {
		return nil, ctx.Err()
	}
	return store, nil
}
