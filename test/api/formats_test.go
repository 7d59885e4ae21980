package api_test

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	. "davit.dev/davit/test/harness"
	"davit.dev/davit/test/swap"
	"davit.dev/davit/tools/publish"
)

// releasedFormats has a commit for each format in which a release of Davit has stored its state.
// Add a row with each new format, and never remove one.
var releasedFormats = []struct {
	format int
	commit string
}{
	{1, "9c82813d6f2e8aeeab5d4699f605d512ef8f3e41"},
}

func TestAClusterOfEachReleasedFormatCarriesOn(test *testing.T) {
	for _, released := range releasedFormats {
		test.Run(fmt.Sprint("format ", released.format), func(test *testing.T) {
			t := alone(test)
			upgradeFromEarlierDavit(t, buildEarlierDavit(t, released.commit))
		})
	}
}

// earlierAdopted are the packages of the recording, which the earlier Davit takes over from OLM.
var earlierAdopted = []string{swap.API, swap.Multi, swap.Manual, swap.Neighbour, swap.Scoped}

// earlierInstalls are the namespaces in which the earlier Davit has installed an operator.
type earlierInstalls struct {
	// manual has a plan that waits for approval, lossy one that would drop a value, and upgraded a way back.
	manual, lossy, upgraded *T
}

func (e earlierInstalls) all() []*T { return []*T{e.manual, e.lossy, e.upgraded} }

func upgradeFromEarlierDavit(t *T, earlier earlierDavit) {
	// The earlier Davit must not meet what the present one made for other tests.
	t.Eventually(func() []string { return t.Names(&olm.ClusterServiceVersionList{}) }).Should(BeEmpty())
	returnToPresent := earlier.serve(t)
	olmsPlan := takeOverWithEarlierDavit(t, earlier)
	installs := installUnderEarlierDavit(t)

	namespaces := slices.Clone(swap.Recorded)
	for _, in := range installs.all() {
		namespaces = append(namespaces, in.NS)
	}
	manual := installs.manual
	manualPlan := manual.Plan(manual.Subscription(manual.NS), olm.InstallPlanPhaseRequiresApproval)
	atRest(installs.upgraded, swap.Prefix)
	before, swapBefore := operatorFootprint(t, namespaces), swap.Footprint(t)

	returnToPresent()
	// Only an install's record says what its bundle shipped, so a repair proves that the record opens.
	for _, pkg := range earlierAdopted {
		t.Returns(clusterRole(pkg + "-reader"))
	}
	for _, in := range installs.all() {
		t.Returns(clusterRole(in.NS + "-reader"))
	}
	// A takeover that is run again reads its ConfigMap, and fails if it cannot.
	_, code := swap.Davit(t, "takeover", "--kubeconfig", plane.Kubeconfig, "--yes")
	t.Expect(code).To(BeZero())
	atRest(installs.upgraded, swap.Prefix)
	t.Expect(sets.List(operatorFootprint(t, namespaces).SymmetricDifference(before))).To(BeEmpty())

	finishEarlierManualPlan(manual, manualPlan)
	finishEarlierLossyPlan(installs.lossy)
	rollBackAndUninstallEarlier(installs.upgraded)
	// This approves OLM's plan, and repairs, upgrades, rolls back and uninstalls adopted operators.
	swap.CheckAfterTakeover(t, swapBefore, olmsPlan)
}

func earlierRelease(t *T, version string, fields ...string) publish.Files {
	crd, reader := NewCRD(t.APIGroup(), fields, "v1"), clusterRole(t.NS+"-reader", Rule("services"))
	csv := t.CSV(version, Owns(crd), Permits(Rule("pods")), ClusterPermits(Rule("nodes")), validates(t))
	if version != "1.0.0" {
		csv.Spec.Replaces = name(t, "1.0.0")
	}
	binding := &rbacv1.ClusterRoleBinding{
		TypeMeta: reader.TypeMeta, ObjectMeta: Named(reader.Name),
		RoleRef:  rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: reader.Kind, Name: reader.Name},
		Subjects: []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: t.NS, Name: Account}},
	}
	binding.Kind = "ClusterRoleBinding"
	settings := configMap("settings", map[string]string{"edited": version, "kept": version})
	return t.Bundle(csv, crd, reader, binding, settings)
}

