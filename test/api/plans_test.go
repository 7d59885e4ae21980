package api_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

// upgradeWithWidget installs 1.0.0, stores a red Widget, and publishes 2.0.0 with another CRD.
func upgradeWithWidget(t *T, next *extensionsv1.CustomResourceDefinition, options ...Option) *olm.Subscription {
	t.Helper()
	first := t.Bundle(t.CSV("1.0.0", Owns(t.CRD())), t.CRD())
	t.Catalog(first)
	subscription := t.Subscribe(t.NS)
	t.Shows(subscription, "Ready", "Running", "")
	storeWidget(t)
	t.Publish(first, t.Bundle(t.CSV("2.0.0", append(options, Owns(next), Replaces(name(t, "1.0.0")))...), next))
	return subscription
}

func TestARefusedUpgradeChangesNothing(test *testing.T) {
	test.Parallel()
	for cause, spoil := range map[string]func(*extensionsv1.CustomResourceDefinition, *CSV){
		"too restrictive: Widget": func(crd *extensionsv1.CustomResourceDefinition, _ *CSV) {
			crd.Spec.Versions[0].Schema.OpenAPIV3Schema.Properties["spec"].Properties["colour"] = extensionsv1.JSONSchemaProps{Type: "integer"}
		},
		"writing Deployment app": func(_ *extensionsv1.CustomResourceDefinition, csv *CSV) { Spec(csv).Template.Labels = nil },
	} {
		test.Run(cause, func(test *testing.T) {
			t := beginWithGroup(test)
			next := NewCRD(t.APIGroup(), []string{"colour", "size"}, "v1")
			subscription := upgradeWithWidget(t, next, func(csv *CSV) { spoil(next, csv) })
			t.Shows(subscription, "Ready", "InstallPlanFailed", cause)
			t.Expect(originals(t)).To(ConsistOf(name(t, "1.0.0")))
			t.Expect(History(t.Succeeds(name(t, "1.0.0")))).NotTo(ContainElement(HavePrefix("Failed")))
			t.Expect(Get(t, t.CRD()).Generation).To(BeEquivalentTo(1))
		})
	}
}

func TestAnUpgradeMayStopServingTheOldVersionAndChangeASelector(test *testing.T) {
	t := beginWithGroup(test)
	next := t.CRD("v2", "v1")
	next.Spec.Versions[1].Served = false
	next.Spec.Versions[0], next.Spec.Versions[1] = next.Spec.Versions[1], next.Spec.Versions[0]
	subscription := upgradeWithWidget(t, next, func(csv *CSV) { *Spec(csv) = DeploymentSpec("renamed") })
	t.Shows(subscription, "Ready", "Running", name(t, "2.0.0"))
	t.Expect(Get(t, app(t)).Spec.Selector.MatchLabels).To(HaveKeyWithValue("app", "renamed"))
}

func TestInstallsInTwoNamespacesShareClusterObjects(test *testing.T) {
	t := beginWithGroup(test)
	other := t.In(t.Namespace(nil))
	other.Group(other.NS)
	bundle := func(in *T, release string, fields ...string) publish.Files {
		crd := NewCRD(t.APIGroup(), fields, "v1")
		return t.Bundle(t.CSV(release, Owns(crd)), crd, clusterRole(t.NS), t.FromYAML(`{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding,
			metadata: {name: `+t.NS+`}, roleRef: {kind: ClusterRole, name: `+t.NS+`}, subjects: [{kind: ServiceAccount, name: a, namespace: `+in.NS+`}], stray: true}`).Object)
	}
	t.Catalog(bundle(t, "1.1.0", "colour", "size"))
	other.Catalog(bundle(other, "1.0.0", "colour"))
	newer := t.Subscribe(t.NS)
	t.Shows(newer, "Ready", "Running", "")
	older := other.Subscribe(t.NS)
	other.Shows(older, "Ready", "Running", "")

	t.Expect(Get(t, t.CRD()).Spec.Versions[0].Schema.OpenAPIV3Schema.Properties["spec"].Properties).To(HaveKey("size"))
	binding := Get(t, &rbacv1.ClusterRoleBinding{ObjectMeta: Named(t.NS)})
	t.Expect(binding.Subjects).To(HaveLen(2))

	t.Delete(newer, t.Succeeds(name(t, "1.1.0")))
	t.Until(binding, func(g Gomega) { g.Expect(binding.Subjects).To(ConsistOf(HaveField("Namespace", other.NS))) })
	t.Delete(older, other.Succeeds(name(t, "1.0.0")))
	t.Gone(binding, clusterRole(t.NS))
	t.Expect(t.Exists(t.CRD())).To(BeTrue())
}

