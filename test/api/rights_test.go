package api_test

import (
	"testing"

	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"

	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
)

// installWithRole applies a CSV by hand, with its account and a labelled Role.
func installWithRole(t *T, role string, options ...Option) (*CSV, *rbacv1.Role) {
	t.Helper()
	csv := t.CSV("1.0.0", append(options, Permits(Rule("pods")))...)
	t.Create(csv, &corev1.ServiceAccount{ObjectMeta: t.Meta(Account)})
	return csv, grant(t, csv, role, Rule("pods"))
}

func TestLabelledRolesFollowTheGroupsTargetsAndTheirSources(test *testing.T) {
	t := begin(test)
	target := t.In(t.Namespace(nil))
	group := t.Group()
	csv, role := installWithRole(t, t.NS, Modes(olm.InstallModeTypeSingleNamespace))
	t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonUnsupportedOperatorGroup)
	t.Consistently(func() bool { return t.Exists(clusterRole(t.NS)) }).Should(BeFalse())

	t.Edit(csv, func() { Modes(olm.InstallModeTypeSingleNamespace, olm.InstallModeTypeAllNamespaces)(csv) })
	promoted := Await(t, clusterRole(t.NS))
	t.Expect(promoted.Labels).To(Equal(role.Labels))
	t.Expect(promoted.Rules).To(HaveExactElements(Rule("pods"), rbacv1.PolicyRule{Verbs: []string{"get", "list", "watch"}, APIGroups: []string{""}, Resources: []string{"namespaces"}}))
	t.Edit(role, func() { role.Rules = append(role.Rules, Rule("services")) })
	t.Eventually(t.Can).WithArguments(Account, "get", "", "services", "default").Should(BeTrue())

	t.Edit(group, func() { group.Spec.TargetNamespaces = []string{target.NS} })
	t.Gone(promoted, &rbacv1.ClusterRoleBinding{ObjectMeta: Named(t.NS)})
	projected := Await(t, &rbacv1.RoleBinding{ObjectMeta: target.Meta(t.NS)})
	copied := Get(t, &CSV{ObjectMeta: target.Meta(csv.Name)})
	t.Expect(projected.Labels).To(Equal(naming.Merge(naming.CSVOwner(copied).Labels(), map[string]string{naming.CopiedFrom: t.NS})))
	t.Expect(projected.OwnerReferences).To(ConsistOf(naming.CSVReference(copied)))
	t.Returns(projected)
	source := &rbacv1.RoleBinding{ObjectMeta: t.Meta(t.NS)}
	t.Edit(source, func() {
		source.Subjects = append(source.Subjects, rbacv1.Subject{Kind: "ServiceAccount", Name: "second"})
	})
	t.Eventually(t.Can).WithArguments("second", "get", "", "pods", target.NS).Should(BeTrue())

	t.Edit(group, func() { group.Spec.TargetNamespaces = []string{"elsewhere"} })
	t.Gone(copied, projected)
}

func TestProjectionNeverTouchesARoleThatIsNotTheCSVs(test *testing.T) {
	t := begin(test)
	t.Group()
	powerful := clusterRole(t.NS, Rule("secrets"))
	t.Create(powerful)
	csv, _ := installWithRole(t, t.NS)
	t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonComponentFailed)
	t.Expect(csv.Status.Message).To(ContainSubstring("is not this operator's"))
	t.Expect(Get(t, powerful).Rules).To(ConsistOf(Rule("secrets")))
	t.Expect(t.Can(Account, "get", "", "secrets", "default")).To(BeFalse())
}

func TestUsersGetRolesForEachAPIThroughTheGroup(test *testing.T) {
	t := beginWithGroup(test)
	crd := t.CRD()
	t.Create(crd)
	csv := t.Install("1.0.0", Owns(crd))
	for suffix, c := range map[string]struct {
		level string
		verbs []string
	}{
		"admin": {"admin", []string{"*"}}, "edit": {"edit", []string{"create", "update", "patch", "delete"}},
		"view": {"view", []string{"get", "list", "watch"}}, "crdview": {"view", []string{"get"}},
	} {
		role := Await(t, clusterRole(crd.Name+"-v1-"+suffix))
		t.Expect(role.Rules).To(ConsistOf(HaveField("Verbs", c.verbs)))
		t.Expect(role.OwnerReferences).To(ConsistOf(HaveField("UID", crd.UID)))
		t.Expect(role.Labels).To(And(HaveKeyWithValue("rbac.authorization.k8s.io/aggregate-to-"+c.level, "true"),
			HaveKeyWithValue("olm.opgroup.permissions/aggregate-to-"+naming.FNV("Widget.v1."+t.APIGroup())+"-"+c.level, "true")))
	}
	t.Eventually(groupRoles(t)).Should(HaveEach(HaveField("Rules", ContainElement(HaveField("Resources", []string{"widgets"})))))

	t.Delete(csv)
	t.Eventually(groupRoles(t)).Should(HaveEach(And(HaveField("AggregationRule", BeNil()), HaveField("Rules", BeEmpty()))))
	t.Expect(t.Exists(clusterRole(crd.Name + "-v1-view"))).To(BeTrue())
}

