// Package apply makes an object what it should be. Whether it may be written at all is for package install to say.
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

// IsOwnManager reports whether a field manager is Davit, or OLM before it.
func IsOwnManager(name string) bool { return earlierManagers.Has(name) }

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
func Ensure(ctx context.Context, c *kube.Cluster, actor kube.Actor, object client.Object, adjust ...Adjust) (Result, error) {
	return ensure(ctx, c, actor, object, adjust, func(live, desired *unstructured.Unstructured) bool {
		// What OLM made has no stamp, and needs none until it changes.
		return covers(live.Object, desired.Object) || live.GetAnnotations()[Stamp] == "" && live.GetLabels()[naming.Managed] != "" && coversUnstamped(live, desired)
	})
}

// Restore is Ensure for an object whose wanted form has not changed, so that another stamp is no reason to write.
func Restore(ctx context.Context, c *kube.Cluster, actor kube.Actor, object client.Object, adjust ...Adjust) (Result, error) {
	return ensure(ctx, c, actor, object, adjust, coversUnstamped)
}

func coversUnstamped(live, desired *unstructured.Unstructured) bool {
	desired = desired.DeepCopy()
	unstructured.RemoveNestedField(desired.Object, "metadata", "annotations", Stamp)
	return covers(live.Object, desired.Object)
}

// HasContent reports whether a live object has all that is desired of it outside its metadata.
func HasContent(live, desired *unstructured.Unstructured) bool {
	return len(Differences(live, desired)) == 0
}

// Differences lists the fields, down to the second level, in which a live object lacks what is desired outside its metadata.
func Differences(live, desired *unstructured.Unstructured) (fields []string) {
	content := desired.DeepCopy().Object
	delete(content, "metadata")
	dropNulls(content)
	for key, value := range content {
		children, isMap := value.(map[string]any)
		if !isMap && !covers(live.Object[key], value) {
			fields = append(fields, key)
		}
		liveChildren, _ := live.Object[key].(map[string]any)
		for name, child := range children {
			if !covers(liveChildren[name], child) {
				fields = append(fields, key+"."+name)
			}
		}
	}
	slices.Sort(fields)
	return fields
}

// Create is Ensure for an object that is known to be absent.
func Create(ctx context.Context, c *kube.Cluster, actor kube.Actor, object client.Object) (Result, error) {
	result, err := create(ctx, c, actor, object, nil)
	return result, about(c, object, err)
}

// Onto writes an object whatever the live one holds, and fails with a conflict if that is no longer as it was read.
func Onto(ctx context.Context, c *kube.Cluster, actor kube.Actor, object client.Object, live *unstructured.Unstructured) (metav1.Object, error) {
	desired, err := prepare(c, object, live, nil)
	if err != nil {
		return nil, err
	}
	return desired, about(c, object, change(ctx, c, actor, desired, live))
}

func about(c *kube.Cluster, object client.Object, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s %s: %w", c.KindOf(object).Kind, object.GetName(), err)
}

// All ensures objects in order.
func All(ctx context.Context, c *kube.Cluster, actor kube.Actor, objects []client.Object, adjust ...Adjust) error {
	for _, object := range objects {
		if _, err := Ensure(ctx, c, actor, object, adjust...); err != nil {
			return err
		}
	}
	return nil
}

func ensure(ctx context.Context, c *kube.Cluster, actor kube.Actor, object client.Object, adjust []Adjust, current func(live, desired *unstructured.Unstructured) bool) (_ Result, err error) {
	kind := c.KindOf(object)
	defer func() { err = about(c, object, err) }()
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
		return create(ctx, c, actor, object, adjust)
	}
	// Davit reads for itself: a scoped service account needs only the rights to write.
	live := kube.Empty(kind)
	if err := c.Reader.Get(ctx, client.ObjectKeyFromObject(object), live); apierrors.IsNotFound(err) {
		return create(ctx, c, actor, object, adjust)
	} else if err != nil {
		return Result{}, err
	}
	desired, err := prepare(c, object, live, adjust)
	if err != nil || current(live, desired) {
		return Result{Object: live}, err
	}
	err = change(ctx, c, actor, desired, live)
	if immutable(err) && !holdsData(kind.Kind) {
		return Result{Changed: true, Object: desired}, replace(ctx, c, actor, live, desired)
	}
	return Result{Changed: desired.GetResourceVersion() != live.GetResourceVersion(), Object: desired}, err
}

func create(ctx context.Context, c *kube.Cluster, actor kube.Actor, object client.Object, adjust []Adjust) (Result, error) {
	desired, err := prepare(c, object, nil, adjust)
	if err != nil {
		return Result{}, err
	}
	return Result{Created: true, Changed: true, Object: desired}, c.Create(ctx, actor, desired)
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
		desired.SetOwnerReferences(JoinReferences(live.GetOwnerReferences(), references))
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

// JoinReferences adds references to the live ones. One to an earlier object of the same kind and name gives way.
func JoinReferences(live, added []metav1.OwnerReference) []metav1.OwnerReference {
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

func change(ctx context.Context, c *kube.Cluster, actor kube.Actor, desired, live *unstructured.Unstructured) error {
	// Without taking over what a POST or OLM set, a field that a new version drops would stay for ever.
	takeover, err := csaupgrade.UpgradeManagedFieldsPatch(live, earlierManagers, kube.FieldManager)
	if err != nil {
		return err
	}
	version := live.GetResourceVersion()
	if takeover != nil {
		// It changes no content, and without it a rehearsal would be refused for the old items in a list.
		written, err := c.Patch(kube.InEarnest(ctx), kube.Davit, live, types.JSONPatchType, takeover)
		if err != nil {
			return err
		}
		version = written.ResourceVersion
	}
	desired.SetResourceVersion(version)
	for {
		err := c.Apply(ctx, actor, desired)
		if apierrors.HasStatusCause(err, metav1.CauseTypeFieldValueDuplicate) {
			return replaceLists(ctx, c, actor, desired)
		}
		if !dropRefusedField(desired.Object, err) {
			return err
		}
	}
}

// replaceLists writes an object by a merge patch. An apply keeps the items that others have put in a list,
// and one of them may clash with ours, as a port does that has the same name and another number.
func replaceLists(ctx context.Context, c *kube.Cluster, actor kube.Actor, desired *unstructured.Unstructured) error {
	written, err := c.Patch(ctx, actor, desired, types.MergePatchType, naming.JSON(desired.Object))
	if err == nil {
		desired.SetUID(written.UID)
		desired.SetResourceVersion(written.ResourceVersion)
		desired.SetGeneration(written.Generation)
	}
	return err
}

// Prune deletes those of the objects that keep does not want.
func Prune[T client.Object](ctx context.Context, c *kube.Cluster, actor kube.Actor, objects []T, keep func(T) bool) error {
	for _, object := range objects {
		if keep != nil && keep(object) {
			continue
		}
		if err := c.Delete(ctx, actor, object); err != nil {
			return err
		}
	}
	return nil
}

// Keep deletes those of the live objects that are Unwanted.
func Keep(ctx context.Context, c *kube.Cluster, actor kube.Actor, live, wanted []client.Object) error {
	return Prune(ctx, c, actor, Unwanted(c, live, wanted), nil)
}

// Unwanted lists those of the live objects that have no wanted one of their kind and name.
func Unwanted(c *kube.Cluster, live, wanted []client.Object) []client.Object {
	return slices.DeleteFunc(slices.Clone(live), func(object client.Object) bool {
		return slices.ContainsFunc(wanted, func(w client.Object) bool { return w.GetName() == object.GetName() && c.KindOf(w) == c.KindOf(object) })
	})
}
