package controller

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"davit.dev/davit/internal/ansible/cache"
	"davit.dev/davit/internal/ansible/owner"
	"davit.dev/davit/internal/ansible/runner"
)

// Of the resources that wait, those of higher priority run first.
const (
	priorityChange = 0
	// An edit of a dependent is most often the echo of a run.
	priorityEdit    = -10
	priorityRestart = -20
	priorityTimer   = -30
)

const discoveryInterval = 2 * time.Second

// start returns at once, so that a kind which is not served yet holds up no other.
func (c *Controller) start(ctx context.Context, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
	c.queue = queue.(priorityqueue.PriorityQueue[reconcile.Request])
	c.stopping = ctx.Done()
	go func() {
		if c.awaitKind(ctx, log.Log.WithValues("kind", c.Watch.GroupVersionKind)) != nil {
			return
		}
		close(c.started)
		for _, stream := range c.Cache.Streams(c.resource) {
			stream.Subscribe(c.resourceChanged)
		}
		c.forgetDeleted(ctx)
	}()
	return nil
}

// forgetDeleted clears away the files of resources that went while no operator ran.
func (c *Controller) forgetDeleted(ctx context.Context) {
	for _, name := range runner.Remembered(c.Watch.GroupVersionKind, c.resource.Namespaced) {
		if _, err := c.client(name.Namespace).Get(ctx, name.Name, metav1.GetOptions{}); apierrors.IsNotFound(err) {
			c.enqueue(priorityTimer, name)
		}
	}
}

func (c *Controller) awaitKind(ctx context.Context, log logr.Logger) error {
	reported := false
	return wait.PollUntilContextCancel(ctx, discoveryInterval, true, func(context.Context) (found bool, err error) {
		if c.resource, err = c.Cache.ByKind(c.Watch.GroupVersionKind); err != nil && !reported {
			log.Error(err, "Waiting for the API server to serve this kind")
			reported = true
		}
		return err == nil, nil
	})
}

// enqueue passes over names that cannot be those of this watch's resources. Anyone can write an owner into an object.
func (c *Controller) enqueue(priority int, names ...types.NamespacedName) {
	for _, name := range names {
		inScope := !c.resource.Namespaced || name.Namespace != "" && c.Cache.Serves(name.Namespace)
		if inScope && name.Name != "" && len(content.IsPathSegmentName(name.Name))+len(content.IsPathSegmentName(name.Namespace)) == 0 {
			c.queue.AddWithOpts(priorityqueue.AddOpts{Priority: &priority}, reconcile.Request{NamespacedName: name})
		}
	}
}

func (c *Controller) resourceChanged(change cache.Change) {
	old, object := change.Old, change.New
	was, is := old != nil && c.selects(old), object != nil && c.selects(object)
	switch {
	case was && !is: // The pass only removes its files.
		c.enqueue(priorityChange, nameOf(old))
	case is && change.Initial && object.HasStatus && object.DeletionTimestamp == nil:
		c.enqueue(priorityRestart, nameOf(object))
	case is && (!was || c.differ(old, object)):
		c.enqueue(priorityChange, nameOf(object))
	}
}

func (c *Controller) differ(old, object *cache.Object) bool {
	switch {
	case old.UID != object.UID, !old.DeletionTimestamp.Equal(object.DeletionTimestamp):
		return true
	case object.Generation != 0:
		return old.Generation != object.Generation || c.Watch.WatchAnnotationsChanges && !maps.Equal(old.Annotations, object.Annotations)
	case c.Watch.ManageStatus: // Otherwise each run's conditions would start the next.
		return old.Content != object.Content
	}
	return old.ResourceVersion != object.ResourceVersion
}

func nameOf(object *cache.Object) types.NamespacedName {
	return types.NamespacedName{Namespace: object.Namespace, Name: object.Name}
}

// Follow makes sure that changes to a kind which a run is about to touch reach their owners. Since reads count too, and every
// resource has a run after a restart, the watches come back without any record of them.
func (c *Controller) Follow(ctx context.Context, resource cache.Resource, namespace string) *cache.Stream {
	select {
	case <-c.started:
	default: // A sidecar has asked a replica that does not lead.
		return nil
	}
	unwanted := !resource.Namespaced && c.resource.Namespaced && !c.Watch.WatchClusterScopedResources
	// A play that counts up its Event in each run would never rest.
	kind := resource.GroupVersionKind()
	if unwanted || slices.Contains(c.Watch.Blacklist, kind) || kind.Kind == "Event" && (kind.Group == "" || kind.Group == "events.k8s.io") {
		return nil
	}
	stream := c.Cache.Stream(resource, namespace)
	filled := stream.Await(ctx)
	if c.FollowDependents {
		subscribe, _ := c.followed.LoadOrStore(stream, sync.OnceFunc(func() { c.subscribe(stream, filled) }))
		subscribe.(func())()
	}
	return stream
}

func (c *Controller) subscribe(dependents *cache.Stream, filled bool) {
	dependents.Subscribe(c.dependentChanged)
	if filled {
		return
	}
	// What is deleted before a stream fills leaves no trace in it.
	go func() {
		select {
		case <-dependents.Filled():
			c.enqueue(priorityRestart, runner.Remembered(c.Watch.GroupVersionKind, c.resource.Namespaced)...)
		case <-c.stopping:
		}
	}()
}

func (c *Controller) dependentChanged(change cache.Change) {
	owners := func(object *cache.Object) []types.NamespacedName {
		return owner.Of(object, c.Watch.GroupKind(), c.resource.Namespaced)
	}
	switch {
	case change.Old == nil:
	case change.New == nil:
		c.enqueue(priorityChange, owners(change.Old)...)
	case change.Old.Content != change.New.Content:
		c.enqueue(priorityEdit, append(owners(change.Old), owners(change.New)...)...)
	}
}
