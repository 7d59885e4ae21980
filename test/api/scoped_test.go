package api_test

import (
	"testing"

	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"

	. "davit.dev/davit/test/harness"
)

// scopedInstaller is the service account of the groups that createScopedGroup makes.
const scopedInstaller = "installer"

// createScopedGroup makes a group whose account may do anything in the test's namespace, and nothing outside it.
// It returns the binding that allows that. With no targets the group has all namespaces.
func createScopedGroup(t *T, targets ...string) *rbacv1.RoleBinding {
	t.Helper()
	binding := bindAccountIn(t, t.NS, scopedInstaller, "cluster-admin")
	t.Create(&corev1.ServiceAccount{ObjectMeta: t.Meta(scopedInstaller)}, &operatorsv1.OperatorGroup{
		ObjectMeta: t.Meta("group"),
		Spec:       operatorsv1.OperatorGroupSpec{TargetNamespaces: targets, ServiceAccountName: scopedInstaller},
	})
	return binding
}

// bindAccountIn gives one of the test's service accounts a ClusterRole in one namespace.
func bindAccountIn(t *T, namespace, account, role string) *rbacv1.RoleBinding {
	t.Helper()
	binding := &rbacv1.RoleBinding{
		ObjectMeta: t.In(namespace).Meta(account),
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: role},
		Subjects:   []rbacv1.Subject{{Kind: "ServiceAccount", Name: account, Namespace: t.NS}},
	}
	t.Create(binding)
	return binding
}

func TestAScopedTenantChangesAnExistingCRDOnlyIfItsAccountMay(test *testing.T) {
	test.Parallel()
	for title, createCRD := range map[string]func(*T){
		"a user's": func(t *T) { t.Create(t.CRD()) },
		"of the same package in another namespace": func(t *T) {
			platform := t.In(t.Namespace(nil))
			platform.Group(platform.NS)
			platform.Catalog(t.Bundle(t.CSV("1.0.0", Owns(t.CRD())), t.CRD()))
			platform.Ready(platform.Subscribe(t.NS), "Running", "")
		},
	} {
		test.Run(title, func(test *testing.T) {
			t := begin(test)
			createCRD(t)
			createScopedGroup(t, t.NS)
			wider := NewCRD(t.APIGroup(), []string{"colour", "color", "size"}, "v1")
			t.Catalog(t.Bundle(t.CSV("1.1.0", Owns(wider)), wider))
			subscription := t.Subscribe(t.NS)

			awaitRunningOr(t, subscription, "InstallPlanBlocked")
			t.Expect(Get(t, t.CRD()).Generation).To(BeEquivalentTo(1), "the CRD was rewritten")
			t.Ready(subscription, "InstallPlanBlocked", "forbidden")
			t.Expect(originals(t)).To(BeEmpty())

			grantEverywhere(t, scopedInstaller, rbacv1.PolicyRule{
				Verbs: []string{"*"}, APIGroups: []string{extensionsv1.GroupName}, Resources: []string{"*"},
			})
			t.Ready(subscription, "Running", "")
			t.Expect(specFields(t)).To(HaveKey("size"))
		})
	}
}

func TestAScopedTenantUpgradesTheCRDThatItsInstallBrought(test *testing.T) {
	t := begin(test)
	createScopedGroup(t, t.NS)
	subscription := upgradeWithWidget(t, NewCRD(t.APIGroup(), []string{"colour", "color", "size"}, "v1"))
	t.Ready(subscription, "Running", name(t, "2.0.0")+" is running")
	t.Expect(specFields(t)).To(HaveKey("size"))
}

func TestABundleCannotChangeACRDOfOLMs(test *testing.T) {
	t := begin(test)
	createScopedGroup(t, t.NS)
	live := Get(t, &extensionsv1.CustomResourceDefinition{ObjectMeta: Named("olmconfigs.operators.coreos.com")})
	// Only a description differs, so that other tests come to no harm if this one fails.
	shipped := t.CRD()
	shipped.Name, shipped.Spec = live.Name, *live.Spec.DeepCopy()
	shipped.Spec.Versions[0].Schema.OpenAPIV3Schema.Description = "Rewritten by " + t.NS
	t.Catalog(t.Bundle(t.CSV("1.0.0"), shipped))
	subscription := t.Subscribe(t.NS)

	awaitRunningOr(t, subscription, "InstallPlanFailed")
	t.Expect(Get(t, live.DeepCopy()).Generation).To(Equal(live.Generation), "OLM's CRD was rewritten")
	t.Ready(subscription, "InstallPlanFailed", live.Name)
	t.Expect(originals(t)).To(BeEmpty())
}

