package installplan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
)

// execute rehearses the plan and then applies it: CRDs, CSVs, roles, and the rest.
func (r *run) execute(ctx context.Context) error {
	if later := r.Superseder(r.plan); later != nil { // Running both would install two versions.
		return plan.Lasting(fmt.Errorf("superseded by InstallPlan %s", later.Name))
	}
	if err := r.load(ctx); err != nil {
		return err
	}
	for _, it := range r.items {
		if it.kind() != naming.CSVKind {
			continue
		}
		if err := cmp.Or(r.vouch(ctx, it), r.adoptPredecessor(ctx, it)); err != nil {
			return err
		}
	}
	r.plan.Status.AttenuatedServiceAccountRef = cmp.Or(r.group.Status.ServiceAccountRef, r.plan.Status.AttenuatedServiceAccountRef)
	if err := r.rehearse(kube.Rehearse(ctx)); err != nil {
		return err
	}
	// The CRDs' migrations go on side by side, and the other steps wait for them all.
	var migrating error
	for _, it := range r.inOrder() {
		if migrating != nil && it.kind() != bundle.CRDKind {
			return migrating
		}
		err := r.carryOut(ctx, it)
		if err == nil && it.kind() == naming.CSVKind {
			err = r.record(ctx, it)
		}
		if errors.As(err, new(*install.Migrating)) {
			migrating = cmp.Or(migrating, err)
		} else if err != nil {
			return err
		}
	}
	return cmp.Or(migrating, r.finishCRDs(ctx))
}

func (r *run) inOrder() []*item {
	rank := map[string]int{bundle.CRDKind: -3, naming.CSVKind: -2, "Role": -1, "ClusterRole": -1, v1alpha1.SubscriptionKind: 1}
	return slices.SortedStableFunc(slices.Values(r.items), func(a, b *item) int { return rank[a.kind()] - rank[b.kind()] })
}

func pending(it *item) bool {
	return !plan.Done(it.step) && it.step.Status != v1alpha1.StepStatusWaitingForAPI
}

func (r *run) carryOut(ctx context.Context, it *item) error {
	if !pending(it) {
		return nil
	}
	ctx, warnings := kube.CollectWarnings(ctx)
	status, err := r.write(ctx, it)
	if err != nil {
		return err
	}
	it.step.Status = status
	if texts := warnings(); len(texts) > 0 {
		r.metrics.PlanWarnings.Inc()
		r.Eventf(&corev1.ObjectReference{
			APIVersion: v1alpha1.InstallPlanAPIVersion, Kind: v1alpha1.InstallPlanKind, Namespace: r.plan.Namespace, Name: r.plan.Name, UID: r.plan.UID,
			FieldPath: fmt.Sprintf("status.plan[%d]", it.index),
		}, corev1.EventTypeWarning, "AppliedWithWarnings", "%d warning(s) generated during installation of operator %q (%s %q): %s",
			len(texts), it.step.Resolving, it.kind(), it.step.Resource.Name, strings.Join(texts, ", "))
	}
	return nil
}

// createOnce leaves an existing object untouched.
func (r *run) createOnce(ctx context.Context, object client.Object) (bool, error) {
	if csv := r.Copies.Get(object.GetNamespace(), object.GetName()); csv != nil && r.KindOf(object) == kube.CSVKind {
		return false, fmt.Errorf("%s already serves this namespace from namespace %s", csv.Name, csv.Labels[naming.CopiedFrom])
	}
	if live := r.Cached(object); live != nil && live.GetDeletionTimestamp() != nil {
		return false, fmt.Errorf("an earlier %s is still being deleted", live.GetName())
	}
	err := r.Create(ctx, r.rights().ActorFor(install.Install), object)
	if apierrors.IsAlreadyExists(err) {
		return false, nil
	}
	return err == nil, err
}