func TestWhatWasThereBeforeAPlanOutlivesTheOperator(test *testing.T) {
	t := beginWithGroup(test)
	account := &corev1.ServiceAccount{ObjectMeta: t.Meta(Account), ImagePullSecrets: []corev1.LocalObjectReference{{Name: "pull"}}}
	t.Create(account, clusterRole(t.NS, Rule("pods")))
	t.Catalog(t.Bundle(t.CSV("1.0.0", Permits(Rule("pods"))), clusterRole(t.NS, Rule("pods"))))
	subscription := t.Subscribe(t.NS)
	csv := t.Succeeds(name(t, "1.0.0"))
	t.Delete(subscription, csv)
	t.Gone(csv, app(t))
	t.Expect(Get(t, account).ImagePullSecrets).To(HaveLen(1))
	t.Expect(account.OwnerReferences).To(BeEmpty())
	t.Expect(t.Exists(clusterRole(t.NS))).To(BeTrue())
}

func TestAPlanWaitsForAKindThatTheClusterLacks(test *testing.T) {
	t := beginWithGroup(test)
	t.Catalog(t.Bundle(t.CSV("1.0.0"), t.FromYAML(`{apiVersion: `+t.APIGroup()+`/v1, kind: PodMonitor, metadata: {name: monitor}}`).Object))
	subscription := t.Subscribe(t.NS)
	t.Shows(subscription, "Ready", "InstallPlanBlocked", "api-server resource not found installing PodMonitor monitor")
	t.Expect(originals(t)).To(BeEmpty())
	t.Create(OpenCRD(t.APIGroup(), "PodMonitor", "podmonitors", extensionsv1.NamespaceScoped))
	t.Shows(subscription, "Ready", "Running", "")
}

func TestAPlanWithAnUninstallableKindFailsAndACorrectedReleaseFollows(test *testing.T) {
	t := beginWithGroup(test)
	broken := t.Bundle(t.CSV("1.0.0"), t.FromYAML(`{apiVersion: v1, kind: Pod, metadata: {name: stray}}`).Object)
	t.Catalog(broken)
	subscription := t.Subscribe(t.NS)
	t.Shows(subscription, "Ready", "InstallPlanFailed", "a bundle cannot install Pod stray")
	t.Publish(broken, t.Bundle(t.CSV("1.0.1", Replaces(name(t, "1.0.0")))))
	t.Shows(subscription, "Ready", "Running", name(t, "1.0.1"))
}

func TestOnlyAPlansOwnRolesReachTheTargets(test *testing.T) {
	t := begin(test)
	t.Group()
	t.Catalog(t.Bundle(t.CSV("1.0.0", Permits(Rule("pods")))))
	t.Subscribe(t.NS)
	csv := t.Succeeds(name(t, "1.0.0"))
	t.Expect(t.Can(Account, "get", "", "pods", "default")).To(BeTrue())

	grant(t, csv, "smuggled", Rule("secrets"))
	t.Edit(csv, func() { Permits(Rule("secrets"))(csv) })
	t.Until(csv, func(g Gomega) { g.Expect(csv.Status.RequirementStatus[0].Dependents).To(HaveLen(2)) })
	t.Consistently(func() bool { return t.Can(Account, "get", "", "secrets", "default") }).Should(BeFalse())
}

func TestAConfigMapCatalogInstalls(test *testing.T) {
	t := beginWithGroup(test)
	list := func(items ...any) string { return string(naming.JSON(items)) }
	data := func(head string, csvs ...any) map[string]string {
		return map[string]string{
			"customResourceDefinitions": list(t.CRD()), "clusterServiceVersions": list(csvs...),
			"packages": "- packageName: " + t.NS + "\n  channels: [{name: stable, currentCSV: " + name(t, head) + "}]",
		}
	}
	first := t.CSV("1.0.0", Owns(t.CRD()))
	content := &corev1.ConfigMap{ObjectMeta: t.Meta("content"), Data: data("1.0.0", first)}
	t.Create(content, &olm.CatalogSource{ObjectMeta: t.Meta("catalog"), Spec: olm.CatalogSourceSpec{SourceType: olm.SourceTypeConfigmap, ConfigMap: "content"}})
	subscription := t.Subscribe(t.NS)
	t.Shows(subscription, "Ready", "Running", name(t, "1.0.0"))
	t.Edit(content, func() { content.Data = data("2.0.0", first, t.CSV("2.0.0", Owns(t.CRD()), Replaces(first.Name))) })
	t.Shows(subscription, "Ready", "Running", name(t, "2.0.0"))

	source := Get(t, &olm.CatalogSource{ObjectMeta: t.Meta("catalog")})
	t.Must(t.Client.Delete(t.Ctx, source, client.PropagationPolicy(metav1.DeletePropagationOrphan)))
	t.Gone(source)
	t.Consistently(func() bool { return t.Exists(content) }).Should(BeTrue())
	source = &olm.CatalogSource{ObjectMeta: t.Meta("again"), Spec: source.Spec}
	t.Create(source)
	t.Until(source, func(g Gomega) { g.Expect(source.Status.ConfigMapResource).NotTo(BeNil()) })
	t.Delete(source)
	t.Gone(content)
}

