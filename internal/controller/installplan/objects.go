package installplan

import (
	"context"
	"fmt"
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/tenancy"
)

// rights are those of the plan. Someone else's plan may name an account of its own.
func (r *run) rights() install.Rights {
	rights := install.RightsUnder(r.group)
	if ref := r.plan.Status.AttenuatedServiceAccountRef; !rights.Scoped() && ref != nil && !plan.Own(r.plan) {
		rights.Installer = kube.Account(r.plan.Namespace, ref.Name)
	}
	return rights
}

// writer returns that of the operator which a step is for.
func (r *run) writer(it *item) install.Writer {
	rights := r.rights()
	rights.Vouched = it.vouched
	if it.csv == nil {
		return install.WriterNamed(r.Cluster, kube.Key{Namespace: r.plan.Namespace, Name: it.step.Resolving}, rights)
	}
	writer := install.NewWriter(r.Cluster, it.csv, rights)
	for _, other := range r.items {
		if other.kind() == naming.CSVKind && other.csv != nil {
			// The plan's packages agree on what they share, whatever their earlier versions shipped.
			writer.Relatives = append(writer.Relatives, other.csv.Name, other.csv.Spec.Replaces)
		}
	}
	replaced := r.Original(r.plan.Namespace, it.csv.Spec.Replaces)
	writer.FromOLM = replaced != nil && install.InstalledByOLM(r.Cluster, replaced)
	return writer
}

// write applies a step's object, and returns the step's new status.
func (r *run) write(ctx context.Context, it *item) (v1alpha1.StepStatus, error) {
	create := func(ctx context.Context) (bool, error) {
		object, _, err := r.prepare(it)
		if err != nil {
			return false, err
		}
		return r.createOnce(ctx, object)
	}
	var created bool
	var err error
	switch kind := it.kind(); {
	case kind == bundle.CRDKind:
		var result install.CRDResult
		if result, err = r.changeCRD(ctx, it, install.Forward); result.Created || result.AwaitsRelease {
			return v1alpha1.StepStatusWaitingForAPI, err
		}
	case kind == naming.CSVKind:
		created, err = r.succeed(ctx, it, create)
	case kind == v1alpha1.SubscriptionKind, kind == "Secret":
		created, err = create(ctx)
	case it.isServingService():
	default:
		var result apply.Result
		result, err = r.ship(ctx, it, install.Writer.Ship)
		created = result.Created
	}
	if created {
		return v1alpha1.StepStatusCreated, err
	}
	return v1alpha1.StepStatusPresent, err
}

// isServingService reports whether a bundle's Service has the name of its webhooks'. The CSV then writes one with the ports of both.
func (it *item) isServingService() bool {
	return it.kind() == "Service" && it.csv != nil && render.Serves(it.csv, it.object.GetName())
}

// ship writes an object that a CSV ships, by Ship or by Restore.
func (r *run) ship(ctx context.Context, it *item, write func(install.Writer, context.Context, install.Shipment) (apply.Result, error)) (apply.Result, error) {
	shipment, err := r.shipment(ctx, it)
	if err != nil {
		return apply.Result{}, err
	}
	result, err := write(r.writer(it), ctx, shipment)
	if csv := r.Original(r.plan.Namespace, it.step.Resolving); err == nil && csv != nil && !kube.Rehearsing(ctx) {
		id := idOf(shipment.Object.GroupVersionKind().GroupKind(), shipment.Object)
		r.ledger.sighting(client.ObjectKeyFromObject(csv), id).good = fingerprint(result.Object)
	}
	return result, err
}

func (r *run) shipment(ctx context.Context, it *item) (install.Shipment, error) {
	object, tie, err := r.prepare(it)
	earlier := func() (*unstructured.Unstructured, error) {
		if it.csv == nil {
			return nil, nil
		}
		replaced := r.Original(r.plan.Namespace, it.csv.Spec.Replaces)
		if replaced == nil {
			return nil, nil
		}
		lineage, _ := record.LineageOf(r.Cluster, replaced) // Without a record, every value counts as edited.
		return lineage.Object(ctx, r.Cluster, object.GetKind(), object.GetName())
	}
	return install.Shipment{Object: object, Tie: tie, Earlier: earlier}, err
}

func isCSV(ref metav1.OwnerReference) bool { return ref.Kind == naming.CSVKind }

// prepare returns a step's object with the metadata that it has in this namespace.
func (r *run) prepare(it *item) (*unstructured.Unstructured, install.Tie, error) {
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
		return nil, install.Untied, err
	}
	// Of the metadata, only these are the bundle's to say. The rest may be from a cluster that it was saved from.
	object := source.DeepCopy()
	delete(object.Object, "metadata")
	delete(object.Object, "status")
	if object.Object["aggregationRule"] != nil {
		delete(object.Object, "rules") // Kubernetes fills them in.
	}
	object.SetName(source.GetName())
	object.SetAnnotations(install.WithoutMarks(source.GetAnnotations()))
	labels := naming.Merge(install.WithoutMarks(source.GetLabels()), map[string]string{naming.Managed: "true"}, r.componentLabel(it))
	if namespaced {
		object.SetNamespace(r.plan.Namespace)
	}
	owner := naming.NewOwner(naming.CSVKind, r.plan.Namespace, it.step.Resolving)
	tie := install.ByClaim
	switch kind := it.kind(); {
	case kind == naming.CSVKind:
		annotations := source.GetAnnotations()
		delete(annotations, operatorsv1.OperatorGroupTargetsAnnotationKey)
		object.SetAnnotations(naming.Merge(annotations, tenancy.MemberAnnotations(r.group)))
		object.SetFinalizers([]string{naming.CSVFinalizer})
		tie = install.Untied
	case kind == v1alpha1.SubscriptionKind:
		object.SetAnnotations(naming.Merge(source.GetAnnotations(), map[string]string{naming.GeneratedBy: r.plan.Name}))
		tie = install.Untied
	case kind == bundle.CRDKind, kind == "Secret", !namespaced && naming.OwnerOf(source) == owner, it.csv == nil && r.Original(r.plan.Namespace, it.step.Resolving) == nil:
		tie = install.Untied
	case slices.ContainsFunc(source.GetOwnerReferences(), isCSV) && namespaced:
		tie = install.ByReference
	case strings.HasPrefix(kind, "ClusterRole"):
		labels[naming.OwnerName] = owner.Name
	case kind == "ServiceAccount", strings.HasPrefix(kind, "Role"):
	case namespaced:
		tie = install.ByReference
	default:
		labels = naming.Merge(labels, owner.Labels())
	}
	// A step that resolves no CSV may name one as its owner.
	for _, ref := range source.GetOwnerReferences() {
		if csv := r.Original(r.plan.Namespace, ref.Name); isCSV(ref) && it.step.Resolving == "" && namespaced {
			if csv == nil {
				return nil, install.Untied, absent{fmt.Errorf("%s %s is to be owned by ClusterServiceVersion %s, which does not exist", object.GetKind(), object.GetName(), ref.Name)}
			}
			ref.APIVersion, ref.UID = v1alpha1.ClusterServiceVersionAPIVersion, csv.UID
			object.SetOwnerReferences(append(object.GetOwnerReferences(), ref))
		}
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
