package catalogsource

import (
	"context"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// ownConfigMap makes a catalog's ConfigMap go with it. That write makes the library read the ConfigMap again, which wakes the source.
func (c *controller) ownConfigMap(ctx context.Context, source *content.Source, held *kube.Metadata) error {
	// A deletion that orphans the ConfigMap takes the reference away, perhaps before the store shows that deletion.
	live := c.Reference(source)
	if err := c.Reader.Get(ctx, client.ObjectKeyFromObject(source), live); err != nil || live.UID != source.UID || live.DeletionTimestamp != nil {
		return client.IgnoreNotFound(err)
	}
	_, err := kube.Change(ctx, c.Cluster, kube.Davit, held, func(m *kube.Metadata) {
		m.OwnerReferences = append(m.OwnerReferences, naming.Reference(v1alpha1.CatalogSourceCRDAPIVersion, v1alpha1.CatalogSourceKind, source))
	})
	return err
}

func (c *controller) watchConfigMapOwners() {
	c.Catalogs.OnChange(func(before, after *content.Source) {
		if after == nil && before.Status.ConfigMapResource != nil && c.Managing.On() {
			key := kube.Key{Namespace: before.Namespace, Name: before.Status.ConfigMapResource.Name}
			c.lateOwners.Store(key, before.UID)
			c.configMaps.Wake(key)
		}
	})
}

// collectConfigMap does at once what garbage collection would do a while later. Whoever deletes a catalog and makes it anew
// would meanwhile find the name taken, or write to a ConfigMap that is about to be deleted.
func (c *controller) collectConfigMap(ctx context.Context, key kube.Key) error {
	owner, due := c.lateOwners.LoadAndDelete(key)
	if !due {
		return nil
	}
	live := c.Reference(&corev1.ConfigMap{})
	if err := c.Reader.Get(ctx, key, live); err != nil || len(live.OwnerReferences) != 1 || !naming.References(live, owner.(types.UID)) {
		return client.IgnoreNotFound(err)
	}
	return c.Delete(ctx, kube.Davit, &corev1.ConfigMap{ObjectMeta: live.ObjectMeta})
}