func TestPackageManifestsShowANamespacesCatalogs(test *testing.T) {
	t := begin(test)
	source := t.Catalog(t.Bundle(t.CSV("1.0.0")), t.Bundle(t.CSV("2.0.0", Replaces(name(t, "1.0.0")))))
	manifest := t.FromYAML(`{apiVersion: packages.operators.coreos.com/v1, kind: PackageManifest, metadata: {name: ` + t.NS + `}}`)
	t.Until(manifest)
	t.Expect(manifest.GetLabels()).To(HaveKeyWithValue("catalog", "catalog"))
	t.Expect(manifest.Object["status"]).To(HaveKeyWithValue("channels", ConsistOf(And(
		HaveKeyWithValue("currentCSV", name(t, "2.0.0")), HaveKeyWithValue("entries", HaveLen(2))))))

	elsewhere := manifest.DeepCopy()
	elsewhere.SetNamespace("default")
	t.Expect(t.Exists(elsewhere)).To(BeFalse())
	t.Delete(source)
	t.Gone(manifest)
}

func TestEditsToABundlesConfigMapSurviveAnUpgrade(test *testing.T) {
	t := beginWithGroup(test)
	first := t.Bundle(t.CSV("1.0.0"), configMap("settings", map[string]string{"edited": "1", "untouched": "1", "dropped": "1"}))
	t.Catalog(first)
	t.Shows(t.Subscribe(t.NS), "Ready", "Running", "")
	settings := &corev1.ConfigMap{ObjectMeta: t.Meta("settings")}
	t.Edit(settings, func() { settings.Data["edited"], settings.Data["own"] = "mine", "mine" })
	t.Publish(first, t.Bundle(t.CSV("2.0.0", Replaces(name(t, "1.0.0"))), configMap("settings", map[string]string{"edited": "2", "untouched": "2", "added": "2"})))
	t.Succeeds(name(t, "2.0.0"))
	t.Expect(Get(t, settings).Data).To(Equal(map[string]string{"edited": "mine", "own": "mine", "untouched": "2", "added": "2"}))
}

func TestAPlanWrittenByHandRunsWithTheGroupsRights(test *testing.T) {
	t := begin(test)
	plan := &olm.InstallPlan{ObjectMeta: t.Meta("by-hand"), Spec: olm.InstallPlanSpec{Approval: olm.ApprovalAutomatic, Approved: true, ClusterServiceVersionNames: []string{}}}
	t.Create(plan, &corev1.ServiceAccount{ObjectMeta: t.Meta("installer")})
	t.EditStatus(plan, func() {
		plan.Status = olm.InstallPlanStatus{Phase: olm.InstallPlanPhaseInstalling, CatalogSources: []string{}, Plan: []*olm.Step{{
			Status: olm.StepStatusUnknown, Resource: olm.StepResource{Version: "v1", Kind: "ConfigMap", Name: "made", Manifest: "metadata: {name: made}"},
		}}}
	})
	says := func(message string) {
		t.Helper()
		t.Until(plan, func(g Gomega) { g.Expect(plan.Status.Message).To(ContainSubstring(message)) })
	}
	says("no operator group found that is managing this namespace")
	t.Create(&operatorsv1.OperatorGroup{ObjectMeta: t.Meta("group"), Spec: operatorsv1.OperatorGroupSpec{ServiceAccountName: "installer"}})
	says(`cannot create resource "configmaps"`)
	grantEverywhere(t, "installer", rbacv1.PolicyRule{Verbs: []string{"create"}, APIGroups: []string{""}, Resources: []string{"configmaps"}})
	t.Until(plan, func(g Gomega) { g.Expect(plan.Status.Phase).To(Equal(olm.InstallPlanPhaseComplete)) })
	t.Expect(t.Exists(&corev1.ConfigMap{ObjectMeta: t.Meta("made")})).To(BeTrue())
}

