package installplan

import (
	"context"
	"errors"
	"slices"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/render"
)

// adopt writes a record for an operator that OLM installed, from what OLM unpacked or else from the catalog. Only objects that
// exist as the bundle has them are kept in repair, so adopting changes nothing, and grants nothing whatever the source says.
func (c *controller) adopt(ctx context.Context, csv *kube.CSV, group *operatorsv1.OperatorGroup) error {
	subscription := c.CurrentSubscription(csv)
	if csv.Annotations[naming.Properties] == "" || subscription == nil {
		return nil
	}
	r := c.runFor(csv, group)
	found, err := r.bundleOf(ctx, csv, subscription.Spec)
	if errors.Is(err, content.ErrLoading) {
		return nil
	} else if err != nil || found == nil || found.CSV.Name != csv.Name {
		return err
	}
	objects, err := render.Bundle(found, render.Install{Namespace: csv.Namespace, Replaces: csv.Spec.Replaces, Properties: csv.Annotations[naming.Properties]})
	if err != nil {
		return err
	}
	adopted := record.Record{Namespace: csv.Namespace, UID: csv.UID, Adopted: true}
	if adopted.Lineage, err = record.LineageOf(c.Cluster, csv); err != nil {
		return err
	}
	adopted.Image = found.Image
	for _, shipped := range objects[1:] {
		object, tie, err := r.prepare(shippedBy(csv, shipped))
		if err != nil {
			continue // The cluster has lost the kind.
		}
		live := kube.Empty(object.GroupVersionKind())
		if err := c.Reader.Get(ctx, client.ObjectKeyFromObject(object), live); client.IgnoreNotFound(err) != nil {
			return err
		} else if err != nil || !slices.Contains(restoredOnly, object.GetKind()) && !apply.HasContent(live, object) {
			continue
		}
		if adopted.Objects = append(adopted.Objects, c.Reference(object)); tie == byClaim {
			adopted.Claims = append(adopted.Claims, c.Reference(object))
			if err := apply.Adopt(ctx, c.Cluster, csv, live); err != nil {
				return err
			}
		}
	}
	return record.Write(ctx, c.Cluster, adopted, objects)
}

func (r *run) bundleOf(ctx context.Context, csv *kube.CSV, subscribed *v1alpha1.SubscriptionSpec) (*bundle.Bundle, error) {
	if reference := r.referenceTo(csv); reference != nil {
		if unpacked, err := r.unpackedByOLM(ctx, reference); unpacked != nil || err != nil {
			return unpacked, err
		}
	}
	source := r.library.Find(csv.Namespace, kube.Key{Namespace: subscribed.CatalogSourceNamespace, Name: subscribed.CatalogSource})
	if source == nil {
		return nil, nil
	}
	offered := bundleIn(r.library.State(source).Index, csv)
	if offered == nil {
		return nil, nil
	}
	request := r.request(source)
	request.Asker, request.Wake = string(csv.UID), func() { r.repairs.WakeFor(csv) }
	return r.library.Offered(ctx, offered, request)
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
	err := r.Reader.Get(kube.As(ctx, ""), kube.Key{Namespace: reference.Namespace, Name: reference.Name}, unpacked)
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
