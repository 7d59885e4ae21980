package live

import (
	"cmp"
	"reflect"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
)

// customKind reports whether something has the Go type of a custom resource, or of a list of them.
func customKind(into runtime.Object) (schema.GroupVersionKind, bool) {
	kinds, _, _ := kube.Scheme.ObjectKinds(into)
	if _, raw := into.(runtime.Unstructured); raw || len(kinds) == 0 {
		return schema.GroupVersionKind{}, false
	}
	return kinds[0], kube.IsCustom(kinds[0])
}

// Get reads the named object. A custom resource may be naming.Unreadable.
func (c *Client) Get(namespace, name string, into client.Object) error {
	key := client.ObjectKey{Namespace: namespace, Name: name}
	kind, custom := customKind(into)
	if !custom {
		return c.API.Get(c.Ctx, key, into)
	}
	raw := kube.Empty(kind)
	if err := c.API.Get(c.Ctx, key, raw); err != nil {
		return err
	}
	reflect.ValueOf(into).Elem().Set(reflect.ValueOf(kube.Typed(raw, into)).Elem())
	return nil
}

// Reread brings an object up to date.
func (c *Client) Reread(object client.Object) error {
	return c.Get(object.GetNamespace(), object.GetName(), object)
}

// List reads the objects of a namespace, or of all, that match a label selector. One that is naming.Unreadable spoils no other.
func (c *Client) List(list client.ObjectList, namespace, selector string) error {
	options := []client.ListOption{client.InNamespace(namespace), kube.Selector(selector)}
	kind, custom := customKind(list)
	if !custom {
		return c.API.List(c.Ctx, list, options...)
	}
	raw := &unstructured.UnstructuredList{}
	raw.SetGroupVersionKind(kind)
	example, err := kube.Scheme.New(kind.GroupVersion().WithKind(strings.TrimSuffix(kind.Kind, "List")))
	if err := cmp.Or(err, c.API.List(c.Ctx, raw, options...)); err != nil {
		return err
	}
	items := make([]runtime.Object, len(raw.Items))
	for i := range raw.Items {
		items[i] = kube.Typed(&raw.Items[i], example)
	}
	return meta.SetList(list, items)
}

// ListMetadata is List for the metadata of every namespace's objects.
func (c *Client) ListMetadata(kind schema.GroupVersionKind, selector string) ([]metav1.PartialObjectMetadata, error) {
	list := &metav1.PartialObjectMetadataList{}
	list.SetGroupVersionKind(kind.GroupVersion().WithKind(kind.Kind + "List"))
	err := c.List(list, metav1.NamespaceAll, selector)
	for i := range list.Items {
		list.Items[i].SetGroupVersionKind(kind)
	}
	return list.Items, err
}
