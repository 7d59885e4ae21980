package installplan

import (
	"context"
	"fmt"
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/tenancy"
)

// tie is how an object comes to go with its CSV.
type tie int

const (
	// untied objects outlive the CSV, or carry its owner labels already.
	untied tie = iota
	byReference
	byClaim
)

// write applies a step's object, and reports whether it was absent.
func (r *run) write(ctx context.Context, it *item) (created bool, err error) {
	create := func(ctx context.Context) (bool, error) {
		object, _, err := r.prepare(it)
		if err != nil {
			return false, err
		}
		return r.createOnce(ctx, object)
	}
	switch it.kind() {
	case naming.CSVKind:
		return r.succeed(ctx, it, create)
	case v1alpha1.SubscriptionKind, "Secret":
		return create(ctx)
	}
	result, err := r.apply(ctx, it, apply.Ensure)
	return result.Created, err
}

// apply writes an object that a CSV ships, by apply.Ensure or apply.Restore.
func (r *run) apply(ctx context.Context, it *item, write func(context.Context, *kube.Cluster, client.Object, ...apply.Adjust) (apply.Result, error),
	adjust ...apply.Adjust,
) (apply.Result, error) {
	object, tie, err := r.prepare(it)
	if err != nil {
		return apply.Result{}, err
	}
	switch tie {
	case byClaim:
		adjust = append(adjust, apply.Claim(&metav1.ObjectMeta{Namespace: r.plan.Namespace, Name: it.step.Resolving}))
	case byReference:
		adjust = append(adjust, spareEarlier)
	}
	as := r.scoped(ctx)
	switch object.GetKind() {
	case bundle.CRDKind:
		as, adjust = ctx, append(adjust, r.fitCRD(it))
	case "ConfigMap", "Secret":
		adjust = append(adjust, apply.KeepEdits)
	case rbacv1.ServiceAccountKind:
		adjust = append(adjust, apply.KeepSecrets)
	}
	result, err := write(as, r.Cluster, object, adjust...)
	if csv := r.Original(r.plan.Namespace, it.step.Resolving); err == nil && csv != nil && !kube.Rehearsing(ctx) {
		r.ledger.sighting(client.ObjectKeyFromObject(csv), idOf(object.GroupVersionKind().GroupKind(), object)).good = fingerprint(result.Object)
	}
	return result, err
}

// spareEarlier keeps an object that was there before any plan from going with a CSV.
func spareEarlier(desired, live *unstructured.Unstructured) error {
	if live != nil && !slices.ContainsFunc(live.GetOwnerReferences(), isCSV) {
		desired.SetOwnerReferences(nil)
	}
	return nil
}

func isCSV(ref metav1.OwnerReference) bool { return ref.Kind == naming.CSVKind }

// prepare returns a step's object with the metadata that it has in this namespace.
func (r *run) prepare(it *item) (*unstructured.Unstructured, tie, error) {
	source := it.object
	namespaced, err := r.Namespaced(source)
	if meta.IsNoMatchError(err) {
		kind := source.GroupVersionKind()
		err = fmt.Errorf("api-server resource not found installing %s %s: GroupVersionKind %s not found on the cluster", kind.Kind, source.GetName(), kind)
		// An add-on may yet bring its kind. A version that Kubernetes has dropped will not return.
		if kube.Scheme.IsGroupRegistered(kind.Group) {
			err = plan.Lasting(err)
		} else {
			err = absent{err}
		}
	}
	if err != nil {
		return nil, untied, err
	}
	// Of the metadata, only these are the bundle's to say. The rest may be from a cluster that it was saved from.
	object := source.DeepCopy()
	delete(object.Object, "metadata")
	delete(object.Object, "status")
	if object.Object["aggregationRule"] != nil {
		delete(object.Object, "rules") // Kubernetes fills them in.
	}
	object.SetName(source.GetName())
	object.SetAnnotations(source.GetAnnotations())
	labels := naming.Merge(source.GetLabels(), map[string]string{naming.Managed: "true"}, r.componentLabel(it))
	if namespaced {
		object.SetNamespace(r.plan.Namespace)
	}
	owner := naming.NewOwner(naming.CSVKind, r.plan.Namespace, it.step.Resolving)
	tie := byClaim
	switch kind := it.kind(); {
	case kind == naming.CSVKind:
		annotations := source.GetAnnotations()
		delete(annotations, operatorsv1.OperatorGroupTargetsAnnotationKey)
		object.SetAnnotations(naming.Merge(annotations, tenancy.MemberAnnotations(r.group)))
		object.SetFinalizers([]string{naming.CSVFinalizer})
		tie = untied
	case kind == v1alpha1.SubscriptionKind:
		object.SetAnnotations(naming.Merge(source.GetAnnotations(), map[string]string{naming.GeneratedBy: r.plan.Name}))
		tie = untied
	case kind == bundle.CRDKind, kind == "Secret", !namespaced && naming.OwnerOf(source) == owner, it.csv == nil && r.Original(r.plan.Namespace, it.step.Resolving) == nil:
		tie = untied
	case slices.ContainsFunc(source.GetOwnerReferences(), isCSV) && namespaced:
		tie = byReference
	case strings.HasPrefix(kind, "ClusterRole"):
		labels[naming.OwnerName] = owner.Name
	case kind == "ServiceAccount", strings.HasPrefix(kind, "Role"):
	case namespaced:
		tie = byReference
	default:
		labels = naming.Merge(labels, owner.Labels())
	}
	// A step that resolves no CSV may name one as its owner.
	for _, ref := range source.GetOwnerReferences() {
		if csv := r.Original(r.plan.Namespace, ref.Name); isCSV(ref) && it.step.Resolving == "" && namespaced {
			if csv == nil {
				return nil, untied, absent{fmt.Errorf("%s %s is to be owned by ClusterServiceVersion %s, which does not exist", object.GetKind(), object.GetName(), ref.Name)}
			}
			ref.APIVersion, ref.UID = v1alpha1.ClusterServiceVersionAPIVersion, csv.UID
			object.SetOwnerReferences(append(object.GetOwnerReferences(), ref))
		}
	}
	// In a rehearsal there is no CSV yet.
	if csv := r.Original(r.plan.Namespace, it.step.Resolving); csv != nil && tie == byReference {
		object.SetOwnerReferences([]metav1.OwnerReference{naming.CSVReference(csv)})
	}
	object.SetLabels(labels)
	return object, tie, nil
}

// componentLabel spares each object a second write for the label of its Operator.
func (r *run) componentLabel(it *item) map[string]string {
	if it.csv == nil {
		return nil
	}
	if traits, _ := bundle.InstalledTraits(it.csv, ""); traits.Package != "" {
		return naming.PackageLabels(traits.Package, r.plan.Namespace)
	}
	return nil
}
