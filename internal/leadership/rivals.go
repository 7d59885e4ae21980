package leadership

import (
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/access"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

func (e *Election) watchRivals() {
	look := func(client.Object) { e.update(func() {}) }
	e.OLMDeployments.Untyped().OnEach(look)
	e.OLMPods.Untyped().OnEach(look)
	e.ClusterRoleBindings.Untyped().OnEach(look)
	e.ClusterRoles.Untyped().OnEach(look)
	e.CSVs.OnEach(func(csv *kube.CSV) {
		if csv.Namespace == e.Namespace {
			look(csv)
		}
	})
}

// standsBy reports whether a part of OLM runs, and says so when that changes.
func (e *Election) standsBy() bool {
	rival := e.findRival()
	switch {
	case rival != nil && (e.rival == nil || e.rival.GetUID() != rival.GetUID()):
		const message = "Davit manages nothing while this part of OLM is here; run 'davit takeover'"
		klog.InfoS(message, "kind", e.KindOf(rival).Kind, "object", klog.KObj(rival))
		e.Event(rival, corev1.EventTypeWarning, "DavitStandsBy", message)
	case rival == nil && e.rival != nil:
		klog.InfoS("OLM has gone")
	}
	e.rival = rival
	e.StandingBy.Store(rival != nil)
	return rival != nil
}

func (e *Election) findRival() client.Object {
	// A Deployment counts while it is between pods.
	for _, deployment := range e.OLMDeployments.All() {
		if *deployment.Spec.Replicas > 0 && e.runsOLM(deployment.Namespace, deployment.Spec.Template.Spec) {
			return deployment
		}
	}
	for _, pod := range e.OLMPods.All() {
		if naming.LiveOLMPod(pod) && e.runsOLM(pod.Namespace, pod.Spec) {
			return pod
		}
	}
	// Davit would keep the packages API pointed at OLM's server.
	if csv := e.Original(e.Namespace, naming.PackageServer); csv != nil && csv.DeletionTimestamp == nil && csv.OwnsAPIService(naming.PackagesAPIService) {
		return csv
	}
	return nil
}

// runsOLM asks for OLM's rights too, or any tenant could stop Davit with a pod that looks like OLM's.
func (e *Election) runsOLM(namespace string, pod corev1.PodSpec) bool {
	managesAll := rbacv1.PolicyRule{Verbs: []string{"update"}, APIGroups: []string{v1alpha1.GroupName}, Resources: []string{"clusterserviceversions"}}
	return slices.ContainsFunc(pod.Containers, naming.RunsOLM) && access.Of(e.Cluster, kube.Key{Namespace: namespace, Name: pod.ServiceAccountName}, "", nil).Allow(managesAll)
}
