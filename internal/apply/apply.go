// Package apply is the one path by which Davit makes an object what it should be.
package apply

import (
	"context"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/util/csaupgrade"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
)

// Stamp annotates an object with the hash of what was last applied, which shows when a field has been dropped since.
const Stamp = "davit.dev/applied"

// earlierManagers wrote objects by POST and PUT: Davit, and OLM's two controllers.
var earlierManagers = sets.New(kube.FieldManager, "olm", "catalog")

// Result says what Ensure found.
type Result struct {
	// Changed is set for a created object too.
	Created, Changed bool
	// Object is the live object's metadata. It must not be changed.
	Object metav1.Object
}

// Adjust fits the desired object to the live one, which is nil if there is none. An error prevents the write.
type Adjust func(desired, live *unstructured.Unstructured) error

// Ensure creates an object or brings it up to date, and writes nothing if it is.
// Fields that others set, owner references and component labels all stay.
func Ensure(ctx context.Context, c *kube.Cluster, object client.Object, adjust ...Adjust) (Result, error) {
	return ensure(ctx, c, object, adjust, func(live, desired *unstructured.Unstructured) bool {
		// What OLM made has no stamp, and needs none until it changes.
		return covers(live.Object, desired.Object) || live.GetAnnotations()[Stamp] == "" && live.GetLabels()[naming.Managed] != "" && coversUnstamped(live, desired)
	})
}

// Restore is Ensure for an object whose wanted form has not changed, so that another stamp is no reason to write.
func Restore(ctx context.Context, c *kube.Cluster, object client.Object, adjust ...Adjust) (Result, error) {
	return ensure(ctx, c, object, adjust, coversUnstamped)
}

func coversUnstamped(live, desired *unstructured.Unstructured) bool {
	desired = desired.DeepCopy()
	unstructured.RemoveNestedField(desired.Object, "metadata", "annotations", Stamp)
	return covers(live.Object, desired.Object)
}

// HasContent reports whether a live object has all that is desired of it outside its metadata.
func HasContent(live, desired *unstructured.Unstructured) bool {
	content := desired.DeepCopy().Object
	delete(content, "metadata")
	dropNulls(content)
	return covers(live.Object, content)
}

// All ensures objects in order.
func All(ctx context.Context, c *kube.Cluster, objects []client.Object, adjust ...Adjust) error {
	for _, object := range objects {
		if _, err := Ensure(ctx, c, object, adjust...); err != nil {
			return err
		}
	}
	return nil
}

func ensure(ctx context.Context, c *kube.Cluster, object client.Object, adjust []Adjust, current func(live, desired *unstructured.Unstructured) bool) (_ Result, err error) {
	kind := c.KindOf(object)
	defer func() {
		if err != nil {
			err = fmt.Errorf("%s %s: %w", kind.Kind, object.GetName(), err)
		}
	}()
	if cached := c.Cached(object); cached != nil {
		live, err := render.Unstructured(cached)
		if err != nil {
			return Result{}, err
		}
		live.SetGroupVersionKind(kind)
		if desired, err := prepare(c, object, live, adjust); err != nil || current(live, desired) {
			return Result{Object: cached}, err
		}
	} else if !c.MayExist(object) {
		return create(ctx, c, object, adjust)
	}
	// Davit reads for itself: a scoped service account needs only the rights to write.
	live := kube.Empty(kind)
	if err := c.Reader.Get(kube.As(ctx, ""), client.ObjectKeyFromObject(object), live); apierrors.IsNotFound(err) {
		return create(ctx, c, object, adjust)
	} else if err != nil {
		return Result{}, err
	}
	desired, err := prepare(c, object, live, adjust)
	if err != nil || current(live, desired) {
		return Result{Object: live}, err
	}
	err = change(ctx, c, desired, live)
	if Immutable(err) && !holdsData(kind.Kind) {
		return Result{Changed: true, Object: desired}, Replace(ctx, c, live, desired)
	}
	return Result{Changed: desired.GetResourceVersion() != live.GetResourceVersion(), Object: desired}, err
}

func create(ctx context.Context, c *kube.Cluster, object client.Object, adjust []Adjust) (Result, error) {
	desired, err := prepare(c, object, nil, adjust)
	if err != nil {
		return Result{}, err
	}
	return Result{Created: true, Changed: true, Object: desired}, c.Create(ctx, desired)
}

