package api_test

import (
	"fmt"
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
)

// reports waits for requirementStatus, as "Kind name Status: message", to match item by item.
func reports(t *T, csv *CSV, want ...string) {
	t.Helper()
	t.Until(csv, func(g Gomega) {
		g.Expect(csv.Status.RequirementStatus).To(HaveLen(len(want)))
		for i, r := range csv.Status.RequirementStatus {
			g.Expect(fmt.Sprintf("%s %s %s: %s", r.Kind, r.Name, r.Status, r.Message)).To(HavePrefix(want[i]))
		}
	})
}

// grant gives the operator's account rules through a Role that the CSV owns, or that nothing does.
func grant(t *T, csv *CSV, name string, rules ...rbacv1.PolicyRule) *rbacv1.Role {
	t.Helper()
	meta := t.Meta(name)
	if csv != nil {
		meta.Labels, meta.OwnerReferences = naming.CSVOwner(csv).Labels(), []metav1.OwnerReference{naming.CSVReference(csv)}
	}
	role := &rbacv1.Role{ObjectMeta: *meta.DeepCopy(), Rules: rules}
	t.Create(role, &rbacv1.RoleBinding{ObjectMeta: meta, RoleRef: rbacv1.RoleRef{Kind: "Role", Name: name}, Subjects: []rbacv1.Subject{{Kind: "ServiceAccount", Name: Account}}})
	return role
}

func grantEverywhere(t *T, account string, rules ...rbacv1.PolicyRule) {
	t.Helper()
	t.Create(clusterRole(t.NS, rules...), &rbacv1.ClusterRoleBinding{
		ObjectMeta: Named(t.NS), RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: t.NS},
		Subjects: []rbacv1.Subject{{Kind: "User", Name: "system:serviceaccount:" + t.NS + ":" + account}},
	})
}

func TestTheMinimumKubernetesVersionIsARequirement(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.CSV("1.0.0", func(csv *CSV) { csv.Spec.MinKubeVersion = "999.0.0" })
	subject := "ClusterServiceVersion " + csv.Name
	t.Create(csv)
	reports(t, csv, subject+" PresentNotSatisfied: CSV version requirement not met: minKubeVersion (999.0.0) > server version (")
	t.Edit(csv, func() { csv.Spec.MinKubeVersion = "1.x" })
	reports(t, csv, subject+" PresentNotSatisfied: CSV version parsing error")
	t.Edit(csv, func() { csv.Spec.MinKubeVersion = "v1.11.0" })
	reports(t, csv, subject+" Present: CSV minKubeVersion (v1.11.0) less than server version (")
}

func TestACRDMustExistBeServedAndBeEstablished(test *testing.T) {
	t := beginWithGroup(test)
	crd, rival := t.CRD("v1"), OpenCRD(t.APIGroup(), "Widget", "rivals", extensionsv1.NamespaceScoped)
	subject := "CustomResourceDefinition " + crd.Name
	csv := t.CSV("1.0.0", Requires(t.CRD("v3")), Owns(t.CRD("v2")))
	t.Create(csv)
	reports(t, csv, subject+" NotPresent: CRD is not present")
	t.Expect(History(csv)).To(HaveExactElements("Pending/RequirementsUnknown", "Pending/RequirementsNotMet"))
	t.Eventually(t.Events).WithArguments(csv).Should(ContainElement("Normal RequirementsNotMet: one or more requirements couldn't be found: " + subject + " is NotPresent"))

	t.Create(rival)
	t.Until(rival, func(g Gomega) { g.Expect(rival.Status.AcceptedNames.Kind).To(Equal("Widget")) })
	t.Create(crd)
	reports(t, csv, subject+" NotPresent: CRD version not served")
	t.Edit(crd, func() { crd.Spec.Versions = t.CRD("v1", "v2").Spec.Versions })
	reports(t, csv, subject+" PresentNotAvailable: CRD is present but the Established condition is False (not available)")
	t.Expect(t.Exists(app(t))).To(BeFalse())

	t.Delete(rival)
	t.Reaches(csv, olm.CSVPhaseSucceeded)
	reports(t, csv, subject+" Present: CRD is present and Established condition is true")
	t.Expect(csv.Status.RequirementStatus[0].UUID).To(BeEquivalentTo(crd.UID))

	t.Delete(crd)
	t.Gone(crd)
	t.Reaches(csv, olm.CSVPhasePending, olm.CSVReasonRequirementsNotMet)
	t.Expect(History(csv)).To(ContainElement("Failed/RequirementsNotMet"))
	t.Create(t.CRD("v2"))
	t.Reaches(csv, olm.CSVPhaseSucceeded)
}

func TestACRDNameWithoutADotIsReported(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.CSV("1.0.0", func(csv *CSV) {
		csv.Spec.CustomResourceDefinitions.Owned = []olm.CRDDescription{{Name: t.NS, Version: "v1", Kind: "Odd"}}
	})
	t.Create(csv)
	reports(t, csv, "CustomResourceDefinition "+t.NS+" NotPresent")
}

