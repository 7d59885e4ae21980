package kube

import (
	"context"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
)

// Indexes that every Store has, beside that of namespaces.
const (
	ByOwner     = "owner"
	ByComponent = "component"
)

// Metadata is an object of which only the metadata is held.
type Metadata = metav1.PartialObjectMetadata

// selection says which objects of a kind are watched.
type selection struct {
	namespace, labels, fields string
	// matches restates fields.
	matches func(client.Object) bool
	// keep filters where no selector can. The other objects are seen and dropped.
	keep func(client.Object) bool
	// trim drops more of an object than slim does.
	trim    func(client.Object)
	indexes cache.Indexers
}

// newStore watches objects like the example from the start.
func newStore[T client.Object](c *Cluster, example T, selected selection) *Store[T] {
	store, kind := buildStore(c, example, selected), c.KindOf(example).GroupKind()
	c.all, c.stores[kind] = append(c.all, store.Untyped()), append(c.stores[kind], store.Untyped())
	return store
}

// buildStore prepares a watch. Custom resources arrive unstructured and are decoded one by one,
// so that one that does not decode cannot break the watch for all.
func buildStore[T client.Object](c *Cluster, example T, selected selection) *Store[T] {
	kind := c.KindOf(example)
	selector, err := labels.Parse(selected.labels)
	if err != nil {
		panic(err)
	}
	store := &watched{advanced: make(chan struct{}), holds: func(object client.Object) bool {
		return selector.Matches(labels.Set(object.GetLabels())) && (selected.namespace == "" || selected.namespace == object.GetNamespace()) &&
			(selected.matches == nil || selected.matches(object)) && (selected.keep == nil || selected.keep(object))
	}}
	_, metadataOnly := any(example).(*Metadata)
	var wire runtime.Object = example
	if IsCustom(kind) && !metadataOnly {
		wire = Empty(kind)
	}
	indexes := cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc, ByOwner: index(ownerKeys), ByComponent: index(componentKeys)}
	maps.Copy(indexes, selected.indexes)
	store.informer = cache.NewSharedIndexInformer(c.listWatch(kind, wire, selected, func(object client.Object) {
		for _, passed := range store.passing {
			passed(client.ObjectKeyFromObject(object))
		}
	}), wire, 0, indexes)
	// These fail only on an informer that has been started.
	_ = store.informer.SetTransform(func(item any) (any, error) {
		object := slim(item.(client.Object), example)
		if selected.trim != nil {
			selected.trim(object)
		}
		return object, nil
	})
	_, _ = store.informer.AddEventHandler(listener{store})
	return &Store[T]{store}
}

// Empty is an unstructured object of a kind.
func Empty(kind schema.GroupVersionKind) *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(kind)
	return object
}

func metadataOf(kind schema.GroupVersionKind) *Metadata {
	object := &Metadata{}
	object.SetGroupVersionKind(kind)
	return object
}

func (c *Cluster) listWatch(kind schema.GroupVersionKind, wire runtime.Object, selected selection, passing func(client.Object)) cache.ListerWatcher {
	newList := func() client.ObjectList {
		var list runtime.Object
		listKind := kind.GroupVersion().WithKind(kind.Kind + "List")
		switch wire.(type) {
		case *Metadata:
			list = &metav1.PartialObjectMetadataList{}
		case *unstructured.Unstructured:
			list = &unstructured.UnstructuredList{}
		default:
			list, _ = Scheme.New(listKind)
		}
		list.GetObjectKind().SetGroupVersionKind(listKind)
		return list.(client.ObjectList)
	}
	options := func(raw metav1.ListOptions) *client.ListOptions {
		raw.LabelSelector, raw.FieldSelector = selected.labels, selected.fields
		return &client.ListOptions{Namespace: selected.namespace, Raw: &raw, Limit: raw.Limit, Continue: raw.Continue}
	}
	dropped := func(item runtime.Object) bool {
		object, ok := item.(client.Object)
		if !ok || selected.keep == nil || selected.keep(object) {
			return false
		}
		passing(object)
		return true
	}
	return &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, raw metav1.ListOptions) (runtime.Object, error) {
			if selected.keep != nil {
				raw.ResourceVersion = "" // With one, the API server may send them all in one page.
			}
			list := newList()
			if err := c.Reader.List(ctx, list, options(raw)); err != nil || selected.keep == nil {
				return list, err
			}
			var kept []runtime.Object
			_ = meta.EachListItemWithAlloc(list, func(item runtime.Object) error {
				if !dropped(item) {
					kept = append(kept, item)
				}
				return nil
			})
			return list, meta.SetList(list, kept)
		},
		WatchFuncWithContext: func(ctx context.Context, raw metav1.ListOptions) (watch.Interface, error) {
			events, err := c.client.Watch(ctx, newList(), options(raw))
			if err != nil || selected.keep == nil {
				return events, err
			}
			return watch.Filter(events, func(event watch.Event) (watch.Event, bool) {
				if event.Type == watch.Bookmark || !dropped(event.Object) {
					return event, true
				}
				// It may have been kept until this change.
				return watch.Event{Type: watch.Deleted, Object: event.Object}, event.Type == watch.Modified
			}), nil
		},
	}
}

// slim gives an object the example's type and drops what nothing reads.
func slim(object, example client.Object) client.Object {
	if object.GetManagedFields() != nil {
		object.SetManagedFields(nil)
	}
	if partial, ok := object.(*Metadata); ok {
		// These hold the whole object, or its examples.
		delete(partial.Annotations, "kubectl.kubernetes.io/last-applied-configuration")
		delete(partial.Annotations, "alm-examples")
		partial.SetGroupVersionKind(example.GetObjectKind().GroupVersionKind())
	}
	raw, ok := object.(*unstructured.Unstructured)
	if _, wanted := example.(*unstructured.Unstructured); !ok || wanted {
		return object
	}
	return Typed(raw, example)
}

func index[T client.Object](keys func(T) []string) cache.IndexFunc {
	return func(item any) ([]string, error) { return keys(item.(T)), nil }
}

func ownerKeys(object client.Object) []string {
	var keys []string
	for _, owner := range naming.OwnersOf(object) {
		keys = append(keys, owner.String())
	}
	return keys
}

func componentKeys(object client.Object) []string {
	return slices.Collect(maps.Keys(naming.ComponentLabels(object)))
}