func TestAPlanWrittenByHandWaitsAMinuteForTheOwnerThatItNames(test *testing.T) {
	t := beginWithGroup(test)
	write := func(title, owner string, began time.Time) *olm.InstallPlan {
		plan := &olm.InstallPlan{ObjectMeta: t.Meta(title), Spec: olm.InstallPlanSpec{Approval: olm.ApprovalAutomatic, Approved: true, ClusterServiceVersionNames: []string{}}}
		t.Create(plan)
		t.EditStatus(plan, func() {
			plan.Status = olm.InstallPlanStatus{Phase: olm.InstallPlanPhaseInstalling, StartTime: &metav1.Time{Time: began}, CatalogSources: []string{}, Plan: []*olm.Step{{
				Status: olm.StepStatusUnknown, Resource: olm.StepResource{Version: "v1", Kind: "ConfigMap", Name: title,
					Manifest: "metadata: {name: " + title + ", ownerReferences: [{kind: ClusterServiceVersion, name: " + owner + "}]}"},
			}}}
		})
		t.Until(plan, func(g Gomega) { g.Expect(plan.Status.Message).To(ContainSubstring(owner + ", which does not exist")) })
		return plan
	}
	t.Expect(write("late", "never", time.Now().Add(-time.Hour)).Status.Phase).To(Equal(olm.InstallPlanPhaseFailed))
	write("early", name(t, "1.0.0"), time.Now().Add(time.Hour))
	csv := t.Install("1.0.0")
	t.Expect(Await(t, &corev1.ConfigMap{ObjectMeta: t.Meta("early")}).OwnerReferences).To(ConsistOf(HaveField("UID", csv.UID)))
}

func TestALongRunOfUpgradesWithALargeBundleKeepsFivePlans(test *testing.T) {
	t := beginWithGroup(test)
	var bundles []publish.Files
	for i := range 7 {
		bundles = append(bundles, t.Bundle(t.CSV(fmt.Sprintf("1.%d.0", i), Replaces(name(t, fmt.Sprintf("1.%d.0", i-1))))))
	}
	large := map[string]string{"text": strings.Repeat("x", 800<<10)}
	bundles[0] = t.Bundle(t.CSV("1.0.0"), configMap("a", large), configMap("b", large))
	t.Catalog(bundles...)
	subscription := t.Subscription(t.NS)
	subscription.Spec.StartingCSV = name(t, "1.0.0")
	t.Create(subscription)
	t.Shows(subscription, "Ready", "Running", name(t, "1.6.0"))
	t.Expect(plans(t)).To(And(HaveLen(5), HaveEach(HaveField("Spec.Generation", BeNumerically(">", 2)))))
}

func TestAFailedReleaseIsUpgradedUnderFailForward(test *testing.T) {
	t := begin(test)
	t.Create(&operatorsv1.OperatorGroup{ObjectMeta: t.Meta("group"), Spec: operatorsv1.OperatorGroupSpec{
		TargetNamespaces: []string{t.NS}, UpgradeStrategy: operatorsv1.UpgradeStrategyUnsafeFailForward,
	}})
	t.Catalog(t.Bundle(t.CSV("1.0.0")),
		t.Bundle(t.CSV("2.0.0", Replaces(name(t, "1.0.0")), fails)),
		t.Bundle(t.CSV("3.0.0", Replaces(name(t, "2.0.0")))))
	subscription := t.Subscription(t.NS)
	subscription.Spec.StartingCSV = name(t, "1.0.0")
	t.Create(subscription)
	t.Shows(subscription, "Ready", "Running", name(t, "3.0.0"))
	t.Eventually(func() []string { return originals(t) }).Should(ConsistOf(name(t, "3.0.0")))
}

func TestACRDThatCannotBeEstablishedIsNamed(test *testing.T) {
	t := beginWithGroup(test)
	rival := OpenCRD(t.APIGroup(), "Widget", "rivals", extensionsv1.NamespaceScoped)
	t.Create(rival)
	t.Until(rival, func(g Gomega) { g.Expect(rival.Status.AcceptedNames.Kind).To(Equal("Widget")) })
	t.Catalog(t.Bundle(t.CSV("1.0.0", Owns(t.CRD())), t.CRD()))
	subscription := t.Subscribe(t.NS)
	t.Shows(subscription, "Ready", "OperatorNotRunning", t.CRD().Name+" is PresentNotAvailable")
	t.Delete(rival)
	t.Shows(subscription, "Ready", "Running", "")
}
