package takeover

import (
	"fmt"
	"maps"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"davit.dev/davit/deploy"
	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/settings"
)

// Undo gives the cluster back to OLM. Davit stands by from when the first of OLM's controllers is scaled up.
func (s *Swap) Undo() error {
	found, err := s.recall()
	if err != nil {
		return err
	}
	// These go first, because Davit does not keep the namespaces' labels true while it stands by.
	removePolicies := step{"Removing the admission policies for Subscriptions", s.removePolicies}
	if !found {
		release := func() error { return s.unholdAll(s.Subscriptions) }
		return s.run(
			removePolicies,
			step{"OLM was never stopped. Releasing the Subscriptions", release},
			step{"Removing Davit", s.removeDavit},
		)
	}
	return s.run(
		removePolicies,
		step{"Starting OLM's controller of operators", func() error { return s.start(naming.OLMProgram) }},
		step{"Deleting Davit's unfinished plans", s.handBackSubscriptions},
		step{"Starting OLM's controller of catalogs", s.handBackCatalogs},
		step{"Restoring OLM's package server", s.restorePackageServer},
		step{"Removing Davit", s.removeDavit},
	)
}

func (s *Swap) start(program string) error {
	if err := s.scale(program, s.memo.Replicas[program]); err != nil {
		return err
	}
	return s.awaitAvailable(s.Controllers[program])
}

func (s *Swap) handBackSubscriptions() error {
	if err := s.readOperators(s.Client); err != nil {
		return err
	}
	dropped := map[types.UID]client.Object{}
	for i := range s.Plans {
		if unfinished(&s.Plans[i]) {
			dropped[s.Plans[i].UID] = &s.Plans[i]
		}
	}
	if err := s.eachSubscription(func(subscription *v1alpha1.Subscription) error { return s.handBack(subscription, dropped) }); err != nil {
		return err
	}
	return s.Remove(slices.Collect(maps.Values(dropped))...)
}

func (s *Swap) handBack(subscription *v1alpha1.Subscription, dropped map[types.UID]client.Object) error {
	if err := s.change(subscription, func() {
		if restrained(subscription) {
			subscription.Spec.InstallPlanApproval = v1alpha1.ApprovalManual
		}
		unhold(subscription)
		controllerutil.RemoveFinalizer(subscription, settings.UninstallFinalizer)
	}); err != nil {
		return err
	}
	return client.IgnoreNotFound(retry.RetryOnConflict(retry.DefaultRetry, func() error {
		if err := s.Reread(subscription); err != nil {
			return err
		}
		status := &subscription.Status
		status.RemoveConditions(settings.Ready, settings.HeldBack, settings.RollbackAvailable)
		// OLM does not always notice by itself that a plan has gone.
		if ref := status.InstallPlanRef; ref != nil && dropped[ref.UID] != nil {
			status.CurrentCSV, status.State, status.InstallPlanRef, status.Install = status.InstalledCSV, v1alpha1.SubscriptionStateNone, nil, nil
			status.RemoveConditions(v1alpha1.SubscriptionInstallPlanPending)
		}
		status.LastUpdated = metav1.Now()
		return s.API.Status().Update(s.Ctx, subscription)
	}))
}

func (s *Swap) handBackCatalogs() error {
	for _, source := range s.Catalogs.Items {
		for _, list := range []client.ObjectList{&corev1.ServiceList{}, &discoveryv1.EndpointSliceList{}, &appsv1.DeploymentList{}} {
			if err := s.List(list, source.Namespace, naming.CatalogLabel+"="+naming.LabelValue(source.Name)); err != nil {
				return err
			}
			if err := meta.EachListItem(list, func(item runtime.Object) error {
				// OLM's own Services have its hash.
				if object := item.(client.Object); naming.References(object, source.UID) && object.GetLabels()["olm.service-spec-hash"] == "" {
					return s.Remove(object)
				}
				return nil
			}); err != nil {
				return err
			}
		}
	}
	return s.start(naming.CatalogProgram)
}

func (s *Swap) restorePackageServer() error {
	service := packagesAPI()
	if s.memo.PackageServer == nil {
		return s.Remove(service)
	}
	if err := client.IgnoreAlreadyExists(s.Create(s.memo.PackageServer.DeepCopy())); err != nil {
		return err
	}
	// OLM takes only an APIService that is labelled as the CSV's, and deletes one whose CSV it has not seen.
	csv := s.memo.PackageServer.DeepCopy()
	if err := s.Poll(func() (bool, error) { err := s.Reread(csv); return csv.Status.Phase != "", err }); err != nil {
		return err
	}
	if err := s.change(service, func() { service.Labels = naming.Merge(service.Labels, naming.CSVOwner(csv).Labels()) }); err != nil {
		return err
	}
	return s.awaitPackages(false)
}

func (s *Swap) removeDavit() error {
	if service := packagesAPI(); s.Reread(service) == nil && s.leadsToDavit(service) {
		return fmt.Errorf("%s leads to Davit, and ConfigMap %s, which says how to restore OLM, is gone", service.Name, explain.Name(s.memoMap()))
	}
	objects, err := s.davitObjects()
	if err != nil {
		return err
	}
	// The pods first, so that nothing that is deleted is made again.
	deployment := &appsv1.Deployment{ObjectMeta: s.named(deploy.Name)}
	if err := s.API.Delete(s.Ctx, deployment, client.PropagationPolicy(metav1.DeletePropagationForeground)); client.IgnoreNotFound(err) != nil {
		return err
	}
	if err := s.AwaitGone(deployment); err != nil {
		return err
	}
	if err := s.unlabelNamespaces(); err != nil {
		return err
	}
	rest := []client.Object{&corev1.Secret{ObjectMeta: s.named(kube.OwnCertificate)}, &coordinationv1.Lease{ObjectMeta: s.named(kube.LeaseName)}}
	for _, object := range objects {
		rest = append(rest, object)
	}
	return s.Remove(append(rest, s.memoMap())...)
}
