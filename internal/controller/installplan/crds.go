package installplan

import (
	"cmp"
	"context"
	"errors"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"

	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/tenancy"
)

func (r *run) changeCRD(ctx context.Context, it *item, direction install.Direction) (install.CRDResult, error) {
	object, _, err := r.prepare(it)
	if err != nil {
		return install.CRDResult{}, err
	}
	if plan.GoesBackTo(r.plan, it.step.Resolving) {
		direction = install.Back
	}
	return r.writer(it).ChangeCRD(ctx, install.CRDChange{
		Object: object, Direction: direction, Release: it.csv, Targets: tenancy.TargetsOf(r.group),
		Warn: func(message string) { r.Event(r.plan, corev1.EventTypeWarning, "CRDValidation", message) },
	})
}

// finishCRDs follows the CRDs that wait to be established, or for the new release's converter.
func (r *run) finishCRDs(ctx context.Context) error {
	var migrating error
	for _, it := range r.items {
		if it.step.Status != v1alpha1.StepStatusWaitingForAPI {
			continue
		}
		err := r.finishCRD(ctx, it)
		if errors.As(err, new(*install.Migrating)) {
			migrating = cmp.Or(migrating, err)
		} else if err != nil {
			return err
		}
	}
	return migrating
}

func (r *run) finishCRD(ctx context.Context, it *item) error {
	crd, err := r.CRD(ctx, it.object.GetName())
	writer := r.writer(it)
	switch {
	case err != nil:
		return err
	case crd == nil || crd.DeletionTimestamp != nil || !writer.HasMarked(crd):
		it.step.Status = v1alpha1.StepStatusNotPresent
		r.wake()
	case !kube.Established(crd):
	case !install.IsUnfinished(crd):
		it.step.Status = v1alpha1.StepStatusCreated
	case r.isReplaced(it):
		// The CRD is safe as it is, and the plan of the release that follows takes it from there.
		it.step.Status = v1alpha1.StepStatusPresent
	case it.csv == nil || writer.Runs():
		if _, err := r.changeCRD(kube.Rehearse(ctx), it, install.Forward); err != nil {
			return err
		}
		result, err := r.changeCRD(ctx, it, install.Forward)
		if err == nil && !result.AwaitsRelease {
			it.step.Status = v1alpha1.StepStatusPresent
		}
		return err
	}
	return nil
}

func (r *run) isReplaced(it *item) bool {
	csv := r.Original(r.plan.Namespace, it.step.Resolving)
	return csv != nil && r.Successor(csv) != nil
}