func installUnderEarlierDavit(t *T) earlierInstalls {
	installs := earlierInstalls{manual: t, lossy: t.In(t.Namespace(nil)), upgraded: t.In(t.Namespace(nil))}
	for _, in := range installs.all() {
		in.Group(in.NS)
		fields := []string{"colour", "size"}
		if in == installs.lossy {
			fields = []string{"size"}
		}
		in.Catalog(earlierRelease(in, "1.0.0", "colour"), earlierRelease(in, "2.0.0", fields...))
		in.Subscribe(in.NS, "davit.dev/version", "1.0.0", "davit.dev/on-delete", "uninstall")
	}
	for _, in := range installs.all() {
		subscription, edited := in.Subscription(in.NS), &corev1.ConfigMap{ObjectMeta: in.Meta("settings")}
		in.Ready(subscription, "Running", name(in, "1.0.0"))
		storeWidget(in)
		in.Edit(edited, func() { edited.Data["edited"] = "mine" })
		in.Edit(subscription, func() {
			delete(subscription.Annotations, "davit.dev/version")
			if in == installs.manual {
				subscription.Spec.InstallPlanApproval = olm.ApprovalManual
			}
		})
	}
	manual, lossy, upgraded := installs.manual, installs.lossy, installs.upgraded
	t.Ready(manual.Subscription(manual.NS), "RequiresApproval", "")
	question := lossy.Plan(lossy.Subscription(lossy.NS), olm.InstallPlanPhaseRequiresApproval)
	t.Until(question, func(g Gomega) { g.Expect(question.Status.Message).To(ContainSubstring("spec.colour")) })
	t.Ready(upgraded.Subscription(upgraded.NS), "Running", name(upgraded, "2.0.0"))
	// Going back must work from the record alone.
	upgraded.Publish(earlierRelease(upgraded, "2.0.0", "colour", "size"))
	t.Must(t.Registry.Remove(t.Ctx, fmt.Sprintf("registry.example/%[1]s/%[1]s-bundle:1.0.0", upgraded.NS)))
	return installs
}

// takeOverWithEarlierDavit replays what OLM made, and returns the name of OLM's plan that waits.
func takeOverWithEarlierDavit(t *T, earlier earlierDavit) string {
	home := t.In("olm")
	controllers := []client.Object{
		olmController(home, "olm-operator", "olm"), olmController(home, "catalog-operator", "catalog"),
	}
	t.Create(controllers...)
	t.Eventually(scrape("/metrics")).Should(ContainSubstring("davit_standing_by 1"))
	recording, err := os.ReadFile("testdata/olm-state.jsonl")
	t.Must(err)
	source := swap.Source(swap.BeforeTakeover)
	made := append(slices.Clone(controllers), source,
		&appsv1.Deployment{ObjectMeta: home.Meta("davit")}, &corev1.ConfigMap{ObjectMeta: home.Meta("davit-takeover")})
	for _, object := range slices.Backward(swap.Replay(t, recording)) {
		made = append(made, object)
	}
	// The recording's names are fixed, so they must be free again for the next test.
	t.Cleanup(func() {
		for _, object := range made {
			t.Must(client.IgnoreNotFound(t.Client.Delete(t.Ctx, object)))
		}
		t.Gone(made...)
	})
	for _, stage := range []swap.Stage{swap.BeforeTakeover, swap.AfterTakeover} {
		t.Must(t.Registry.Catalog(t.Ctx, stage.Image(), stage.Bundles()...))
	}
	t.Create(source)
	for _, namespace := range swap.Recorded {
		for _, deployment := range List(t, &appsv1.DeploymentList{}, client.InNamespace(namespace)).Items {
			t.Until(&deployment, func(g Gomega) { g.Expect(deployment.Status.AvailableReplicas).To(BeEquivalentTo(1)) })
		}
	}
	waiting := t.In(swap.Manual).Plan(swap.Subscription(swap.Manual), olm.InstallPlanPhaseRequiresApproval)

	earlier.run(t, "takeover", "--kubeconfig", plane.Kubeconfig, "--yes")
	for _, pkg := range []string{swap.API, swap.Multi, swap.Neighbour, swap.Scoped} {
		t.Ready(swap.Subscription(pkg), "Running", pkg+".v1.0.0")
	}
	t.Ready(swap.Subscription(swap.Manual), "RequiresApproval", waiting.Name)
	// Otherwise the present Davit could adopt the operators itself, and their records would prove nothing.
	for _, pkg := range earlierAdopted {
		t.Eventually(func() []corev1.ConfigMap {
			return List(t, &corev1.ConfigMapList{}, client.InNamespace("olm")).Items
		}).Should(ContainElement(HaveField("Data", ContainElement(ContainSubstring(pkg+".v1.0.0")))))
	}
	return waiting.Name
}

