package api_test

import (
	"os"
	"slices"
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/settings"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/test/swap"
)

// olmController looks like one of OLM's two. Only in Davit's namespace does its account have OLM's rights.
func olmController(t *T, name, program string) *appsv1.Deployment {
	deployment := &appsv1.Deployment{ObjectMeta: t.Meta(name), Spec: DeploymentSpec(name)}
	deployment.Labels = deployment.Spec.Template.Labels
	pod := &deployment.Spec.Template.Spec
	pod.ServiceAccountName, pod.Containers[0].Command, pod.Containers[0].Args = "davit", []string{"/bin/" + program}, []string{"-namespace", "olm"}
	pod.SecurityContext = &corev1.PodSecurityContext{RunAsNonRoot: new(true), SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault}}
	pod.Containers[0].SecurityContext = &corev1.SecurityContext{AllowPrivilegeEscalation: new(false), Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}}}
	return deployment
}

// The recording is what OLM v0.46 made of the operators of test/swap, whose own test writes it.
func TestATakeoverOfWhatOLMLeftRestartsNothingAndUpgradesNothing(test *testing.T) {
	t := alone(test)
	imitation := olmController(t, "olm-operator", "olm")
	t.Create(imitation)
	t.Group(t.NS)
	t.Install("1.0.0")
	t.Delete(imitation)

	home := t.In("olm")
	controllers := []*appsv1.Deployment{olmController(home, "olm-operator", "olm"), olmController(home, "catalog-operator", "catalog")}
	controllers[0].Annotations = map[string]string{"argocd.argoproj.io/tracking-id": "olm"}
	t.Create(controllers[0], controllers[1])
	t.Eventually(scrape("/metrics")).Should(ContainSubstring("davit_standing_by 1"))
	recording, err := os.ReadFile("testdata/olm-state.jsonl")
	t.Must(err)
	objects, source := swap.Replay(t, recording), swap.Source(swap.BeforeTakeover)
	t.Cleanup(func() {
		leftovers := []client.Object{source, controllers[0], controllers[1], &appsv1.Deployment{ObjectMeta: home.Meta("davit")}, &corev1.ConfigMap{ObjectMeta: home.Meta("davit-takeover")}}
		for _, object := range slices.Backward(objects) {
			leftovers = append(leftovers, object)
		}
		for _, object := range leftovers {
			t.Must(client.IgnoreNotFound(t.Client.Delete(t.Ctx, object)))
		}
		t.Gone(source)
	})
	for _, stage := range []swap.Stage{swap.BeforeTakeover, swap.AfterTakeover} {
		t.Must(t.Registry.Catalog(t.Ctx, stage.Image(), stage.Bundles()...))
	}
	t.Create(source)
	for _, object := range objects {
		if deployment := (&appsv1.Deployment{ObjectMeta: t.In(object.GetNamespace()).Meta(object.GetName())}); object.GetKind() == "Deployment" {
			t.Until(deployment, func(g Gomega) { g.Expect(deployment.Status.AvailableReplicas).To(BeEquivalentTo(1)) })
		}
	}
	// An administrator's cut must not be undone.
	cut := &rbacv1.ClusterRole{ObjectMeta: Named(swap.Neighbour + "-reader")}
	t.Edit(cut, func() { cut.Rules = nil })
	before := swap.Footprint(t)
	waiting := t.In(swap.Manual).Plan(swap.Subscription(swap.Manual), olm.InstallPlanPhaseRequiresApproval)
	t.Expect(Get(t, source).Status.GRPCConnectionState).To(BeNil(), "Davit stands by")

	report, _ := swap.Davit(t, "doctor", "--kubeconfig", plane.Kubeconfig)
	t.Expect(report).To(ContainSubstring("it runs OLM, and Davit manages nothing meanwhile"))

	take := []string{"takeover", "--kubeconfig", plane.Kubeconfig, "--yes"}
	report, code := swap.Davit(t, take...)
	t.Expect(code).To(Equal(3))
	t.Expect(report).To(ContainSubstring("Argo CD would bring olm/olm-operator back"))
	t.Edit(controllers[0], func() { delete(controllers[0].Annotations, "argocd.argoproj.io/tracking-id") })
	report, code = swap.Davit(t, append(take, "--dry-run")...)
	t.Expect(code).To(BeZero())
	t.Expect(report).To(ContainSubstring("made them wait: " + swap.Manual + "/" + swap.Neighbour + "\n"))
	t.Expect(*Get(t, controllers[0]).Spec.Replicas).To(BeEquivalentTo(1))
	for range 2 {
		_, code = swap.Davit(t, take...)
		t.Expect(code).To(BeZero())
	}
	swap.CheckAfterTakeover(t, before, waiting.Name)
}

func TestATakeoverHoldsAnUpgradeThatOLMHadNotPlanned(test *testing.T) {
	t := alone(test)
	t.Group(t.NS)
	bundles := chain(t, "1.0.0", "2.0.0")
	t.Catalog(bundles[0])
	subscription := t.Subscribe(t.NS)
	t.Ready(subscription, settings.Running, "")
	home := t.In("olm")
	parts := []client.Object{olmController(home, "olm-operator", "olm"), olmController(home, "catalog-operator", "catalog")}
	t.Create(parts...)
	defer t.Delete(append(parts, &appsv1.Deployment{ObjectMeta: home.Meta("davit")}, &corev1.ConfigMap{ObjectMeta: home.Meta("davit-takeover")})...)
	t.Eventually(scrape("/metrics")).Should(ContainSubstring("davit_standing_by 1"))
	t.Publish(bundles...)
	manifest := t.FromYAML(`{apiVersion: packages.operators.coreos.com/v1, kind: PackageManifest, metadata: {name: ` + t.NS + `}}`)
	t.Until(manifest, func(g Gomega) {
		g.Expect(manifest.Object["status"]).To(HaveKeyWithValue("channels", ConsistOf(HaveKeyWithValue("currentCSV", name(t, "2.0.0")))))
	})

	report, code := swap.Davit(t, "takeover", "--kubeconfig", plane.Kubeconfig, "--yes")
	t.Expect(code).To(BeZero())
	t.Expect(report).To(ContainSubstring(t.NS + "/" + t.NS + " keeps davit.dev/hold"))
	t.Ready(subscription, settings.RequiresApproval, "")
}
