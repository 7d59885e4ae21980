package installplan

import (
	"context"
	"errors"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/render"
)

// adopt writes a record for an operator that OLM installed, from what OLM unpacked or else from the catalog. Only objects that
// exist as the bundle has them are kept in repair, so adopting changes nothing, and grants nothing whatever the source says.
func (r *run) adopt(ctx context.Context, csv *kube.CSV) error {
	earlier, err := record.Of(r.Cluster, csv)
	if err != nil {
		return err
	}
	adopted := record.Record{Namespace: csv.Namespace, UID: csv.UID, Adopted: true, ListsAllClaims: true}
	if adopted.Lineage, err = record.LineageOf(r.Cluster, csv); err != nil {
		return err
	}
	var found *bundle.Bundle
	if earlier != nil && earlier.Kept(r.Cluster) {
		adopted.Vouched = !r.rights().Scoped() // The record does not say where the bundle came from.
		found, err = earlier.Load(ctx, r.Cluster)
	} else {
		found, adopted.Vouched, err = r.bundleOf(ctx, csv)
	}
	if err != nil || found == nil || found.CSV.Name != csv.Name {
		return err
	}
	adopted.Image = found.Image
	objects, err := render.Bundle(found, render.Install{Namespace: csv.Namespace, Replaces: csv.Spec.Replaces, Properties: csv.Annotations[naming.Properties]})
	if err != nil {
		return err
	}
	for _, shipped := range objects[1:] {
		it := shippedBy(csv, shipped)
		it.vouched = adopted.Vouched
		shipment, err := r.shipment(ctx, it)
		if err != nil {
			continue // The cluster has lost the kind.
		}
		adoption, err := r.writer(it).Adopt(ctx, shipment)
		if err != nil {
			return err
		}
		if adoption.Repaired || adoption.WasMissing && earlier != nil && earlier.Repairs(shipped.GetKind(), shipped.GetName()) {
			adopted.Objects = append(adopted.Objects, r.Reference(shipment.Object))
		}
		if shipment.Tie == install.ByClaim {
			adopted.Claims = append(adopted.Claims, r.Reference(shipment.Object))
		}
	}
	return record.Write(ctx, r.Cluster, adopted, objects)
}

// adoptPredecessor comes before an upgrade from a version that OLM installed, since only its bundle tells which values are edits.
// If that cannot be had the upgrade goes on, and keeps every value.
func (r *run) adoptPredecessor(ctx context.Context, csvItem *item) error {
	replaced := r.Original(r.plan.Namespace, csvItem.csv.Spec.Replaces)
	if replaced == nil || !pending(csvItem) || len(install.ValuesOwnedBy(r.Cluster, replaced)) == 0 {
		return nil
	}
	if recorded, err := record.Of(r.Cluster, replaced); recorded != nil || err != nil {
		return nil
	}
	if err := r.runFor(replaced, r.group).adopt(ctx, replaced); errors.Is(err, content.ErrLoading) || kube.Raced(err) {
		return err
	}
	return nil
}

// bundleOf finds the bundle of a CSV that has a Subscription, and whether it comes from the global namespace.
func (r *run) bundleOf(ctx context.Context, csv *kube.CSV) (found *bundle.Bundle, vouched bool, err error) {
	subscription := r.CurrentSubscription(csv)
	if csv.Annotations[naming.Properties] == "" || subscription == nil {
		return nil, false, nil
	}
	if reference := r.referenceTo(csv); reference != nil {
		if unpacked, err := r.unpackedByOLM(ctx, reference); unpacked != nil || err != nil {
			return unpacked, r.vouches(reference.Namespace), err
		}
	}
	source := r.library.Find(csv.Namespace, kube.Key{Namespace: subscription.Spec.CatalogSourceNamespace, Name: subscription.Spec.CatalogSource})
	if source == nil {
		return nil, false, nil
	}
	offered := bundleIn(r.library.State(source).Index, csv)
	if offered == nil {
		return nil, false, nil
	}
	request := r.request(source)
	request.Asker, request.Wake = string(csv.UID), func() {
		r.repairs.WakeFor(csv)
		kube.WakeAll(r.loop, slices.DeleteFunc(r.Plans.In(csv.Namespace), plan.Finished))
	}
	found, err = r.library.Offered(ctx, offered, request)
	return found, r.vouches(source.Namespace), err
}

// vouches reports whether a bundle from that namespace is out of the hands of a scoped group's tenants.
func (r *run) vouches(namespace string) bool {
	return namespace == r.library.GlobalNamespace || !r.rights().Scoped()
}

// referenceTo finds where the plan that made a CSV had its content from.
func (c *controller) referenceTo(csv *kube.CSV) *plan.Reference {
	for _, made := range c.Plans.In(csv.Namespace) {
		for _, step := range made.Status.Plan {
			if step != nil && step.Resource.Kind == naming.CSVKind && step.Resource.Name == csv.Name && step.Status == v1alpha1.StepStatusCreated {
				return plan.ReferenceIn(step)
			}
		}
	}
	return nil
}

// unpackedByOLM reads the bundle that OLM put up for review, if a reference is to one and it is still there.
func (r *run) unpackedByOLM(ctx context.Context, reference *plan.Reference) (*bundle.Bundle, error) {
	if reference.Image != "" || reference.Namespace != r.plan.Namespace && reference.Namespace != r.library.GlobalNamespace {
		return nil, nil
	}
	unpacked := &corev1.ConfigMap{}
	err := r.Reader.Get(ctx, kube.Key{Namespace: reference.Namespace, Name: reference.Name}, unpacked)
	if apierrors.IsNotFound(err) || err == nil && unpacked.Annotations[sourceImage] == "" {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	found, err := bundle.FromUnpacked(unpacked)
	if err != nil {
		return nil, plan.Lasting(err)
	}
	found.Image = unpacked.Annotations[sourceImage]
	return found, nil
}

// sourceImage annotates the ConfigMap into which OLM unpacked a bundle.
const sourceImage = "olm.sourceImage"
