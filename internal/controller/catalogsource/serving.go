package catalogsource

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
)

// serve makes a catalog answer at its usual address: from Davit, or from a pod of its image.
func (c *controller) serve(ctx context.Context, source *content.Source, state content.State) error {
	var wanted []client.Object
	switch {
	case content.Invalid(source) != nil, c.Closing(source.Namespace), errors.Is(state.Err, content.ErrLoading) && state.Server == "":
		return nil
	case state.Server != "":
		server := render.CatalogServer(source, state.Server, c.Namespaces.Get("", source.Namespace))
		wanted = append(wanted, render.CatalogService(source, 0), render.CatalogFence(source, c.library.Private(source), c.Namespace))
		if err := apply.All(ctx, c.Cluster, kube.Davit, wanted, onlyOwn(source)); err != nil {
			return err
		}
		if err := c.deploy(ctx, source, server); err != nil {
			return err
		}
		wanted = append(wanted, server)
	case source.Spec.Address == "":
		c.assigning.Lock()
		defer c.assigning.Unlock()
		port, err := c.portFor(source)
		if err != nil {
			return err
		}
		wanted = append(wanted, render.CatalogService(source, port), render.CatalogEndpoints(source, port, c.davitEndpoints()))
		// Kubernetes leaves the endpoints of a Service that loses its selector, which would lead to a pod that is gone.
		if old := c.Services.Get(source.Namespace, render.CatalogServiceName(source)); old != nil && len(old.Spec.Selector) > 0 && ownedByNamesake(old, source) {
			if err := c.Delete(ctx, kube.Davit, old); err != nil {
				return err
			}
		}
		if err := apply.All(ctx, c.Cluster, kube.Davit, wanted, onlyOwn(source)); err != nil {
			return err
		}
	}
	live := slices.Concat(c.Deployments.Untyped().In(source.Namespace), c.Services.Untyped().In(source.Namespace), c.CatalogEndpoints.Untyped().In(source.Namespace))
	live = slices.DeleteFunc(live, func(object client.Object) bool { return !naming.References(object, source.UID) })
	return apply.Keep(ctx, c.Cluster, kube.Davit, live, wanted)
}

func errForeign(kind, name string) error {
	return fmt.Errorf("%s %s exists and does not belong to this CatalogSource; rename one of them", kind, name)
}

// onlyOwn keeps a catalog from taking over something that merely has its name.
func onlyOwn(source *content.Source) apply.Adjust {
	return func(_, live *unstructured.Unstructured) error {
		if live != nil && !ownedByNamesake(live, source) {
			return errForeign(live.GetKind(), live.GetName())
		}
		return nil
	}
}

func ownedByNamesake(object client.Object, source *content.Source) bool {
	for _, ref := range object.GetOwnerReferences() {
		if ref.Kind == v1alpha1.CatalogSourceKind && ref.Name == source.Name {
			return true
		}
	}
	return false
}

func (c *controller) deploy(ctx context.Context, source *content.Source, server *appsv1.Deployment) error {
	live := c.Deployments.Get(server.Namespace, server.Name)
	switch {
	case live == nil:
		return c.Create(ctx, kube.Davit, server.DeepCopy())
	case live.Labels[naming.DeploymentHash] == server.Labels[naming.DeploymentHash] && naming.References(live, source.UID):
		return nil
	}
	return apply.Deployment(ctx, c.Cluster, kube.Davit, server, func(live *appsv1.Deployment) error {
		if !ownedByNamesake(live, source) {
			return errForeign("Deployment", live.Name)
		}
		return nil
	})
}

// portFor keeps a catalog's port unless an older catalog has it: tenants can edit their Services.
func (c *controller) portFor(source *content.Source) (int32, error) {
	assigned := func(s *content.Source) int32 {
		return render.AssignedPort(s, c.Services.Get(s.Namespace, render.CatalogServiceName(s)))
	}
	own, taken := assigned(source), map[int32]bool{}
	for _, other := range c.Catalogs.All() {
		port := assigned(other)
		if taken[port] = true; port == own && other.CreationTimestamp.Before(&source.CreationTimestamp) {
			own = 0
		}
	}
	if own != 0 {
		return own, nil
	}
	// Starting from a hash makes it unlikely that a port passes straight from a deleted catalog to a new one.
	const count = render.LastCatalogPort - render.FirstCatalogPort + 1
	start := int32(crc32.ChecksumIEEE([]byte(source.UID)) % count)
	for i := range int32(count) {
		if port := render.FirstCatalogPort + (start+i)%count; !taken[port] {
			return port, nil
		}
	}
	return 0, fmt.Errorf("there are more than %d catalogs", count)
}

// davitEndpoints are those of Davit's own Service, in one address family.
func (c *controller) davitEndpoints() *discoveryv1.EndpointSlice {
	merged := &discoveryv1.EndpointSlice{AddressType: discoveryv1.AddressTypeIPv4}
	for i, slice := range c.OwnEndpoints.All() {
		if i == 0 {
			merged.AddressType = slice.AddressType
		}
		if slice.AddressType == merged.AddressType {
			merged.Endpoints = append(merged.Endpoints, slice.Endpoints...)
		}
	}
	return merged
}

func (c *controller) watchServing() {
	for _, store := range []kube.AnyStore{c.Services.Untyped(), c.Deployments.Untyped(), c.CatalogEndpoints.Untyped()} {
		store.OnEach(func(object client.Object) {
			for _, ref := range object.GetOwnerReferences() {
				if ref.Kind == v1alpha1.CatalogSourceKind {
					c.loop.Wake(kube.Key{Namespace: object.GetNamespace(), Name: ref.Name})
				}
			}
		})
	}
	c.OwnEndpoints.Untyped().OnEach(func(client.Object) { kube.WakeAll(c.loop, c.Catalogs.All()) })
}
