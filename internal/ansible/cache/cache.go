// Package cache watches kinds on demand, each namespace by itself, so that one refusal leaves the others working.
package cache

import (
	"context"
	"slices"
	"strings"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
)

// Namespaces are those that the operator serves. None means all.
type Namespaces []string

// ParseNamespaces reads WATCH_NAMESPACE.
func ParseNamespaces(list string) Namespaces {
	names := strings.Fields(strings.ReplaceAll(list, ",", " "))
	slices.Sort(names)
	return slices.Compact(names)
}

// Resource is a kind as the API server serves it.
type Resource struct {
	schema.GroupVersionResource
	Kind       string
	Namespaced bool
	// Watchable is false for kinds such as access reviews, which are requests and not objects.
	Watchable bool
}

// GroupVersionKind is that of the resource's objects.
func (r Resource) GroupVersionKind() schema.GroupVersionKind {
	return r.GroupVersion().WithKind(r.Kind)
}

type streamKey struct {
	resource  schema.GroupVersionResource
	namespace string
}

// Cache is the one place that knows the namespaces, for watched resources, dependents and cached reads alike.
type Cache struct {
	Client dynamic.Interface

	lifetime   context.Context
	namespaces Namespaces
	discovery  *discovery.DiscoveryClient

	mutex     sync.Mutex
	resources map[schema.GroupVersionResource]Resource
	streams   map[streamKey]*Stream
}

// New makes a cache whose watches last as long as the context.
func New(lifetime context.Context, config *rest.Config, namespaces Namespaces) (*Cache, error) {
	client, err := dynamic.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	discoverer, err := discovery.NewDiscoveryClientForConfig(config)
	return &Cache{
		Client: client, lifetime: lifetime, namespaces: namespaces, discovery: discoverer,
		resources: map[schema.GroupVersionResource]Resource{}, streams: map[streamKey]*Stream{},
	}, err
}

// ByName finds a resource by the name in its URL.
func (c *Cache) ByName(name schema.GroupVersionResource) (Resource, error) {
	c.mutex.Lock()
	resource, known := c.resources[name]
	c.mutex.Unlock()
	if known {
		return resource, nil
	}
	return c.discover(name.GroupVersion(), name.Resource, func(r Resource) string { return r.Resource })
}

// ByKind finds the resource of a kind.
func (c *Cache) ByKind(kind schema.GroupVersionKind) (Resource, error) {
	return c.discover(kind.GroupVersion(), kind.Kind, func(r Resource) string { return r.Kind })
}

func (c *Cache) discover(version schema.GroupVersion, wanted string, nameOf func(Resource) string) (Resource, error) {
	list, err := c.discovery.ServerResourcesForGroupVersion(version.String())
	if err != nil {
		return Resource{}, err
	}
	for _, served := range list.APIResources {
		resource := Resource{GroupVersionResource: version.WithResource(served.Name), Kind: served.Kind, Namespaced: served.Namespaced, Watchable: watchable(served)}
		if nameOf(resource) == wanted && !strings.Contains(served.Name, "/") {
			c.mutex.Lock()
			defer c.mutex.Unlock()
			c.resources[resource.GroupVersionResource] = resource
			return resource, nil
		}
	}
	return Resource{}, apierrors.NewNotFound(schema.GroupResource{Resource: version.String()}, wanted)
}

func watchable(served metav1.APIResource) bool {
	return slices.Contains(served.Verbs, "get") && slices.Contains(served.Verbs, "list") && slices.Contains(served.Verbs, "watch")
}

// Serves reports whether a namespace is one of the operator's. "" stands for all at once.
func (c *Cache) Serves(namespace string) bool {
	return len(c.namespaces) == 0 || slices.Contains(c.namespaces, namespace)
}

// Streams returns, and starts if need be, the streams that together cover a resource in the operator's namespaces.
func (c *Cache) Streams(resource Resource) []*Stream {
	if !resource.Namespaced || len(c.namespaces) == 0 {
		return []*Stream{c.Stream(resource, "")}
	}
	var streams []*Stream
	for _, namespace := range c.namespaces {
		streams = append(streams, c.Stream(resource, namespace))
	}
	return streams
}

// Stream returns, and starts if need be, the stream that covers a resource in a namespace which the operator serves.
func (c *Cache) Stream(resource Resource, namespace string) *Stream {
	if !resource.Namespaced || len(c.namespaces) == 0 {
		namespace = ""
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	key := streamKey{resource.GroupVersionResource, namespace}
	if c.streams[key] == nil {
		c.streams[key] = startStream(c.lifetime, resource, namespace, c.Client.Resource(key.resource).Namespace(namespace))
	}
	return c.streams[key]
}

// Wrote keeps the cache from answering for a resource, in any of its versions, until it has caught up with a write.
// The write's resource version may be unknown, and empty.
func (c *Cache) Wrote(resource schema.GroupResource, namespace, version string) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for key, stream := range c.streams {
		if key.resource.GroupResource() == resource && (key.namespace == "" || key.namespace == namespace) {
			stream.require(version)
		}
	}
}