// prepare returns what is to be sent.
func prepare(c *kube.Cluster, object client.Object, live *unstructured.Unstructured, adjust []Adjust) (*unstructured.Unstructured, error) {
	desired, err := render.Unstructured(object.DeepCopyObject())
	if err != nil {
		return nil, err
	}
	desired.SetGroupVersionKind(c.KindOf(object))
	for _, fit := range adjust {
		if err := fit(desired, live); err != nil {
			return nil, err
		}
	}
	dropNulls(desired.Object)
	references, labels := desired.GetOwnerReferences(), desired.GetLabels()
	// A CRD needs none: each version that installs it adds an annotation of its own, and so writes it.
	if desired.GroupVersionKind() != kube.CRDKind {
		stamp := naming.FNV(string(naming.JSON(withoutSharedMetadata(desired))))
		desired.SetAnnotations(naming.Merge(desired.GetAnnotations(), map[string]string{Stamp: stamp}))
	}
	if live != nil {
		desired.SetLabels(naming.Merge(naming.ComponentLabels(live), labels))
		desired.SetOwnerReferences(joinReferences(live.GetOwnerReferences(), references))
	}
	return desired, nil
}

// withoutSharedMetadata leaves out what only ever grows, so that it plays no part in the stamp.
func withoutSharedMetadata(object *unstructured.Unstructured) []any {
	var labels []string
	for key, value := range object.GetLabels() {
		if !strings.HasPrefix(key, naming.ComponentPrefix) {
			labels = append(labels, key+"="+value)
		}
	}
	slices.Sort(labels)
	content := map[string]any{}
	for key, value := range object.Object {
		if key != "metadata" {
			content[key] = value
		}
	}
	return []any{labels, object.GetAnnotations(), content}
}

// joinReferences adds references to the live ones. One to an earlier object of the same kind and name gives way.
func joinReferences(live, added []metav1.OwnerReference) []metav1.OwnerReference {
	for _, ref := range added {
		at := slices.IndexFunc(live, func(r metav1.OwnerReference) bool {
			return r.UID == ref.UID || r.Kind == ref.Kind && r.Name == ref.Name
		})
		if at < 0 {
			live = append(live, ref)
		} else {
			live[at] = ref
		}
	}
	return live
}

func change(ctx context.Context, c *kube.Cluster, desired, live *unstructured.Unstructured) error {
	// Without taking over what a POST or OLM set, a field that a new version drops would stay for ever.
	takeover, err := csaupgrade.UpgradeManagedFieldsPatch(live, earlierManagers, kube.FieldManager)
	if err != nil {
		return err
	}
	version := live.GetResourceVersion()
	if takeover != nil {
		// It changes no content, and without it a rehearsal would be refused for the old items in a list.
		written, err := c.Patch(kube.InEarnest(kube.As(ctx, "")), live, types.JSONPatchType, takeover)
		if err != nil {
			return err
		}
		version = written.ResourceVersion
	}
	desired.SetResourceVersion(version)
	for {
		if err := c.Apply(ctx, desired); !dropRefusedField(desired.Object, err) {
			return err
		}
	}
}

// Immutable reports whether a write was refused for changing a field that cannot change.
func Immutable(err error) bool {
	return apierrors.IsInvalid(err) && slices.ContainsFunc([]string{"immutable", "cannot change", "may not change", "may not be changed"},
		func(phrase string) bool { return strings.Contains(err.Error(), phrase) })
}

func holdsData(kind string) bool {
	return kind == "ConfigMap" || kind == "Secret" || kind == kube.CRDKind.Kind
}

// Replace deletes an object and creates its new form, having checked that the new form is valid and allowed.
func Replace(ctx context.Context, c *kube.Cluster, live, desired client.Object) error {
	desired.SetResourceVersion("")
	desired.SetUID("")
	if err := c.Create(kube.Rehearse(ctx), desired.DeepCopyObject().(client.Object)); client.IgnoreAlreadyExists(err) != nil {
		return err
	}
	if err := c.Delete(ctx, live); err != nil || kube.Rehearsing(ctx) {
		return err
	}
	return c.Create(ctx, desired)
}

// Prune deletes those of the objects that keep does not want.
func Prune[T client.Object](ctx context.Context, c *kube.Cluster, objects []T, keep func(T) bool) error {
	for _, object := range objects {
		if keep != nil && keep(object) {
			continue
		}
		if err := c.Delete(ctx, object); err != nil {
			return err
		}
	}
	return nil
}

// Keep deletes those of the live objects that have no wanted one of their kind and name.
func Keep(ctx context.Context, c *kube.Cluster, live, wanted []client.Object) error {
	return Prune(ctx, c, live, func(object client.Object) bool {
		return slices.ContainsFunc(wanted, func(w client.Object) bool { return w.GetName() == object.GetName() && c.KindOf(w) == c.KindOf(object) })
	})
}