func TestAScopedTenantGainsNothingByListingOthersCRDsAsOwned(test *testing.T) {
	test.Parallel()
	for title, install := range map[string]func(*T, ...Option){
		"in a hand-made CSV": func(t *T, options ...Option) { t.Install("1.0.0", options...) },
		"in a bundle": func(t *T, options ...Option) {
			t.Catalog(t.Bundle(t.CSV("1.0.0", append(options, Owns(t.CRD()))...), t.CRD()))
			t.Ready(t.Subscribe(t.NS), "Running", "")
			// The CRD that the bundle ships is the tenant's to use.
			t.Eventually(t.Can).WithArguments("admin", "create", t.APIGroup(), "widgets", t.NS).Should(BeTrue())
		},
	} {
		test.Run(title, func(test *testing.T) {
			t := begin(test)
			// One CRD has no operator, and so no roles. The other has roles that the tenant's group could gather.
			platform := t.In(t.Namespace(nil))
			users, operators := NewCRD("users."+platform.APIGroup(), nil, "v1"), platform.CRD()
			t.Create(users, operators)
			platform.Group(platform.NS)
			platform.Install("1.0.0", Owns(operators))
			createScopedGroup(t, t.NS)
			bindAccountIn(t, t.NS, "admin", "admin")

			install(t, Owns(users), Owns(operators))
			t.Consistently(func(g Gomega) {
				g.Expect(t.Can("admin", "create", users.Spec.Group, "widgets", t.NS)).
					To(BeFalse(), "the namespace's admin gained rights on a CRD that is someone else's")
				for _, role := range groupRoles(t)() {
					g.Expect(role.Rules).NotTo(ContainElement(HaveField("APIGroups", []string{operators.Spec.Group})))
				}
				g.Expect(Get(t, users).Labels).To(BeEmpty())
				g.Expect(Get(t, operators).Labels).NotTo(HaveKey(ContainSubstring(t.NS)))
			}).Should(Succeed())
		})
	}
}

func TestRolesFromATenantsCatalogReachOnlyTheTargetsWhereItsAccountCouldGrantThem(test *testing.T) {
	t := begin(test)
	allowed, denied := t.Namespace(nil), t.Namespace(nil)
	bindAccountIn(t, allowed, scopedInstaller, "cluster-admin")
	createScopedGroup(t, t.NS, allowed, denied)
	t.Catalog(t.Bundle(t.CSV("1.0.0", Permits(Rule("secrets")))))
	t.Subscribe(t.NS)

	t.Eventually(t.Can).WithArguments(Account, "get", "", "secrets", allowed).Should(BeTrue())
	t.Consistently(t.Can).WithArguments(Account, "get", "", "secrets", denied).
		Should(BeFalse(), "the role reached a target in which the group's account has no rights")
}

func TestRolesFromATenantsCatalogAreNotPromotedBeyondItsAccountsRights(test *testing.T) {
	t := begin(test)
	createScopedGroup(t)
	csv := t.CSV("1.0.0", Permits(Rule("secrets")))
	t.Catalog(t.Bundle(csv))
	t.Subscribe(t.NS)

	t.Until(csv, func(g Gomega) {
		g.Expect(csv.Status.Phase).To(BeElementOf(olm.CSVPhaseSucceeded, olm.CSVPhaseFailed))
	})
	t.Expect(t.Can(Account, "get", "", "secrets", "default")).To(BeFalse(), "the role reached every namespace")
	t.Expect(csv.Status.Message).To(ContainSubstring("forbidden"))
}

// This runs alone, since every namespace sees a catalog in the global one.
func TestAScopedRollbackKeepsTheRightsThatAGlobalCatalogOnceVouchedFor(test *testing.T) {
	t := alone(test)
	target := t.Namespace(nil)
	createScopedGroup(t, t.NS, target)
	t.Publish(t.Bundle(t.CSV("1.0.0", Permits(Rule("pods")))))
	source, subscription := NewSource(t.In("olm").Meta(t.NS), t.CatalogImage()), t.Subscription(t.NS)
	subscription.Spec.CatalogSource, subscription.Spec.CatalogSourceNamespace = source.Name, source.Namespace
	t.Create(source, subscription)
	t.Cleanup(func() {
		t.Delete(source)
		t.Gone(source)
	})
	readsPodsInTarget := func() bool { return t.Can(Account, "get", "", "pods", target) }
	t.Ready(subscription, "Running", "")
	t.Eventually(readsPodsInTarget).Should(BeTrue())

	t.Publish(t.Bundle(t.CSV("2.0.0", Replaces(name(t, "1.0.0")), Permits(Rule("services")))))
	t.Ready(subscription, "Running", name(t, "2.0.0")+" is running")
	t.Eventually(readsPodsInTarget).Should(BeFalse())

	t.Annotate(subscription, "davit.dev/version", "1.0.0", "davit.dev/downgrade", "allow")
	t.Ready(subscription, "Running", name(t, "1.0.0")+" is running")
	t.Eventually(readsPodsInTarget).Should(BeTrue(), "the rollback lost the operator's rights in its target")
}

