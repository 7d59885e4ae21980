package api_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

func name(t *T, release string) string { return t.NS + ".v" + release }

func app(t *T) *appsv1.Deployment { return &appsv1.Deployment{ObjectMeta: t.Meta("app")} }

func plans(t *T) []olm.InstallPlan {
	return List(t, &olm.InstallPlanList{}, client.InNamespace(t.NS)).Items
}

func originals(t *T) []string {
	return t.Names(&olm.ClusterServiceVersionList{}, client.InNamespace(t.NS), withoutCopies{})
}

type withoutCopies struct{}

func (withoutCopies) ApplyToList(options *client.ListOptions) {
	options.LabelSelector, _ = metav1.LabelSelectorAsSelector(&metav1.LabelSelector{
		MatchExpressions: []metav1.LabelSelectorRequirement{{Key: naming.CopiedFrom, Operator: metav1.LabelSelectorOpDoesNotExist}},
	})
}

func ownedBy(csv *CSV) client.MatchingLabels {
	return client.MatchingLabels{naming.OwnerName: naming.LabelValue(csv.Name), naming.OwnerNamespace: csv.Namespace}
}

func configMap(name string, data map[string]string) *corev1.ConfigMap {
	return &corev1.ConfigMap{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"}, ObjectMeta: Named(name), Data: data}
}

func clusterRole(name string, rules ...rbacv1.PolicyRule) *rbacv1.ClusterRole {
	return &rbacv1.ClusterRole{TypeMeta: metav1.TypeMeta{APIVersion: rbacv1.SchemeGroupVersion.String(), Kind: "ClusterRole"}, ObjectMeta: Named(name), Rules: rules}
}

func TestASubscriptionInstallsItsPackageAndItsDependency(test *testing.T) {
	t := beginWithGroup(test)
	crd, base := t.CRD(), t.NS+"-base"
	t.Catalog(t.Bundle(t.CSV("1.0.0", Requires(crd), Permits(Rule("pods")), ClusterPermits(Rule("nodes")))),
		publish.Bundle(base, NewCSV(base, "1.0.0", Owns(crd), Deploys("base")), crd))
	subscription := t.Subscribe(t.NS)

	t.Shows(subscription, "Ready", "Running", name(t, "1.0.0")+" is running (generation 1)")
	t.Expect(subscription.Status.State).To(BeEquivalentTo(olm.SubscriptionStateAtLatest))
	t.Expect(subscription.Status.InstalledCSV).To(Equal(name(t, "1.0.0")))
	t.Expect(t.Can(Account, "get", "", "pods", t.NS) && t.Can(Account, "get", "", "nodes", "")).To(BeTrue())

	plan := t.Plan(subscription, olm.InstallPlanPhaseComplete)
	t.Expect(plan.Spec.ClusterServiceVersionNames).To(ConsistOf(name(t, "1.0.0"), base+".v1.0.0"))
	t.Expect(plan.Status.Plan).To(HaveEach(HaveField("Status", olm.StepStatusCreated)))
	generated := &olm.Subscription{ObjectMeta: t.Meta(base + "-stable-catalog-" + t.NS)}
	t.Shows(generated, "Ready", "Running", base)
	t.Expect(generated.Status.InstallPlanRef.Name).To(Equal(plan.Name))
	t.Expect(plans(t)).To(HaveLen(1))
}

func TestAnUpgradeFollowsEachKindOfEdgeAndLeavesNothingOld(test *testing.T) {
	t := beginWithGroup(test)
	rights := func(csv *CSV) { Permits(Rule("pods"))(csv); ClusterPermits(Rule("nodes"))(csv) }
	t.Catalog(
		t.Bundle(t.CSV("1.0.0", rights, Deploys("old")), configMap("old", nil), clusterRole(t.NS+"-old"), configMap("kept", map[string]string{"dropped": "1"})),
		t.Bundle(t.CSV("1.1.0", rights, Replaces(name(t, "1.0.0"))), configMap("kept", map[string]string{"added": "1"})),
		t.Bundle(t.CSV("1.2.0", rights, Replaces(name(t, "1.1.0")))),
		t.Bundle(t.CSV("2.0.0", rights, Replaces(name(t, "1.1.0")), func(csv *CSV) { csv.Spec.Skips = []string{name(t, "1.2.0")} }), configMap("kept", map[string]string{"added": "2"})),
		t.Bundle(t.CSV("2.1.0", rights, Replaces(name(t, "2.0.0")))),
		t.Bundle(t.CSV("3.0.0", rights, Replaces(name(t, "2.1.0")), func(csv *CSV) { csv.Annotations = map[string]string{"olm.skipRange": ">=2.0.0 <3.0.0"} }),
			configMap("kept", map[string]string{"added": "3"})))
	subscription := t.Subscription(t.NS)
	subscription.Spec.StartingCSV = name(t, "1.0.0")
	t.Create(subscription)

	t.Shows(subscription, "Ready", "Running", name(t, "3.0.0"))
	var hops []string
	for _, plan := range plans(t) {
		hops = append(hops, plan.Spec.ClusterServiceVersionNames...)
	}
	t.Expect(hops).To(ConsistOf(name(t, "1.0.0"), name(t, "1.1.0"), name(t, "2.0.0"), name(t, "3.0.0")))
	t.Gone(&appsv1.Deployment{ObjectMeta: t.Meta("old")}, &corev1.ConfigMap{ObjectMeta: t.Meta("old")}, clusterRole(t.NS+"-old"))
	t.Expect(Get(t, &corev1.ConfigMap{ObjectMeta: t.Meta("kept")}).Data).To(Equal(map[string]string{"added": "3"}))
	t.Eventually(func() []string {
		return slices.Concat(originals(t), t.Names(&rbacv1.RoleList{}, client.InNamespace(t.NS)), t.Names(&rbacv1.RoleBindingList{}, client.InNamespace(t.NS)),
			t.Names(&rbacv1.ClusterRoleList{}, client.MatchingLabels{naming.OwnerNamespace: t.NS, naming.OwnerKind: naming.CSVKind}))
	}).Should(HaveEach(HavePrefix(name(t, "3.0.0"))))
}

func TestAManualPlanWaitsAndHoldsUpNoOtherSubscription(test *testing.T) {
	t := beginWithGroup(test)
	other := t.NS + "-other"
	t.Catalog(t.Bundle(t.CSV("1.0.0")), publish.Bundle(other, NewCSV(other, "1.0.0", Deploys("other"))))
	manual := t.Subscription(t.NS)
	manual.Spec.InstallPlanApproval = olm.ApprovalManual
	t.Create(manual)
	plan := t.Plan(manual, olm.InstallPlanPhaseRequiresApproval)

	t.Shows(t.Subscribe(other), "Ready", "Running", other)
	t.Shows(manual, "Ready", "RequiresApproval", plan.Name)
	t.Expect(originals(t)).To(ConsistOf(other + ".v1.0.0"))

	// What was reviewed is what is installed, though its tag has moved.
	t.Publish(t.Bundle(t.CSV("1.0.0", ClusterPermits(Rule("secrets")))), publish.Bundle(other, NewCSV(other, "1.0.0", Deploys("other"))))
	t.Edit(plan, func() { plan.Spec.Approved = true })
	t.Expect(t.Succeeds(name(t, "1.0.0")).Spec.InstallStrategy.StrategySpec.ClusterPermissions).To(BeEmpty())
}

func TestEachInstallModeGrantsRightsAndCopiesInItsTargetsAlone(test *testing.T) {
	test.Parallel()
	for mode, targeted := range map[string][3]bool{"own": {true, false, false}, "single": {false, true, false}, "multi": {true, true, false}, "all": {true, true, true}} {
		test.Run(mode, func(test *testing.T) {
			t := begin(test)
			namespaces := []string{t.NS, t.Namespace(nil), t.Namespace(nil)}
			var targets []string
			for i, namespace := range namespaces {
				if targeted[i] && mode != "all" {
					targets = append(targets, namespace)
				}
			}
			t.Group(targets...)
			t.Catalog(t.Bundle(t.CSV("1.0.0", Permits(Rule("pods")))))
			t.Subscribe(t.NS)
			csv := t.Succeeds(name(t, "1.0.0"))

			slices.Sort(targets)
			t.Expect(Get(t, app(t)).Spec.Template.Annotations).To(HaveKeyWithValue(operatorsv1.OperatorGroupTargetsAnnotationKey, strings.Join(targets, ",")))
			for i := 1; i < len(namespaces); i++ {
				t.Eventually(func() [2]bool {
					return [2]bool{t.Can(Account, "get", "", "pods", namespaces[i]), t.Exists(&CSV{ObjectMeta: t.In(namespaces[i]).Meta(csv.Name)})}
				}).Should(Equal([2]bool{targeted[i], targeted[i]}))
			}
		})
	}
}

func TestEditingConfigRollsTheDeploymentOnce(test *testing.T) {
	t := beginWithGroup(test)
	t.Catalog(t.Bundle(t.CSV("1.0.0", Permits(Rule("pods")))))
	subscription := t.Subscribe(t.NS)
	csv := t.Succeeds(name(t, "1.0.0"))
	deployment := app(t)
	deploymentWrites := func() []string {
		return slices.DeleteFunc(writes(t), func(write string) bool { return !strings.Contains(write, "deployments/") })
	}
	const edits = 50
	for i := 1; i <= edits; i++ {
		variable := corev1.EnvVar{Name: "ROUND", Value: fmt.Sprint(i)}
		t.Edit(subscription, func() {
			subscription.Spec.Config = &olm.SubscriptionConfig{Env: []corev1.EnvVar{variable}, Annotations: map[string]string{"a": "1", "b": "2"}}
		})
		t.Until(deployment, func(g Gomega) { g.Expect(deployment.Spec.Template.Spec.Containers[0].Env).To(ContainElement(variable)) })
		t.Until(deployment, func(g Gomega) {
			g.Expect(deployment.Annotations).To(HaveKeyWithValue("deployment.kubernetes.io/revision", fmt.Sprint(i+1)))
		})
		t.Reaches(csv, olm.CSVPhaseSucceeded)
	}
	t.Consistently(deploymentWrites).Should(HaveLen(1 + edits))
}

func TestEachMissingThingIsNamedAndPuttingItRightIsEnough(test *testing.T) {
	t := begin(test)
	subscription := t.Subscription(t.NS)
	subscription.Spec.Package, subscription.Spec.Channel = "absent", "absent"
	t.Create(subscription)
	t.Shows(subscription, "Ready", "OperatorGroupInvalid", "no operator group found")

	t.Group(t.NS)
	t.Shows(subscription, olm.SubscriptionResolutionFailed, "ConstraintsNotSatisfiable", "no operators found from catalog catalog in namespace "+t.NS)

	source := NewSource(t.Meta("catalog"), t.CatalogImage())
	t.Create(source)
	t.Shows(subscription, "Ready", "CatalogUnreadable", "the registry has no such image")
	t.Until(source, func(g Gomega) {
		g.Expect(source.Status.Message).To(Equal("pulling " + t.CatalogImage() + ": the registry has no such image"))
		g.Expect(source.Status.GRPCConnectionState.LastObservedState).To(Equal("TRANSIENT_FAILURE"))
	})

	good := t.Bundle(t.CSV("1.0.0"))
	listing := publish.Listing{Repository: "registry.example/" + t.NS}
	bundleImage, err := listing.Add(good)
	t.Must(err)
	files, err := listing.Files(publish.YAMLDocument, ".yaml", nil)
	t.Must(err)
	t.Must(t.Registry.CatalogFiles(t.Ctx, t.CatalogImage(), files))
	t.Shows(subscription, "Ready", "ResolutionFailed", "no operators found in package absent")

	t.Edit(subscription, func() { subscription.Spec.Package = t.NS })
	t.Shows(subscription, "Ready", "ResolutionFailed", "no operators found in channel absent")

	t.Edit(subscription, func() { subscription.Spec.Channel = publish.Channel })
	t.Shows(subscription, olm.SubscriptionBundleUnpackFailed, "BundleUnpackFailed", bundleImage+": the registry has no such image")

	t.Must(t.Registry.Bundle(t.Ctx, bundleImage, publish.Files{"manifests/csv.yaml": []byte("kind: [")}))
	t.Shows(subscription, "Ready", "BundleUnpackFailed", "manifests/csv.yaml")

	t.Must(t.Registry.Bundle(t.Ctx, bundleImage, good))
	t.Shows(subscription, "Ready", "Running", "is running")
	t.Expect(subscription.Status.Conditions).To(HaveLen(2), "only Ready and CatalogSourcesUnhealthy stay")
}

func TestANewSubscriptionAdoptsTheRunningOperator(test *testing.T) {
	t := beginWithGroup(test)
	t.Catalog(t.Bundle(t.CSV("1.0.0")))
	first := t.Subscribe(t.NS)
	csv := t.Succeeds(name(t, "1.0.0"))
	t.Delete(first)
	t.Shows(t.Subscribe(t.NS), "Ready", "Running", csv.Name)
	t.Expect(t.Succeeds(csv.Name).UID).To(Equal(csv.UID))
	t.Expect(Get(t, app(t)).Generation).To(BeEquivalentTo(1))
}

func TestADeletedCSVIsInstalledAgain(test *testing.T) {
	t := beginWithGroup(test)
	t.Catalog(t.Bundle(t.CSV("1.0.0", Permits(Rule("pods")))))
	subscription := t.Subscribe(t.NS)
	t.Shows(subscription, "Ready", "Running", "")
	t.Returns(t.Succeeds(name(t, "1.0.0")))
	t.Shows(subscription, "Ready", "Running", "")
}

func TestALongNameInstallsAndCleansUpAlone(test *testing.T) {
	t := beginWithGroup(test)
	long := func(suffix string) *CSV {
		return t.CSV("1.0.0-"+strings.Repeat("x", 70)+suffix, Deploys("app"+suffix), Admits(olm.ValidatingAdmissionWebhook, "v.example.com", t.APIGroup(), "widgets"))
	}
	first, second := long("a"), long("b")
	t.Create(first, second)
	t.Succeeds(first.Name)
	t.Succeeds(second.Name)
	t.Delete(first)
	t.Gone(first)
	t.Expect(validating(t, first)).To(BeEmpty())
	t.Expect(validating(t, second)).To(HaveLen(1))
}
