package installplan

import (
	"context"
	"errors"
	"slices"
	"time"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/tuning"
)

// crdGrace lets someone who uninstalls by deleting the CRDs first delete the CSV too.
const crdGrace = 10 * time.Second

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
	} else if installed == nil || installed.NeedsAdopting() {
		err := c.runFor(csv, group).adopt(ctx, csv)
		if errors.Is(err, content.ErrLoading) {
			return nil
		}
		return err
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
				it.sighting, it.vouched = suspect, installed.IsVouched()
				r.items = append(r.items, it)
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
	writer := install.NewWriter(c.Cluster, csv, install.Rights{})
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
		case live != nil && install.KeepsEdits(object.Kind) && writer.Holds(live):
		case object.Kind == "Service" && c.isServing(csv, object.Name):
		case live != nil:
			found[[2]string{object.Kind, object.Name}] = seen
		case object.Kind == bundle.CRDKind && left > 0:
			c.repairs.WakeAfter(key, left)
		case object.Kind == bundle.CRDKind && install.AnyNewer(csv, c.CSVs.By(kube.ByCRD, object.Name)):
		default:
			found[[2]string{object.Kind, object.Name}] = seen
		}
	}
	return found, nil
}

// isServing reports whether a Service is in front of the webhooks of a CSV, or of a version that it has yet to replace.
func (c *controller) isServing(csv *kube.CSV, service string) bool {
	return slices.ContainsFunc(append(c.Ancestors(csv), csv), func(version *kube.CSV) bool { return render.Serves(version, service) })
}

func (r *run) restore(ctx context.Context, csv *kube.CSV, it *item) error {
	if it.sighting.repairs.Tokens() < 1 {
		r.Eventf(csv, corev1.EventTypeWarning, "RepairContested", "something keeps changing %s %s, so it is repaired once in %s", it.object.GetKind(), it.object.GetName(), repairInterval)
		r.repairs.WakeAfter(client.ObjectKeyFromObject(csv), repairInterval)
		return nil
	}
	var restored bool
	var err error
	if it.kind() == bundle.CRDKind {
		var result install.CRDResult
		result, err = r.changeCRD(ctx, it, install.Repair)
		restored = result.Created
	} else {
		var result apply.Result
		result, err = r.ship(ctx, it, install.Writer.Restore)
		restored = result.Changed
	}
	if err == nil && restored {
		it.sighting.repairs.Allow()
		r.Eventf(csv, corev1.EventTypeNormal, "Repaired", "restored %s %s", it.object.GetKind(), it.object.GetName())
	}
	return err
}