func TestAScopedGroupInstallsWithItsAccountsRights(test *testing.T) {
	test.Parallel()
	for title, allow := range map[string]func(*T, *operatorsv1.OperatorGroup){
		"granted": func(t *T, _ *operatorsv1.OperatorGroup) {
			grantEverywhere(t, "installer", rbacv1.PolicyRule{Verbs: []string{"create"}, APIGroups: []string{"apps"}, Resources: []string{"deployments"}})
		},
		"cleared": func(t *T, group *operatorsv1.OperatorGroup) {
			t.Edit(group, func() { group.Spec.ServiceAccountName = "" })
			t.Until(group, func(g Gomega) { g.Expect(group.Status.ServiceAccountRef).To(BeNil()) })
		},
	} {
		test.Run(title, func(test *testing.T) {
			t := begin(test)
			group := &operatorsv1.OperatorGroup{ObjectMeta: t.Meta("group"), Spec: operatorsv1.OperatorGroupSpec{TargetNamespaces: []string{"a"}, ServiceAccountName: "installer"}}
			csv, account := t.CSV("1.0.0"), &corev1.ServiceAccount{ObjectMeta: t.Meta("installer")}
			t.Create(group, csv)
			t.Until(group, func(g Gomega) {
				g.Expect(group.Status.Conditions).To(ConsistOf(HaveField("Message", "ServiceAccount installer not found")))
			})
			t.Expect(group.Status.Namespaces).To(BeEmpty())

			t.Create(account)
			t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonComponentFailedNoRetry)
			t.Expect(Get(t, account).Labels).To(HaveKey(naming.Managed))
			t.Edit(group, func() { group.Spec.TargetNamespaces = []string{t.NS} })
			t.Until(group, func(g Gomega) {
				t.Expect(group.Status.ServiceAccountRef).To(HaveField("UID", account.UID))
				g.Expect(group.Status.Namespaces).To(ConsistOf(t.NS))
			})

			allow(t, group)
			t.Reaches(csv, olm.CSVPhaseSucceeded)
			t.Expect(History(csv)).To(ContainElement("Pending/DetectedClusterChange"))
			t.Expect(t.Events(csv)).NotTo(ContainElement(ContainSubstring("DetectedClusterChange")))
		})
	}
}

func TestLabelledRolesReachNoFurtherThanAScopedGroupsAccountCouldGrant(test *testing.T) {
	t := begin(test)
	t.Create(&corev1.ServiceAccount{ObjectMeta: t.Meta("installer")},
		&operatorsv1.OperatorGroup{ObjectMeta: t.Meta("group"), Spec: operatorsv1.OperatorGroupSpec{ServiceAccountName: "installer"}})
	grantEverywhere(t, "installer", rbacv1.PolicyRule{Verbs: []string{"create"}, APIGroups: []string{"apps", rbacv1.GroupName}, Resources: []string{"*"}})
	csv, _ := installWithRole(t, t.NS+"-labelled")
	t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonComponentFailedNoRetry)
	t.Expect(csv.Status.Message).To(ContainSubstring("attempting to grant RBAC permissions not currently held"))
	t.Expect(t.Can(Account, "get", "", "pods", "default")).To(BeFalse())
}

func TestOLMConfigKeepsAPIsOutOfTheClustersOwnRoles(test *testing.T) {
	t := alone(test)
	t.Group(t.NS)
	t.Create(t.CRD())
	t.Install("1.0.0", Owns(t.CRD()))
	config, role := &operatorsv1.OLMConfig{ObjectMeta: Named("cluster")}, clusterRole(t.CRD().Name+"-v1-view")
	for _, c := range []struct {
		setting    operatorsv1.OLMConfigRoleAggregation
		aggregated string
	}{
		{operatorsv1.OLMConfigRoleAggregation{Disable: true}, ""},
		{operatorsv1.OLMConfigRoleAggregation{Disable: true, EnableAPIs: []operatorsv1.GroupKind{{Group: t.APIGroup(), Kind: "Widget"}}}, "true"},
		{operatorsv1.OLMConfigRoleAggregation{}, "true"},
	} {
		t.Edit(config, func() { config.Spec.Features = &operatorsv1.Features{RoleAggregation: c.setting} })
		t.Until(role, func(g Gomega) {
			g.Expect(role.Labels["rbac.authorization.k8s.io/aggregate-to-view"]).To(Equal(c.aggregated))
		})
	}
}