// operatorFootprint has a line for each pod, Deployment, certificate and right in the namespaces.
func operatorFootprint(t *T, namespaces []string) sets.Set[string] {
	lines := sets.New[string]()
	for _, namespace := range namespaces {
		in := client.InNamespace(namespace)
		for _, pod := range List(t, &corev1.PodList{}, in).Items {
			lines.Insert(fmt.Sprintln("Pod", namespace, pod.Name, pod.UID))
		}
		for _, deployment := range List(t, &appsv1.DeploymentList{}, in).Items {
			lines.Insert(fmt.Sprintln("Deployment", namespace, deployment.Name, deployment.UID, deployment.Generation))
		}
		for _, secret := range List(t, &corev1.SecretList{}, in).Items {
			lines.Insert(fmt.Sprintf("Secret %s %s %x", namespace, secret.Name, sha256.Sum256(secret.Data["tls.crt"])))
		}
	}
	for _, right := range rightsHeldIn(t, namespaces...) {
		lines.Insert(right.String())
	}
	return lines
}

func expectEarlierEdit(t *T, version string) {
	t.Helper()
	settings := Get(t, &corev1.ConfigMap{ObjectMeta: t.Meta("settings")})
	t.Expect(settings.Data).To(Equal(map[string]string{"edited": "mine", "kept": version}))
}

func expectEarlierWidget(t *T) {
	t.Helper()
	t.Expect(Get(t, t.Widget("v1", "stored", "")).Object["spec"]).To(HaveKeyWithValue("colour", "red"))
}

func finishEarlierManualPlan(t *T, plan *olm.InstallPlan) {
	t.Expect(originals(t)).To(ConsistOf(name(t, "1.0.0")))
	t.Edit(plan, func() { plan.Spec.Approved = true })
	t.Ready(t.Subscription(t.NS), "Running", name(t, "2.0.0"))
	expectEarlierEdit(t, "2.0.0")
	expectEarlierWidget(t)
	refusal := t.Client.Create(t.Ctx, t.Widget("v1", "refused", "mauve"))
	t.Expect(refusal).To(MatchError(ContainSubstring("may be mauve")))
}

func finishEarlierLossyPlan(t *T) {
	plan := t.Plan(t.Subscription(t.NS), olm.InstallPlanPhaseRequiresApproval)
	t.Expect(plan.Status.Message).To(ContainSubstring("spec.colour"))
	expectEarlierWidget(t)
	saved := filepath.Join(t.TempDir(), "saved.json")
	_, code := swap.Davit(t, "approve", t.NS, "--allow-data-loss", "--save-to", saved,
		"--namespace", t.NS, "--kubeconfig", plane.Kubeconfig)
	t.Expect(code).To(BeZero())
	t.Expect(os.ReadFile(saved)).To(ContainSubstring(`"red"`))
	t.Ready(t.Subscription(t.NS), "Running", name(t, "2.0.0"))
	expectEarlierEdit(t, "2.0.0")
}

func rollBackAndUninstallEarlier(t *T) {
	subscription := t.Subscription(t.NS)
	t.Shows(subscription, "RollbackAvailable", "LastHealthyVersion", "1.0.0")
	_, code := swap.Davit(t, "rollback", t.NS, "--namespace", t.NS, "--kubeconfig", plane.Kubeconfig)
	t.Expect(code).To(BeZero())
	t.Ready(subscription, "Running", name(t, "1.0.0")+" is running")
	expectEarlierEdit(t, "1.0.0")

	t.Delete(subscription)
	t.Gone(subscription, app(t), &corev1.ConfigMap{ObjectMeta: t.Meta("settings")},
		clusterRole(t.NS+"-reader"), &rbacv1.ClusterRoleBinding{ObjectMeta: Named(t.NS + "-reader")})
	expectEarlierWidget(t)
}