func TestAnUpgradeWaitsForItsOwnCRDUpdate(test *testing.T) {
	t := beginWithGroup(test)
	crd := t.CRD()
	crd.Annotations = naming.Alongside(t.NS, name(t, "1.0.0"))
	t.Create(crd)
	old := t.Install("1.0.0", Owns(crd))
	next := t.CSV("2.0.0", Owns(crd), Replaces(old.Name))
	t.Create(next)
	reports(t, next, "CustomResourceDefinition "+crd.Name+" PresentNotSatisfied: CRD installed alongside other CSV(s): "+old.Name)
	t.Edit(crd, func() { crd.Annotations[naming.AlongsidePrefix+"any"] = t.NS + "/" + next.Name })
	t.Reaches(next, olm.CSVPhaseSucceeded)
}

func TestARequiredAPIServiceIsAwaitedAndNeverInstalled(test *testing.T) {
	t := beginWithGroup(test)
	api := olm.APIServiceDescription{Name: "gadgets", Group: t.APIGroup(), Version: "v1", Kind: "Gadget"}
	user := t.CSV("1.0.0", Deploys("user"), func(csv *CSV) { csv.Spec.APIServiceDefinitions.Required = []olm.APIServiceDescription{api} })
	provider := t.CSV("2.0.0", Serves(t.APIGroup(), "v1"), Deploys("misnamed"))
	t.Create(user, provider)
	reports(t, user, "APIService "+api.GetName()+" NotPresent")
	reports(t, provider, "APIService "+api.GetName()+" DeploymentNotFound")

	t.Edit(provider, func() { Deploys("app")(provider) })
	reports(t, provider, "APIService "+api.GetName()+" DeploymentFound")
	neverFailed(t, user)
	t.Expect(user.Status.RequirementStatus[0].UUID).To(BeEquivalentTo(Get(t, apiService(t)).UID))
}

func TestANativeAPIIsARequirement(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.CSV("1.0.0", func(csv *CSV) {
		csv.Spec.NativeAPIs = []metav1.GroupVersionKind{{Version: "v1", Kind: "Pod"}, {Group: t.APIGroup(), Version: "v1", Kind: "Widget"}}
	})
	t.Create(csv)
	reports(t, csv, "Pod v1. Present: Native API exists", "Widget v1."+t.APIGroup()+" NotPresent: Native API does not exist")
	t.Create(t.CRD())
	t.Reaches(csv, olm.CSVPhaseSucceeded)
}

func TestAServiceAccountNeedsEachRuleFromAnyRoles(test *testing.T) {
	t := beginWithGroup(test)
	both := rbacv1.PolicyRule{Verbs: []string{"get"}, APIGroups: []string{""}, Resources: []string{"pods", "services"}}
	health := rbacv1.PolicyRule{Verbs: []string{"get"}, NonResourceURLs: []string{"/custom"}}
	csv := t.CSV("1.0.0", Permits(both), ClusterPermits(health))
	const subject = "ServiceAccount " + Account
	t.Create(csv)
	reports(t, csv, subject+" NotPresent: Service account does not exist")

	other := t.Install("0.1.0", Deploys("other"))
	account := &corev1.ServiceAccount{ObjectMeta: t.Meta(Account)}
	account.OwnerReferences = []metav1.OwnerReference{naming.CSVReference(other)}
	t.Create(account)
	reports(t, csv, subject+" PresentNotSatisfied: Service account is owned by another ClusterServiceVersion")

	t.Edit(account, func() { account.OwnerReferences = nil })
	role := grant(t, nil, "by-hand", Rule("secrets"))
	grantEverywhere(t, Account, health, Rule("services"))
	t.Until(csv, func(g Gomega) {
		g.Expect(csv.Status.RequirementStatus[0].Dependents).To(HaveExactElements(
			And(HaveField("Status", olm.DependentStatusReasonNotSatisfied), HaveField("Message", "namespaced rule:"+string(naming.JSON(both)))),
			And(HaveField("Status", olm.DependentStatusReasonSatisfied), HaveField("Message", HavePrefix("cluster rule:")))))
	})
	reports(t, csv, subject+" PresentNotSatisfied: Policy rule not satisfied for service account")

	t.Edit(role, func() { role.Rules = []rbacv1.PolicyRule{Rule("pods")} })
	t.Reaches(csv, olm.CSVPhaseSucceeded)
	reports(t, csv, subject+" Present: ")
}

func TestServiceAccountsAreListedInOrderWhetherSatisfiedOrNot(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.CSV("1.0.0")
	for _, account := range []string{"c", "a", "b"} {
		strategy := &csv.Spec.InstallStrategy.StrategySpec
		strategy.Permissions = append(strategy.Permissions, olm.StrategyDeploymentPermissions{ServiceAccountName: account, Rules: []rbacv1.PolicyRule{}})
	}
	t.Create(csv, &corev1.ServiceAccount{ObjectMeta: t.Meta("b")})
	reports(t, csv, "ServiceAccount a NotPresent", "ServiceAccount b Present", "ServiceAccount c NotPresent")
}
