package api_test

import (
	"crypto/rand"
	"encoding/base64"
	"testing"

	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/settings"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

func TestAPlansObjectsAreRestoredFromItsRecord(test *testing.T) {
	t := beginWithGroup(test)
	service := t.FromYAML(`{apiVersion: v1, kind: Service, metadata: {name: metrics}, spec: {ports: [{port: 80}]}}`)
	budget := t.FromYAML(`{apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: budget}, spec: {maxUnavailable: 1}}`)
	// Two of these do not fit in one Secret.
	noise := func() map[string]string {
		data := make([]byte, 500<<10)
		_, _ = rand.Read(data)
		return map[string]string{"noise": base64.StdEncoding.EncodeToString(data)}
	}
	source := t.Catalog(t.Bundle(t.CSV("1.0.0", Owns(t.CRD()), Permits(Rule("pods"))), t.CRD(), service.Object, budget.Object,
		configMap("a", noise()), configMap("b", noise()), clusterRole(t.NS, Rule("nodes"))))
	subscription := t.Subscribe(t.NS)
	t.Ready(subscription, settings.Running, "")
	csv := t.Succeeds(name(t, "1.0.0"))
	t.Delete(source, &plans(t)[0])
	t.Edit(csv, func() { csv.Spec.InstallStrategy.StrategySpec.Permissions[0].Rules[0] = Rule("secrets") })

	role := &rbacv1.Role{ObjectMeta: t.Meta(t.Names(&rbacv1.RoleList{}, client.InNamespace(t.NS), client.HasLabels{naming.PermissionsHash})[0])}
	for _, object := range []client.Object{
		t.CRD(), service, budget, role, &rbacv1.RoleBinding{ObjectMeta: role.ObjectMeta}, clusterRole(t.NS),
		&corev1.ServiceAccount{ObjectMeta: t.Meta(Account)}, &corev1.ConfigMap{ObjectMeta: t.Meta("b")},
	} {
		t.Returns(object)
	}
	t.Expect(role.Rules).To(ConsistOf(Rule("pods")))
	t.Expect(t.Events(csv)).To(ContainElement("Normal Repaired: restored Service metrics"))

	edited := &corev1.ConfigMap{ObjectMeta: t.Meta("a")}
	t.Edit(edited, func() { edited.Data["noise"] = "mine" })
	t.Edit(role, func() { role.Rules = nil })
	t.Edit(budget, func() {
		budget.Object["spec"] = map[string]any{"maxUnavailable": int64(5), "unhealthyPodEvictionPolicy": "AlwaysAllow"}
	})
	t.Until(role, func(g Gomega) { g.Expect(role.Rules).To(ConsistOf(Rule("pods"))) })
	t.Until(budget, func(g Gomega) {
		g.Expect(budget.Object["spec"]).To(Equal(map[string]any{"maxUnavailable": int64(1), "unhealthyPodEvictionPolicy": "AlwaysAllow"}))
	})
	t.Expect(Get(t, edited).Data).To(HaveKeyWithValue("noise", "mine"))

	parts := func() []string {
		var mine []string
		for _, part := range List(t, &corev1.SecretList{}, client.HasLabels{kube.RecordLabel}).Items {
			if part.OwnerReferences[0].Name == "davit-install-"+naming.FNV(t.NS+"/"+csv.Name) {
				mine = append(mine, part.Name)
			}
		}
		return mine
	}
	t.Expect(parts()).To(HaveLen(2))
	t.Delete(subscription, csv)
	t.Eventually(parts).Should(BeEmpty())
}

func TestRepairFightsNeitherAnotherOperatorNorKubernetesAndSlowsForAnyoneElse(test *testing.T) {
	t := beginWithGroup(test)
	other := t.NS + "-other"
	service := t.FromYAML(`{apiVersion: v1, kind: Service, metadata: {name: metrics}, spec: {ports: [{port: 80}]}}`).Object
	aggregate := t.FromYAML(`{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: ` + other + `}, rules: [],
		aggregationRule: {clusterRoleSelectors: [{matchLabels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}}]}}`).Object
	t.Catalog(t.Bundle(t.CSV("1.0.0"), service, aggregate, clusterRole(t.NS, Rule("nodes"))), publish.Bundle(other, NewCSV(other, "1.0.0", Deploys()), service))
	t.Ready(t.Subscribe(t.NS), settings.Running, "")
	t.Ready(t.Subscribe(other), settings.Running, "")
	csv, aggregated, shared := t.Succeeds(name(t, "1.0.0")), clusterRole(other), &corev1.Service{ObjectMeta: t.Meta("metrics")}
	t.Until(aggregated, func(g Gomega) { g.Expect(aggregated.Rules).NotTo(BeEmpty()) })
	t.Consistently(func() []string { return t.Events(csv) }).ShouldNot(ContainElement(ContainSubstring("Repair")))
	t.Returns(shared)
	t.Until(shared, func(g Gomega) { g.Expect(shared.OwnerReferences).To(HaveLen(2)) })
	t.Consistently(func() string { return Get(t, shared.DeepCopy()).ResourceVersion }).Should(Equal(shared.ResourceVersion))

	contested := clusterRole(t.NS)
	t.Eventually(func() []string {
		t.Edit(contested, func() { contested.Rules = nil })
		return t.Events(csv)
	}).Should(ContainElement(ContainSubstring("RepairContested")))
}

func TestATenantUnderAScopedGroupGainsNothingByPlansOrSettings(test *testing.T) {
	t := begin(test)
	target := t.Namespace(nil)
	everything := func(group string, resources ...string) rbacv1.PolicyRule {
		return rbacv1.PolicyRule{Verbs: []string{"get", "create", "update", "patch"}, APIGroups: []string{group}, Resources: resources}
	}
	installer := &rbacv1.Role{ObjectMeta: t.Meta("installer"), Rules: []rbacv1.PolicyRule{
		everything("", "serviceaccounts", "pods", "configmaps"), everything("apps", "deployments"), everything(rbacv1.GroupName, "roles", "rolebindings"), everything(olm.GroupName, "*"),
	}}
	t.Create(&corev1.ServiceAccount{ObjectMeta: t.Meta("installer")}, installer, &rbacv1.RoleBinding{
		ObjectMeta: t.Meta("installer"), RoleRef: rbacv1.RoleRef{Kind: "Role", Name: "installer"}, Subjects: []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Name: "installer"}},
	}, &operatorsv1.OperatorGroup{ObjectMeta: t.Meta("group"), Spec: operatorsv1.OperatorGroupSpec{TargetNamespaces: []string{t.NS, target}, ServiceAccountName: "installer"}})
	t.Catalog(t.Bundle(t.CSV("1.0.0", Permits(Rule("pods")))))
	subscription := t.Subscribe(t.NS)
	t.Ready(subscription, settings.Running, "")
	t.Expect(t.Can(Account, "get", "", "pods", t.NS)).To(BeTrue())

	forge := func(release, resource string, status olm.StepStatus) *olm.InstallPlan {
		csv := t.CSV(release, Deploys(), Permits(Rule(resource)))
		meta := `"metadata": {"name": "` + resource + `", "labels": ` + string(naming.JSON(naming.CSVOwner(csv).Labels())) + `}`
		step := func(kind, name, manifest string, status olm.StepStatus) *olm.Step {
			return &olm.Step{Resolving: csv.Name, Status: status, Resource: olm.StepResource{
				CatalogSource: "catalog", CatalogSourceNamespace: t.NS, Group: rbacv1.GroupName, Version: "v1", Kind: kind, Name: name, Manifest: manifest,
			}}
		}
		plan := &olm.InstallPlan{ObjectMeta: t.Meta(resource), Spec: olm.InstallPlanSpec{Approval: olm.ApprovalAutomatic, Approved: true, ClusterServiceVersionNames: []string{csv.Name}}}
		t.Create(plan)
		t.EditStatus(plan, func() {
			plan.Status = olm.InstallPlanStatus{Phase: olm.InstallPlanPhaseInstalling, CatalogSources: []string{}, Plan: []*olm.Step{
				step(naming.CSVKind, csv.Name, string(naming.JSON(csv)), olm.StepStatusUnknown),
				step("Role", resource, `{`+meta+`, "rules": [`+string(naming.JSON(Rule(resource)))+`]}`, status),
				step("RoleBinding", resource, `{`+meta+`, "roleRef": {"kind": "Role", "name": "`+resource+`"},
					"subjects": [{"kind": "ServiceAccount", "name": "`+Account+`", "namespace": "`+t.NS+`"}]}`, status),
			}}
		})
		return plan
	}
	claimsDone := forge("7.0.0", "secrets", olm.StepStatusCreated)
	t.Until(claimsDone, func(g Gomega) { g.Expect(claimsDone.Status.Message).To(ContainSubstring("forbidden")) })
	// The account holds this right at home, and not in the target.
	local := forge("8.0.0", "configmaps", olm.StepStatusUnknown)
	t.Until(local, func(g Gomega) { g.Expect(local.Status.Phase).To(Equal(olm.InstallPlanPhaseComplete)) })
	t.Reaches(&CSV{ObjectMeta: t.Meta(name(t, "8.0.0"))}, olm.CSVPhasePending, olm.CSVReasonRequirementsNotMet)
	t.Consistently(func() bool {
		return t.Can(Account, "get", "", "pods", target) || t.Can(Account, "get", "", "secrets", target) ||
			t.Can(Account, "get", "", "secrets", t.NS) || t.Can(Account, "get", "", "configmaps", target)
	}).Should(BeFalse())

	t.Edit(installer, func() { installer.Rules[1].Verbs = []string{"get"} })
	t.Eventually(func() bool { return t.Can("installer", "update", "apps", "deployments", t.NS) }).Should(BeFalse())
	t.Annotate(subscription, settings.Patches, "[{deployment: app, replicas: 3}]")
	t.Ready(subscription, settings.OperatorNotRunning, "forbidden")
	t.Expect(*Get(t, app(t)).Spec.Replicas).To(BeEquivalentTo(1))
}