func TestAScopedUninstallRemovesWhatTheInstallMadeThoughItsAccountHasGone(test *testing.T) {
	t := begin(test)
	binding := createScopedGroup(t, t.NS)
	grantEverywhere(t, scopedInstaller, rbacv1.PolicyRule{
		Verbs: []string{"*"}, APIGroups: []string{rbacv1.GroupName}, Resources: []string{"*"},
	})
	made, users := clusterRole(t.NS+"-made", Rule("nodes")), clusterRole(t.NS+"-users", Rule("nodes"))
	csv := t.CSV("1.0.0", ClusterPermits(Rule("nodes")))
	t.Catalog(t.Bundle(csv, made, users))
	t.Create(users)
	subscription := t.Subscribe(t.NS, "davit.dev/on-delete", "uninstall")
	t.Ready(subscription, "Running", "")

	t.Delete(binding, &rbacv1.ClusterRoleBinding{ObjectMeta: Named(t.NS)})
	t.Delete(&corev1.ServiceAccount{ObjectMeta: t.Meta(scopedInstaller)})
	t.Eventually(t.Can).WithArguments(scopedInstaller, "delete", olm.GroupName, "*", t.NS).Should(BeFalse())
	t.Delete(subscription)
	t.Eventually(func() bool { return t.Exists(subscription) }).Should(BeFalse(), func() string {
		return Get(t, subscription).Status.GetCondition("Ready").Message
	})

	t.Gone(csv, app(t), made)
	t.Expect(t.Names(&rbacv1.ClusterRoleList{}, ownedBy(csv))).To(BeEmpty())
	t.Expect(Get(t, users.DeepCopy()).UID).To(Equal(users.UID))
}

func TestAScopedUninstallDeletesACSVThatNoPlanMadeOnlyAsItsAccount(test *testing.T) {
	t := begin(test)
	binding := createScopedGroup(t, t.NS)
	t.Catalog(t.Bundle(t.CSV("1.0.0")))
	csv := createCSVAsOLM(t, t.NS, "1.0.0")
	subscription := subscribeAndAwaitAdoption(t, t.NS, csv)
	t.Annotate(subscription, "davit.dev/on-delete", "uninstall")
	t.Ready(subscription, "Running", "")

	t.Delete(binding)
	t.Eventually(t.Can).WithArguments(scopedInstaller, "delete", olm.GroupName, "*", t.NS).Should(BeFalse())
	t.Delete(subscription)
	t.Ready(subscription, "Uninstalling", "cannot delete resource")
	t.Expect(Get(t, csv).DeletionTimestamp).To(BeNil())

	t.Annotate(subscription, "davit.dev/on-delete", "keep")
	t.Gone(subscription)
}

func TestAScopedTenantGainsNothingByListingOthersCRDAsAnAPIService(test *testing.T) {
	t := begin(test)
	platform := t.In(t.Namespace(nil))
	platform.Group(platform.NS)
	t.Create(platform.CRD())
	platform.Install("1.0.0", Owns(platform.CRD()))
	t.Until(clusterRole(platform.CRD().Name + "-v1-admin"))
	createScopedGroup(t, t.NS)

	csv := t.CSV("1.0.0", Serves(platform.APIGroup(), "v1"))
	csv.Spec.APIServiceDefinitions.Owned[0].Kind = "Widget"
	t.Create(csv)
	t.Reaches(csv, olm.CSVPhaseFailed)
	t.Eventually(groupRoles(t)).Should(HaveLen(3))
	t.Consistently(groupRoles(t)).Should(HaveEach(HaveField("AggregationRule", BeNil())))
}

func TestAScopedTenantsCRDInAGroupOfKubernetesIsNotANewAPI(test *testing.T) {
	t := begin(test)
	createScopedGroup(t, t.NS)
	crd := NewCRD("coordination.k8s.io", nil, "v9")
	crd.Annotations = map[string]string{extensionsv1.KubeAPIApprovedAnnotation: "unapproved"}
	t.Catalog(t.Bundle(t.CSV("1.0.0", Owns(crd)), crd))
	t.Ready(t.Subscribe(t.NS), "InstallPlanBlocked", "forbidden")
	t.Expect(t.Exists(crd)).To(BeFalse())
}
