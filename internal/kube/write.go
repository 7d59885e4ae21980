package kube

import (
	"context"
	"path"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
)

// FieldManager is the name under which Davit writes.
const FieldManager = "davit"

// answerWithMetadata spares both sides the rest of what was written, which can be megabytes.
const answerWithMetadata = runtime.ContentTypeProtobuf + ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1"

// send makes a request about an object, gives the object the metadata of the answer, and waits for the stores to show the effect.
func (c *Cluster) send(ctx context.Context, actor Actor, request *rest.Request, object client.Object) error {
	kind := c.KindOf(object)
	mapping, err := c.client.RESTMapper().RESTMapping(kind.GroupKind(), kind.Version)
	if err != nil {
		return err
	}
	request.AbsPath(apiPath(kind)).NamespaceIfScoped(object.GetNamespace(), mapping.Scope == meta.RESTScopeNamespace).
		Resource(mapping.Resource.Resource).SetHeader("Accept", answerWithMetadata)
	if Rehearsing(ctx) {
		request.Param("dryRun", metav1.DryRunAll)
	}
	var written Metadata
	if err := request.Do(actor.requests(ctx)).Into(&written); err != nil {
		return err
	}
	object.SetName(written.Name)
	object.SetUID(written.UID)
	object.SetResourceVersion(written.ResourceVersion)
	object.SetGeneration(written.Generation)
	object.SetLabels(written.Labels)
	// Taking the last finalizer from a deleted object removes it.
	c.await(ctx, object, written.DeletionTimestamp != nil)
	return nil
}

func apiPath(kind schema.GroupVersionKind) string {
	return path.Join(dynamic.LegacyAPIPathResolverFunc(kind), kind.Group, kind.Version)
}

func (c *Cluster) await(ctx context.Context, written client.Object, deleted bool) {
	if Rehearsing(ctx) {
		return
	}
	for _, store := range c.stores[c.KindOf(written).GroupKind()] {
		store.await(ctx, written, deleted)
	}
}

// carrying gives a request an object as its body.
func (c *Cluster) carrying(request *rest.Request, object client.Object) *rest.Request {
	object.GetObjectKind().SetGroupVersionKind(c.KindOf(object))
	return withJSON(request, object)
}

func withJSON(request *rest.Request, body any) *rest.Request {
	return request.SetHeader("Content-Type", runtime.ContentTypeJSON).Body(naming.JSON(body))
}

// Create posts an object, and fills in its identity and version.
func (c *Cluster) Create(ctx context.Context, actor Actor, object client.Object) error {
	return c.send(ctx, actor, c.carrying(c.writer.Post(), object), object)
}

// Update replaces an object, and fills in its version.
func (c *Cluster) Update(ctx context.Context, actor Actor, object client.Object) error {
	return c.send(ctx, actor, c.carrying(c.writer.Put().Name(object.GetName()), object), object)
}

// Apply is a server-side apply that takes the fields it sets.
func (c *Cluster) Apply(ctx context.Context, actor Actor, object *unstructured.Unstructured) error {
	request := c.writer.Patch(types.ApplyPatchType).Name(object.GetName()).Param("fieldManager", FieldManager).Param("force", "true")
	return c.send(ctx, actor, request.Body(naming.JSON(object.Object)), object)
}

// Delete removes that very object, and succeeds if it is gone already.
func (c *Cluster) Delete(ctx context.Context, actor Actor, object client.Object) error {
	return c.delete(ctx, actor, object, metav1.DeletePropagationBackground)
}

// DeleteAlone is Delete, but leaves the objects that this one owns.
func (c *Cluster) DeleteAlone(ctx context.Context, actor Actor, object client.Object) error {
	return c.delete(ctx, actor, object, metav1.DeletePropagationOrphan)
}

func (c *Cluster) delete(ctx context.Context, actor Actor, object client.Object, propagation metav1.DeletionPropagation) error {
	target := c.Reference(object)
	options := &client.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &target.UID}, PropagationPolicy: &propagation}
	if Rehearsing(ctx) {
		options.DryRun = []string{metav1.DryRunAll}
	}
	if err := c.client.Delete(actor.requests(ctx), target, options); client.IgnoreNotFound(err) != nil {
		return err
	}
	c.await(ctx, target, true)
	return nil
}

// Reference is the kind and identity of an object.
func (c *Cluster) Reference(object client.Object) *Metadata {
	target := metadataOf(c.KindOf(object))
	target.Namespace, target.Name, target.UID = object.GetNamespace(), object.GetName(), object.GetUID()
	return target
}

// Patch sends a patch and returns the object's new metadata.
func (c *Cluster) Patch(ctx context.Context, actor Actor, object client.Object, kind types.PatchType, patch []byte) (*Metadata, error) {
	target := c.Reference(object)
	return target, c.send(ctx, actor, c.writer.Patch(kind).Name(target.Name).Body(patch), target)
}

// Change writes what edit does to a copy of an object, if anything, and returns the copy.
// It fails with a conflict if the object is no longer as it was read.
func Change[T client.Object](ctx context.Context, c *Cluster, actor Actor, object T, edit func(T)) (T, error) {
	edited := object.DeepCopyObject().(T)
	edit(edited)
	if equality.Semantic.DeepEqual(object, edited) {
		return object, nil
	}
	patch, err := client.MergeFromWithOptions(object, client.MergeFromWithOptimisticLock{}).Data(edited)
	if err != nil {
		return object, err
	}
	written, err := c.Patch(ctx, actor, object, types.MergePatchType, patch)
	if err != nil {
		return object, err
	}
	edited.SetResourceVersion(written.ResourceVersion)
	edited.SetGeneration(written.Generation)
	return edited, nil
}

// SetLabels adds labels to an object, and removes the named ones, whatever else has changed on it.
func (c *Cluster) SetLabels(ctx context.Context, actor Actor, object client.Object, add map[string]string, remove ...string) error {
	changes := map[string]any{}
	for key, value := range add {
		if current, ok := object.GetLabels()[key]; !ok || current != value {
			changes[key] = value
		}
	}
	for _, key := range remove {
		if _, ok := object.GetLabels()[key]; ok {
			changes[key] = nil
		}
	}
	if len(changes) == 0 {
		return nil
	}
	_, err := c.Patch(ctx, actor, object, types.MergePatchType, naming.JSON(map[string]any{"metadata": map[string]any{"uid": object.GetUID(), "labels": changes}}))
	return client.IgnoreNotFound(err)
}

// SetStatus replaces an object's status, which is always Davit's own report, and returns its new metadata. Callers compare first.
// It fails with a conflict if the object is no longer as it was read.
func (c *Cluster) SetStatus(ctx context.Context, object client.Object, status any) (*Metadata, error) {
	// The API server ignores all but the status, yet releases such as 1.34 take the labels that are left out from their field managers.
	target := c.Reference(object)
	body := map[string]any{"apiVersion": target.APIVersion, "kind": target.Kind, "metadata": object.(metav1.ObjectMetaAccessor).GetObjectMeta(), "status": status}
	return target, c.send(ctx, Davit, withJSON(c.writer.Put().Name(target.Name).SubResource("status"), body), target)
}

// Same reports whether two values would be stored alike.
func Same(a, b any) bool { return string(naming.JSON(a)) == string(naming.JSON(b)) }
