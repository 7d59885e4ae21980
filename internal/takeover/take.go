package takeover

import (
	"errors"
	"fmt"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	"k8s.io/kube-aggregator/pkg/apis/apiregistration/v1/helper"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"davit.dev/davit/deploy"
	"davit.dev/davit/internal/certs"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/live"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
)

const packagesPort = 5443

// Take gives the cluster to Davit, which stands by until OLM's package server has been deleted.
func (s *Swap) Take() error {
	return s.run(
		step{"Installing Davit", s.install},
		step{"Waiting for Davit to serve", s.awaitServing},
		step{"Holding upgrades", s.hold},
		step{"Stopping OLM's controllers", s.stopOLM},
		step{"Pointing the packages API at Davit", s.repoint},
		step{"Removing OLM's package server, catalog pods and Jobs", s.removeOLM},
		step{"Installing the admission policies for Subscriptions", s.installPolicies},
		step{"Releasing the Subscriptions that have no upgrade waiting", s.release},
	)
}

func (s *Swap) install() error {
	objects, err := s.davitObjects()
	if err != nil {
		return err
	}
	for _, object := range objects {
		if object.GetKind() != "Deployment" {
			if err := client.IgnoreAlreadyExists(s.Create(object)); err != nil {
				return err
			}
			continue
		}
		deployment := &appsv1.Deployment{}
		if err := runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, deployment); err != nil {
			return err
		}
		s.place(&deployment.Spec.Template.Spec)
		if object, err = render.Unstructured(deployment); err != nil {
			return err
		}
		// A second run may bring another image or other flags.
		if err := s.API.Apply(s.Ctx, client.ApplyConfigurationFromUnstructured(object), client.FieldOwner("davit-takeover"), client.ForceOwnership); err != nil {
			return err
		}
	}
	return nil
}

func (s *Swap) awaitServing() error {
	if err := s.awaitAvailable(&appsv1.Deployment{ObjectMeta: s.named(deploy.Name)}); err != nil {
		return err
	}
	if service := packagesAPI(); s.Reread(service) == nil && s.leadsToDavit(service) {
		return nil
	}
	// From the API server, through any network policy, as requests will come.
	return s.awaitAnswer(func() error {
		_, err := s.Core.Services(s.Namespace).ProxyGet("https", kube.OwnService, fmt.Sprint(packagesPort), live.PackagesPath, nil).DoRaw(s.Ctx)
		return err
	})
}

func (s *Swap) awaitAnswer(ask func() error) error {
	var last error
	if err := s.Poll(func() (bool, error) { last = ask(); return last == nil, nil }); err != nil {
		return errors.Join(err, last)
	}
	return nil
}

func packagesAPI() *registrationv1.APIService {
	return &registrationv1.APIService{ObjectMeta: metav1.ObjectMeta{Name: naming.PackagesAPIService}}
}

func (s *Swap) leadsToDavit(service *registrationv1.APIService) bool {
	return service.Spec.Service != nil && service.Spec.Service.Namespace == s.Namespace && service.Spec.Service.Name == kube.OwnService
}

func (s *Swap) stopOLM() error {
	replicas := map[string]int32{}
	for program, deployment := range s.Controllers {
		replicas[program] = max(*deployment.Spec.Replicas, s.memo.Replicas[program], 1)
	}
	if s.memo.Format, s.memo.Replicas = memoFormat, replicas; s.PackageServer != nil {
		s.memo.PackageServer = &kube.CSV{Spec: s.PackageServer.Spec, ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: naming.PackageServer, Labels: s.PackageServer.Labels}}
	}
	if err := s.remember(); err != nil {
		return err
	}
	if err := errors.Join(s.scale(naming.CatalogProgram, 0), s.scale(naming.OLMProgram, 0)); err != nil {
		return err
	}
	return s.Poll(func() (bool, error) {
		var pods corev1.PodList
		err := s.List(&pods, s.Namespace, naming.OLMControllers)
		return err == nil && !slices.ContainsFunc(pods.Items, func(pod corev1.Pod) bool { return naming.LiveOLMPod(&pod) }), err
	})
}

func (s *Swap) repoint() error {
	certificate := &corev1.Secret{ObjectMeta: s.named(kube.OwnCertificate)}
	if err := s.Reread(certificate); err != nil {
		return err
	}
	service := packagesAPI()
	if _, err := controllerutil.CreateOrPatch(s.Ctx, s.API, service, func() error {
		if service.UID == "" { // OLM ran without its package server.
			service.Spec = registrationv1.APIServiceSpec{Group: "packages.operators.coreos.com", Version: "v1", GroupPriorityMinimum: 2000, VersionPriority: 15}
		}
		// With these labels it would be deleted with OLM's package server.
		for label := range naming.CSVOwner(&metav1.ObjectMeta{}).Labels() {
			delete(service.Labels, label)
		}
		if !s.leadsToDavit(service) {
			service.Spec.Service = &registrationv1.ServiceReference{Namespace: s.Namespace, Name: kube.OwnService, Port: new(int32(packagesPort))}
			service.Spec.CABundle, service.Spec.InsecureSkipTLSVerify = certs.FromSecret(certificate).Bundle(), false
		}
		return nil
	}); err != nil {
		return err
	}
	return s.awaitPackages(true)
}

// awaitPackages waits until the packages API answers, from Davit or from elsewhere.
func (s *Swap) awaitPackages(fromDavit bool) error {
	return s.awaitAnswer(func() error {
		service := packagesAPI()
		if err := s.Reread(service); err != nil {
			return err
		}
		if s.leadsToDavit(service) != fromDavit || !helper.IsAPIServiceConditionTrue(service, registrationv1.Available) {
			return fmt.Errorf("APIService %s is not available from its new server", service.Name)
		}
		return s.Core.RESTClient().Get().AbsPath(live.PackagesPath, "namespaces", s.Namespace, "packagemanifests").Param("labelSelector", "davit.dev/none").Do(s.Ctx).Error()
	})
}

func (s *Swap) removeOLM() error {
	var pods corev1.PodList
	var jobs batchv1.JobList
	unpacking := naming.Managed + "=true,operatorframework.io/bundle-unpack-ref"
	if err := errors.Join(s.List(&pods, metav1.NamespaceAll, naming.CatalogLabel), s.List(&jobs, metav1.NamespaceAll, unpacking)); err != nil {
		return err
	}
	var gone []client.Object
	for i, pod := range pods.Items {
		// Users' own pods may have the label too.
		if owner := metav1.GetControllerOf(&pod); owner != nil && owner.Kind == v1alpha1.CatalogSourceKind {
			gone = append(gone, &pods.Items[i])
		}
	}
	for i := range jobs.Items {
		gone = append(gone, &jobs.Items[i])
	}
	if err := s.Remove(gone...); err != nil || s.PackageServer == nil {
		return err
	}
	// Its finalizer is Davit's first job.
	return s.RemoveAndWait(s.PackageServer)
}
