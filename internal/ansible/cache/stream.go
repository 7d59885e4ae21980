package cache

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	toolscache "k8s.io/client-go/tools/cache"

	"davit.dev/davit/internal/ansible/metrics"
)

// startPatience is how long after its start requests wait for a stream that has neither filled nor failed.
const startPatience = 5 * time.Second

// Stream is one list and watch: of a resource in one namespace, or in all.
type Stream struct {
	Resource Resource

	lifetime  context.Context
	namespace string
	client    dynamic.ResourceInterface
	informer  toolscache.SharedIndexInformer
	log       logr.Logger
	started   time.Time

	mutex    sync.Mutex
	watching bool
	failure  error
	// floor is the resource version below which the store is behind a write.
	floor string
	// unversioned counts writes, such as deletions, that the floor does not cover yet.
	unversioned int
}

func startStream(lifetime context.Context, resource Resource, namespace string, client dynamic.ResourceInterface) *Stream {
	s := &Stream{Resource: resource, lifetime: lifetime, namespace: namespace, floor: "1", client: client, started: time.Now()}
	s.log = logr.FromContextOrDiscard(lifetime).WithValues("resource", resource.GroupResource().String(), "namespace", namespace)
	s.informer = toolscache.NewSharedIndexInformer(&toolscache.ListWatch{ListWithContextFunc: s.list, WatchFuncWithContext: s.watch}, &unstructured.Unstructured{}, 0,
		toolscache.Indexers{toolscache.NamespaceIndex: toolscache.MetaNamespaceIndexFunc})
	// These fail only once the informer runs.
	_ = s.informer.SetTransform(compact)
	_ = s.informer.SetWatchErrorHandlerWithContext(func(_ context.Context, _ *toolscache.Reflector, err error) { s.report(err) })
	go s.informer.RunWithContext(lifetime)
	return s
}

func (s *Stream) list(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	if options.ResourceVersion == "0" { // That allows an answer from before writes that were made while no stream ran.
		options.ResourceVersion = ""
	}
	return s.client.List(ctx, options)
}

func (s *Stream) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	events, err := s.client.Watch(ctx, options)
	// A server that cannot stream the first list calls the request invalid, and the informer then lists.
	if options.SendInitialEvents == nil || err == nil || apierrors.IsForbidden(err) {
		s.report(err)
	}
	return events, err
}

// report logs only changes, since a refused watch is tried again for ever.
func (s *Stream) report(err error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	switch {
	case err != nil && s.failure == nil && s.lifetime.Err() == nil && !apierrors.IsResourceExpired(err):
		s.log.Error(err, "Cannot watch: changes to these objects start no run until this is put right")
		s.failure = err
	case err == nil && s.failure != nil:
		s.log.Info("Watching again")
		s.failure = nil
	}
	s.watching = err == nil
	metrics.SetWatchFailing(s.Resource.GroupResource(), s.namespace, s.failure != nil)
}

// Await waits for a new stream to fill, and reports whether it has. It does not wait for one that is refused.
func (s *Stream) Await(ctx context.Context) bool {
	ctx, cancel := context.WithDeadline(ctx, s.started.Add(startPatience))
	defer cancel()
	_ = wait.PollUntilContextCancel(ctx, 2*time.Millisecond, true, func(context.Context) (bool, error) {
		s.mutex.Lock()
		defer s.mutex.Unlock()
		return s.failure != nil || s.watching && s.informer.HasSynced(), nil
	})
	return s.informer.HasSynced()
}

// Filled is closed once the stream has its first list.
func (s *Stream) Filled() <-chan struct{} { return s.informer.HasSyncedChecker().Done() }

// Change is a creation if Old is nil, and a deletion if New is.
type Change struct {
	Old, New *Object
	// Initial marks an object that was there before the subscription.
	Initial bool
}

// Subscribe calls a function for every object that is there, and then for every change.
func (s *Stream) Subscribe(notify func(Change)) {
	// This fails only after the cache's end.
	_, _ = s.informer.AddEventHandler(toolscache.ResourceEventHandlerDetailedFuncs{
		AddFunc:    func(item any, initial bool) { notify(Change{New: item.(*Object), Initial: initial}) },
		UpdateFunc: func(before, after any) { notify(Change{Old: before.(*Object), New: after.(*Object)}) },
		DeleteFunc: func(item any) {
			if missed, ok := item.(toolscache.DeletedFinalStateUnknown); ok {
				item = missed.Obj
			}
			notify(Change{Old: item.(*Object)})
		},
	})
}

func (s *Stream) require(version string) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if version != "" {
		s.raiseFloor(version)
	} else if s.unversioned++; s.unversioned == 1 {
		go s.coverUnversioned()
	}
}

func (s *Stream) raiseFloor(version string) {
	if order, _ := resourceversion.CompareResourceVersion(version, s.floor); order > 0 {
		s.floor = version
	}
}

// coverUnversioned takes the version of a list as the floor for the writes that came before it.
func (s *Stream) coverUnversioned() {
	_ = wait.PollUntilContextCancel(s.lifetime, time.Second, true, func(ctx context.Context) (bool, error) {
		s.mutex.Lock()
		covered, refused := s.unversioned, s.failure != nil
		s.mutex.Unlock()
		if refused {
			return false, nil
		}
		list, err := s.client.List(ctx, metav1.ListOptions{Limit: 1})
		if err != nil {
			return false, nil
		}
		s.mutex.Lock()
		defer s.mutex.Unlock()
		s.raiseFloor(list.GetResourceVersion())
		s.unversioned -= covered
		return s.unversioned == 0, nil
	})
}

// current returns the store's resource version, unless the store may lack a write or has no watch to feed it.
func (s *Stream) current() (string, bool) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	version := s.informer.GetStore().LastStoreSyncResourceVersion()
	order, err := resourceversion.CompareResourceVersion(version, s.floor)
	return version, err == nil && order >= 0 && s.unversioned == 0 && s.watching && s.informer.HasSynced()
}

// Get returns nil where the server must be asked.
func (s *Stream) Get(namespace, name string) *Object {
	if _, ok := s.current(); !ok {
		return nil
	}
	item, _, _ := s.informer.GetStore().GetByKey(toolscache.NewObjectName(namespace, name).String())
	object, _ := item.(*Object)
	return object
}

// List returns objects in the server's order, or false where the server must be asked.
func (s *Stream) List(namespace string, selector labels.Selector) (objects []*Object, version string, ok bool) {
	if version, ok = s.current(); !ok {
		return nil, "", false
	}
	err := toolscache.ListAllByNamespace(s.informer.GetIndexer(), namespace, selector, func(item any) { objects = append(objects, item.(*Object)) })
	slices.SortFunc(objects, func(a, b *Object) int { return cmp.Compare(a.Namespace+"/"+a.Name, b.Namespace+"/"+b.Name) })
	return objects, version, err == nil
}
