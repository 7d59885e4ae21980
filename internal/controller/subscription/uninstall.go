package subscription

import (
	"context"
	"errors"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/settings"
)

// guard gives a Subscription the finalizer for as long as its deletion is to remove its operator.
func (p *pass) guard(ctx context.Context, s *subscription, wanted bool) (err error) {
	if controllerutil.ContainsFinalizer(s, settings.UninstallFinalizer) == wanted {
		return nil
	}
	s.Subscription, err = kube.Change(ctx, p.Cluster, kube.Davit, s.Subscription, func(changed *v1alpha1.Subscription) {
		if wanted {
			controllerutil.AddFinalizer(changed, settings.UninstallFinalizer)
		} else {
			controllerutil.RemoveFinalizer(changed, settings.UninstallFinalizer)
		}
	})
	return client.IgnoreNotFound(err)
}

// uninstall deletes the operator of a deleted Subscription, and lets the Subscription go once that is gone.
func (p *pass) uninstall(ctx context.Context, s *subscription) error {
	if !controllerutil.ContainsFinalizer(s, settings.UninstallFinalizer) {
		return nil
	}
	if !s.Uninstall || p.Closing(s.Namespace) {
		return p.guard(ctx, s, false)
	}
	// A plan that is still at work would bring the operator back.
	if err := apply.Prune(ctx, p.Cluster, kube.Davit, p.Plans.In(s.Namespace), func(other *v1alpha1.InstallPlan) bool {
		return plan.Finished(other) || !naming.References(other, s.UID)
	}); err != nil {
		return err
	}
	csvs := p.Subscribed(s.Subscription)
	for _, other := range p.subscriptions {
		csvs = slices.DeleteFunc(csvs, func(csv *kube.CSV) bool { return slices.Contains(p.Subscribed(other.Subscription), csv) })
	}
	if len(csvs) == 0 {
		return p.guard(ctx, s, false)
	}
	err := p.deleteCSVs(ctx, csvs)
	if err != nil && !kube.Passing(err) {
		s.setReady(settings.Uninstalling, err.Error()+"; put that right, or remove annotation "+settings.OnDelete+" to keep the operator")
	} else {
		s.setReady(settings.Uninstalling, "the operator is being removed")
	}
	return errors.Join(err, p.writeStatus(ctx, s))
}

// deleteCSVs deletes as Davit those that a plan provably made, so that an operator can go after its group's account has.
func (p *pass) deleteCSVs(ctx context.Context, csvs []*kube.CSV) error {
	rights := install.RightsUnder(p.Groups.In(p.key.Namespace)...)
	// The oldest first: a CSV whose successor goes is installed again.
	for _, csv := range slices.Backward(csvs) {
		if csv.DeletionTimestamp != nil {
			continue
		}
		purpose := install.RemoveOther
		if recorded, _ := record.Of(p.Cluster, csv); recorded != nil && (!recorded.Adopted || recorded.Vouched) {
			purpose = install.RemoveOwn
		}
		if err := p.Delete(ctx, rights.ActorFor(purpose), csv); err != nil {
			return err
		}
	}
	return nil
}
