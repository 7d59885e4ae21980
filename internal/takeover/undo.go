package takeover

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"davit.dev/davit/deploy"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/settings"
)

// Undo gives the cluster back to OLM. Davit stands by from when the first of OLM's controllers is scaled up.
func (s *Swap) Undo(ctx context.Context) error {
	found, err := s.recall(ctx)
	if err != nil {
		return err
	}
	if !found {
		return s.run(ctx, step{"OLM was never stopped. Removing Davit", s.removeDavit})
	}
	return s.run(ctx,
		step{"Starting OLM's controller of operators", func(ctx context.Context) error { return s.start(ctx, naming.OLMProgram) }},
		step{"Deleting Davit's unfinished plans", s.handBackSubscriptions},
		step{"Starting OLM's controller of catalogs", s.handBackCatalogs},
		step{"Restoring OLM's package server", s.restorePackageServer},
		step{"Removing Davit", s.removeDavit},
	)
}

func (s *Swap) start(ctx context.Context, program string) error {
	if err := s.scale(ctx, program, s.memo.Replicas[program]); err != nil {
		return err
	}
	return s.awaitAvailable(ctx, s.Controllers[program])
}

func (s *Swap) handBackSubscriptions(ctx context.Context) error {
	if err := s.readOperators(ctx, s.Client); err != nil {
		return err
	}
	for i := range s.Subscriptions {
		if err := s.handBack(ctx, &s.Subscriptions[i]); err != nil {
			return err
		}
	}
	for i := range s.Plans {
		if unfinished(&s.Plans[i]) {
			if err := s.delete(ctx, &s.Plans[i]); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *Swap) handBack(ctx context.Context, subscription *v1alpha1.Subscription) error {
	if err := s.change(ctx, subscription, func() {
		if restrained(subscription) {
			subscription.Spec.InstallPlanApproval = v1alpha1.ApprovalManual
		}
		unhold(subscription)
		controllerutil.RemoveFinalizer(subscription, settings.UninstallFinalizer)
	}); err != nil {
		return err
	}
	return client.IgnoreNotFound(retry.RetryOnConflict(retry.DefaultRetry, func() error {
		if err := s.reread(ctx, subscription); err != nil {
			return err
		}
		status := &subscription.Status
		status.RemoveConditions(settings.Ready, settings.HeldBack, settings.RollbackAvailable)
		// OLM does not always notice by itself that a plan has gone.
		if ref := status.InstallPlanRef; ref != nil && slices.ContainsFunc(s.Plans, func(p v1alpha1.InstallPlan) bool { return p.UID == ref.UID && unfinished(&p) }) {
			status.CurrentCSV, status.State, status.InstallPlanRef, status.Install = status.InstalledCSV, v1alpha1.SubscriptionStateNone, nil, nil
			status.RemoveConditions(v1alpha1.SubscriptionInstallPlanPending)
		}
		status.LastUpdated = metav1.Now()
		return s.Client.Status().Update(ctx, subscription)
	}))
}

func (s *Swap) handBackCatalogs(ctx context.Context) error {
	for _, source := range s.Catalogs {
		for _, list := range []client.ObjectList{&corev1.ServiceList{}, &discoveryv1.EndpointSliceList{}, &appsv1.DeploymentList{}} {
			if err := s.Client.List(ctx, list, client.InNamespace(source.Namespace), client.MatchingLabels{naming.CatalogLabel: naming.LabelValue(source.Name)}); err != nil {
				return err
			}
			if err := meta.EachListItem(list, func(item runtime.Object) error {
				// OLM's own Services have its hash.
				if object := item.(client.Object); naming.References(object, source.UID) && object.GetLabels()["olm.service-spec-hash"] == "" {
					return s.delete(ctx, object)
				}
				return nil
			}); err != nil {
				return err
			}
		}
	}
	return s.start(ctx, naming.CatalogProgram)
}

func (s *Swap) restorePackageServer(ctx context.Context) error {
	service := packagesAPI()
	if s.memo.PackageServer == nil {
		return s.delete(ctx, service)
	}
	if err := client.IgnoreAlreadyExists(s.Client.Create(ctx, s.memo.PackageServer.DeepCopy())); err != nil {
		return err
	}
	// OLM takes only an APIService that is labelled as the CSV's, and deletes one whose CSV it has not seen.
	csv := s.memo.PackageServer.DeepCopy()
	if err := s.Poll(func() (bool, error) { err := s.reread(ctx, csv); return csv.Status.Phase != "", err }); err != nil {
		return err
	}
	if err := s.change(ctx, service, func() { service.Labels = naming.Merge(service.Labels, naming.CSVOwner(csv).Labels()) }); err != nil {
		return err
	}
	return s.awaitPackages(ctx, false)
}

func (s *Swap) removeDavit(ctx context.Context) error {
	if service := packagesAPI(); s.reread(ctx, service) == nil && s.leadsToDavit(service) {
		return fmt.Errorf("%s leads to Davit, and ConfigMap %s, which says how to restore OLM, is gone", service.Name, name(s.memoMap()))
	}
	objects, err := s.davitObjects()
	if err != nil {
		return err
	}
	// The pods first, so that nothing that is deleted is made again.
	deployment := &appsv1.Deployment{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: deploy.Name}}
	if err := s.Client.Delete(ctx, deployment, client.PropagationPolicy(metav1.DeletePropagationForeground)); client.IgnoreNotFound(err) != nil {
		return err
	}
	if err := s.awaitGone(ctx, deployment); err != nil {
		return err
	}
	for _, object := range objects {
		err = errors.Join(err, s.delete(ctx, object))
	}
	return errors.Join(err, s.delete(ctx, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: kube.OwnCertificate}}),
		s.delete(ctx, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: kube.LeaseName}}), s.delete(ctx, s.memoMap()))
}
