// Package installplan carries out approved InstallPlans, and keeps what they made in repair.
package installplan

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/metrics"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/settings"
)

type controller struct {
	*kube.Cluster
	library *content.Library
	metrics *metrics.Metrics
	// repairs is keyed by CSV, and tidying by CRD.
	loop, repairs, tidying *kube.Loop
	ledger                 *ledger
}

// Register adds the controller's loops and handlers to a cluster.
func Register(cluster *kube.Cluster, library *content.Library, m *metrics.Metrics) {
	c := &controller{Cluster: cluster, library: library, metrics: m, ledger: newLedger()}
	c.loop, c.repairs = c.ManageInTurn("installplan", 8, c.reconcile), c.ManageInTurn("repair", 4, c.repair)
	c.tidying = c.Manage("crd-tidying", 2, c.tidyCRD)
	c.watchForTidying()
	c.watchForPlans()
	c.watchForRepair()
}

// run is one attempt at one plan.
type run struct {
	*controller
	// plan is a copy whose status is being worked on.
	plan  *v1alpha1.InstallPlan
	group *operatorsv1.OperatorGroup
	items []*item
}

func (c *controller) reconcile(ctx context.Context, key kube.Key) error {
	cached := c.Plans.Get(key.Namespace, key.Name)
	if cached == nil || cached.DeletionTimestamp != nil || c.Closing(key.Namespace) || len(cached.Status.Plan) == 0 {
		return nil
	}
	if phase := cached.Status.Phase; phase != v1alpha1.InstallPlanPhaseInstalling && phase != v1alpha1.InstallPlanPhaseRequiresApproval {
		return nil
	}
	r := &run{controller: c, plan: cached.DeepCopy()}
	failure := r.advance(ctx)
	if !kube.Same(r.plan.Status, cached.Status) {
		if _, err := c.SetStatus(ctx, r.plan, r.plan.Status); err != nil {
			return err
		}
	}
	return failure
}

// advance takes the plan as far as it can go, and returns an error if it should be tried again.
func (r *run) advance(ctx context.Context) (err error) {
	status := &r.plan.Status
	if r.group, err = r.Group(r.plan.Namespace); err != nil {
		r.setInstalled(corev1.ConditionFalse, v1alpha1.InstallPlanReasonInstallCheckFailed, err.Error())
		return nil
	}
	if installed := status.GetCondition(v1alpha1.InstallPlanInstalled); installed.Reason == v1alpha1.InstallPlanReasonInstallCheckFailed {
		r.setInstalled(corev1.ConditionFalse, v1alpha1.InstallPlanConditionReason(corev1.ConditionUnknown), "")
	}
	if err := r.restoreApproval(ctx); err != nil {
		return err
	}
	if !r.plan.Spec.Approved && status.Phase == v1alpha1.InstallPlanPhaseRequiresApproval {
		return nil
	}
	if r.plan.Annotations[install.AwaitsConsent] == "" {
		status.Phase = v1alpha1.InstallPlanPhaseInstalling
	}
	if paused := r.pausedBy(); paused != "" {
		status.Phase = v1alpha1.InstallPlanPhaseInstalling
		status.Message = fmt.Sprintf("Subscription %s is paused; remove its annotation %s", paused, settings.Paused)
		return nil
	}
	if err = r.execute(ctx); errors.Is(err, content.ErrLoading) {
		return nil
	}
	if status.StartTime == nil {
		status.StartTime = new(metav1.Now())
	}
	if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
		return err // What the plan last said stands until an attempt gets through.
	}
	if err := r.noteQuestions(ctx, questionsIn(err)); err != nil {
		return err
	}
	status.Phase = v1alpha1.InstallPlanPhaseInstalling
	if r.waitFor(err) {
		return nil
	}
	r.stopWaiting()
	switch {
	case err == nil && slices.ContainsFunc(status.Plan, func(step *v1alpha1.Step) bool { return !plan.Done(step) }):
		status.Message = ""
	case err == nil:
		status.Phase = v1alpha1.InstallPlanPhaseComplete
		r.setInstalled(corev1.ConditionTrue, "", "")
	case r.givesUp(err):
		status.Phase = v1alpha1.InstallPlanPhaseFailed
		r.setInstalled(corev1.ConditionFalse, v1alpha1.InstallPlanReasonComponentFailed, err.Error())
	default:
		status.Message = "retrying execution due to error: " + err.Error()
		return err
	}
	return nil
}

func (r *run) setInstalled(holds corev1.ConditionStatus, reason v1alpha1.InstallPlanConditionReason, message string) {
	r.plan.Status.Message = message
	if old := r.plan.Status.GetCondition(v1alpha1.InstallPlanInstalled); old.Status == holds && old.Reason == reason && old.Message == message {
		return
	}
	now := metav1.Now()
	r.plan.Status.SetCondition(v1alpha1.InstallPlanCondition{
		Type: v1alpha1.InstallPlanInstalled, Status: holds, Reason: reason, Message: message, LastUpdateTime: &now, LastTransitionTime: &now,
	})
}

// pausedBy names a paused Subscription that the plan is for. A plan that has begun is finished: half an install helps no one.
func (r *run) pausedBy() string {
	// So is a migration, during which the old versions take no writes.
	reason := r.plan.Status.GetCondition(v1alpha1.InstallPlanInstalled).Reason
	if reason == install.MigratingReason || reason == install.MigrationBlockedReason {
		return ""
	}
	for _, subscription := range r.Subscriptions.In(r.plan.Namespace) {
		if ref := subscription.Status.InstallPlanRef; ref != nil && ref.UID == r.plan.UID && settings.IsPaused(subscription) && !plan.Begun(r.plan) {
			return subscription.Name
		}
	}
	return ""
}

// absent marks a fault that the cluster may yet cure: a step needs something that it lacks.
type absent struct{ error }

// patience is how long someone else's plan is tried. Its author expects that of OLM, and then an end.
const patience = time.Minute

// givesUp reports whether an error fails the plan. One of Davit's fails at once if no retry can help, and else never.
func (r *run) givesUp(err error) bool {
	hopeless := plan.IsLasting(err) || apierrors.IsInvalid(err) || apierrors.IsRequestEntityTooLargeError(err) ||
		apierrors.IsBadRequest(err) && !strings.Contains(err.Error(), "admission webhook")
	if plan.Own(r.plan) || !hopeless && !errors.As(err, new(absent)) {
		return hopeless
	}
	left := time.Until(r.plan.Status.StartTime.Add(patience))
	if left > 0 {
		r.loop.WakeAfter(client.ObjectKeyFromObject(r.plan), left)
	}
	return left <= 0
}

func (r *run) wake() { r.loop.Wake(client.ObjectKeyFromObject(r.plan)) }
