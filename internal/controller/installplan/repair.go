package installplan

import (
	"context"
	"errors"
	"slices"
	"time"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/tuning"
)

// crdGrace lets someone who uninstalls by deleting the CRDs first delete the CSV too.
const crdGrace = 10 * time.Second

// restoredOnly are the kinds whose edits are users' to keep. A CRD's are never undone, since that could drop stored values.
var restoredOnly = []string{bundle.CRDKind, "ConfigMap", "Secret", rbacv1.ServiceAccountKind}

// errShared leaves an object to whoever else ships it, so that two repairs never undo each other.
var errShared = errors.New("another install has the object too")

// repair restores the objects of a CSV's plan, from its record and never from the CSV, which tenants can edit.
func (c *controller) repair(ctx context.Context, key kube.Key) error {
	csv := c.Original(key.Namespace, key.Name)
	if csv == nil {
		c.ledger.forget(key)
		return nil
	}
	group, groupErr := c.Group(key.Namespace)
	if groupErr != nil || !c.repairable(csv) {
		return nil
	}
	installed, err := record.Of(c.Cluster, csv)
	if err != nil {
		return err
	} else if installed == nil {
		return c.adopt(ctx, csv, group)
	}
	suspects, err := c.suspects(ctx, csv, installed.Objects)
	if err != nil || len(suspects) == 0 {
		return err
	}
	shipped, err := installed.Load(ctx, c.Cluster)
	if err == nil {
		shipped.CSV.Namespace = key.Namespace
		r := c.runFor(csv, group)
		for _, object := range shipped.Objects {
			if suspect := suspects[[2]string{object.GetKind(), object.GetName()}]; suspect != nil {
				it := shippedBy(shipped.CSV, object)
				it.sighting, r.items = suspect, append(r.items, it)
			}
		}
		for _, it := range r.inOrder() {
			err = errors.Join(err, r.restore(ctx, csv, it))
		}
	}
	if err != nil && !kube.Passing(err) {
		c.Event(csv, corev1.EventTypeWarning, "RepairFailed", err.Error())
	}
	return err
}

// runFor stands in for the plan that made a CSV.
func (c *controller) runFor(csv *kube.CSV, group *operatorsv1.OperatorGroup) *run {
	return &run{controller: c, group: group, plan: &v1alpha1.InstallPlan{ObjectMeta: metav1.ObjectMeta{Namespace: csv.Namespace}}}
}

func shippedBy(csv *kube.CSV, object *unstructured.Unstructured) *item {
	step := &v1alpha1.Step{Resolving: csv.Name, Resource: v1alpha1.StepResource{Kind: plan.StepKind(object), Name: object.GetName()}}
	return &item{step: step, object: object, csv: csv}
}

func (c *controller) repairable(csv *kube.CSV) bool {
	installing := func(p *v1alpha1.InstallPlan) bool {
		return !plan.Finished(p) && plan.Created(p, csv.Name) || p.Status.Phase == v1alpha1.InstallPlanPhaseInstalling && slices.Contains(p.Spec.ClusterServiceVersionNames, csv.Name)
	}
	return csv.DeletionTimestamp == nil && !c.Closing(csv.Namespace) && c.Successor(csv) == nil && !tuning.Paused(c.Cluster, csv) &&
		!slices.ContainsFunc(c.Plans.In(csv.Namespace), installing)
}

// suspects finds, by kind and name, the objects that are missing or have changed since they were last looked at.
func (c *controller) suspects(ctx context.Context, csv *kube.CSV, objects []*kube.Metadata) (map[[2]string]*sighting, error) {
	key, found := client.ObjectKeyFromObject(csv), map[[2]string]*sighting{}
	for _, object := range objects {
		seen := c.ledger.sighting(key, idOf(object.GroupVersionKind().GroupKind(), object))
		live, err := c.Seen(ctx, object)
		if errors.Is(err, kube.ErrNotServed) {
			c.repairs.WakeAfter(key, repairInterval)
			continue
		} else if err != nil {
			return nil, err
		}
		if live != nil {
			seen.missingSince = time.Time{}
		} else if seen.missingSince.IsZero() {
			seen.missingSince = time.Now()
		}
		switch left := crdGrace - time.Since(seen.missingSince); {
		case live != nil && (live.GetDeletionTimestamp() != nil || seen.good == fingerprint(live)):
		case live != nil && slices.Contains(restoredOnly, object.Kind) && (object.Kind == bundle.CRDKind || tied(live, csv)):
		case object.Kind == bundle.CRDKind && left > 0:
			c.repairs.WakeAfter(key, left)
		case object.Kind == bundle.CRDKind && anyNewer(csv, c.CSVs.By(kube.ByCRD, object.Name)):
		default:
			found[[2]string{object.Kind, object.Name}] = seen
		}
	}
	return found, nil
}

// holders lists the "namespace/name" of each CSV that an object goes with.
func holders(object metav1.Object) []string {
	found := apply.Claimants(object)
	for _, ref := range object.GetOwnerReferences() {
		if isCSV(ref) {
			found = append(found, object.GetNamespace()+"/"+ref.Name)
		}
	}
	return found
}

// tied reports whether an object goes with the CSV, or with none.
func tied(object metav1.Object, csv *kube.CSV) bool {
	all := holders(object)
	return len(all) == 0 || slices.Contains(all, csv.Namespace+"/"+csv.Name)
}

func (r *run) restore(ctx context.Context, csv *kube.CSV, it *item) error {
	if it.sighting.repairs.Tokens() < 1 {
		r.Eventf(csv, corev1.EventTypeWarning, "RepairContested", "something keeps changing %s %s, so it is repaired once in %s", it.object.GetKind(), it.object.GetName(), repairInterval)
		r.repairs.WakeAfter(client.ObjectKeyFromObject(csv), repairInterval)
		return nil
	}
	result, err := r.apply(ctx, it, apply.Restore, func(desired, live *unstructured.Unstructured) error {
		if live == nil {
			return nil
		}
		// The CSV's own Service for its webhooks can have the name of one that its bundle ships.
		serves := live.GetKind() == "Service" && naming.OwnerOf(live) != naming.OwnerOf(desired)
		if serves || it.kind() == bundle.CRDKind || len(slices.Compact(slices.Sorted(slices.Values(holders(live))))) > 1 && tied(live, csv) {
			it.sighting.good = fingerprint(live)
			return errShared
		}
		return nil
	})
	if err == nil && result.Changed {
		it.sighting.repairs.Allow()
		r.Eventf(csv, corev1.EventTypeNormal, "Repaired", "restored %s %s", it.object.GetKind(), it.object.GetName())
	}
	if errors.Is(err, errShared) {
		return nil
	}
	return err
}
