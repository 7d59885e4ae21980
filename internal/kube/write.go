package kube

import (
	"context"
	"encoding/json"
	"net/http"
	"sync"

	jsonpatch "github.com/evanphx/json-patch/v5"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/transport"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
)

// FieldManager is the name under which Davit writes.
const FieldManager = "davit"

type (
	userKey      struct{}
	rehearsalKey struct{}
	warningsKey  struct{}
)

// As makes the requests of a context in a user's name. The empty user is Davit.
func As(ctx context.Context, user string) context.Context {
	return context.WithValue(ctx, userKey{}, user)
}

// Rehearse makes the writes of a context dry runs.
func Rehearse(ctx context.Context) context.Context {
	return context.WithValue(ctx, rehearsalKey{}, true)
}

// InEarnest undoes Rehearse.
func InEarnest(ctx context.Context) context.Context {
	return context.WithValue(ctx, rehearsalKey{}, nil)
}

// Rehearsing reports whether the writes of a context are dry runs.
func Rehearsing(ctx context.Context) bool { return ctx.Value(rehearsalKey{}) != nil }

// CollectWarnings returns a context, and a function that lists the API server's warnings about its requests.
func CollectWarnings(ctx context.Context) (context.Context, func() []string) {
	collected := &warnings{}
	return context.WithValue(ctx, warningsKey{}, collected), func() []string { return collected.texts }
}

type warnings struct {
	sync.Mutex
	texts []string
}

type warningCollector struct{}

func (warningCollector) HandleWarningHeaderWithContext(ctx context.Context, _ int, _, text string) {
	if collected, ok := ctx.Value(warningsKey{}).(*warnings); ok {
		collected.Lock()
		defer collected.Unlock()
		collected.texts = append(collected.texts, text)
	}
}

type impersonator struct{ next http.RoundTripper }

func (i impersonator) RoundTrip(request *http.Request) (*http.Response, error) {
	if user, _ := request.Context().Value(userKey{}).(string); user != "" {
		return transport.NewImpersonatingRoundTripper(transport.ImpersonationConfig{UserName: user}, i.next).RoundTrip(request)
	}
	return i.next.RoundTrip(request)
}

// write runs one request that fills in object, and waits for the stores to show its effect.
func (c *Cluster) write(ctx context.Context, object client.Object, deleted bool, request func(client.Client) error) error {
	kind := c.KindOf(object).GroupKind()
	if Rehearsing(ctx) {
		return request(client.NewDryRunClient(c.client))
	}
	if err := request(c.client); err != nil {
		return err
	}
	// Taking the last finalizer from a deleted object removes it.
	deleted = deleted || object.GetDeletionTimestamp() != nil
	for _, store := range c.stores[kind] {
		store.await(ctx, object, deleted)
	}
	return nil
}

// Create posts an object and fills it in with the result.
func (c *Cluster) Create(ctx context.Context, object client.Object) error {
	return c.write(ctx, object, false, func(w client.Client) error { return w.Create(ctx, object) })
}

// Update replaces an object and fills it in with the result.
func (c *Cluster) Update(ctx context.Context, object client.Object) error {
	return c.write(ctx, object, false, func(w client.Client) error { return w.Update(ctx, object) })
}

// Apply is a server-side apply that takes the fields it sets.
func (c *Cluster) Apply(ctx context.Context, object *unstructured.Unstructured) error {
	return c.write(ctx, object, false, func(w client.Client) error {
		return w.Apply(ctx, client.ApplyConfigurationFromUnstructured(object), client.FieldOwner(FieldManager), client.ForceOwnership)
	})
}

// Delete removes that very object, and succeeds if it is gone already.
func (c *Cluster) Delete(ctx context.Context, object client.Object) error {
	target := c.Reference(object)
	return c.write(ctx, target, true, func(w client.Client) error {
		return client.IgnoreNotFound(w.Delete(ctx, target, client.Preconditions{UID: &target.UID}, client.PropagationPolicy(metav1.DeletePropagationBackground)))
	})
}

// Reference is the kind and identity of an object.
func (c *Cluster) Reference(object client.Object) *Metadata {
	target := metadataOf(c.KindOf(object))
	target.Namespace, target.Name, target.UID = object.GetNamespace(), object.GetName(), object.GetUID()
	return target
}

// Patch sends a patch and returns the object's new metadata.
func (c *Cluster) Patch(ctx context.Context, object client.Object, kind types.PatchType, patch []byte) (*Metadata, error) {
	target := c.Reference(object)
	return target, c.write(ctx, target, false, func(w client.Client) error { return w.Patch(ctx, target, client.RawPatch(kind, patch)) })
}

// Change writes what edit does to a copy of an object, if anything, and returns the copy.
// It fails with a conflict if the object is no longer as it was read.
func Change[T client.Object](ctx context.Context, c *Cluster, object T, edit func(T)) (T, error) {
	edited := object.DeepCopyObject().(T)
	edit(edited)
	if equality.Semantic.DeepEqual(object, edited) {
		return object, nil
	}
	patch, err := client.MergeFromWithOptions(object, client.MergeFromWithOptimisticLock{}).Data(edited)
	if err != nil {
		return object, err
	}
	written, err := c.Patch(ctx, object, types.MergePatchType, patch)
	if err != nil {
		return object, err
	}
	edited.SetResourceVersion(written.ResourceVersion)
	edited.SetGeneration(written.Generation)
	return edited, nil
}

// SetLabels adds labels to an object, and removes the named ones, whatever else has changed on it.
func (c *Cluster) SetLabels(ctx context.Context, object client.Object, add map[string]string, remove ...string) error {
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
	_, err := c.Patch(ctx, object, types.MergePatchType, naming.JSON(map[string]any{"metadata": map[string]any{"uid": object.GetUID(), "labels": changes}}))
	return client.IgnoreNotFound(err)
}

// SetStatus replaces an object's status, and returns its new metadata. Callers compare first.
// It fails with a conflict if the object is no longer as it was read.
func (c *Cluster) SetStatus(ctx context.Context, object client.Object, status any) (*Metadata, error) {
	// A merge patch from nothing to the status leaves out its nulls, which the CRDs refuse.
	cleaned, err := jsonpatch.MergePatch([]byte("{}"), naming.JSON(status))
	if err != nil {
		return nil, err
	}
	patch := naming.JSON([]map[string]any{
		{"op": "replace", "path": "/metadata/resourceVersion", "value": object.GetResourceVersion()},
		{"op": "add", "path": "/status", "value": json.RawMessage(cleaned)},
	})
	target := c.Reference(object)
	return target, c.write(ctx, target, false, func(w client.Client) error {
		return w.Status().Patch(ctx, target, client.RawPatch(types.JSONPatchType, patch))
	})
}

// Same reports whether two values would be stored alike.
func Same(a, b any) bool { return string(naming.JSON(a)) == string(naming.JSON(b)) }
