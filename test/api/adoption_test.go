package api_test

import (
	"fmt"
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

// These tests make by hand what OLM leaves, with the labels and owners that it has in testdata/olm-state.jsonl.
// They create the Subscription last, since adoption begins with it.

// olmPackageLabels are on each object that OLM has tied to a CSV of the package.
func olmPackageLabels(t *T, pkg string) map[string]string {
	return map[string]string{"olm.managed": "true", "operators.coreos.com/" + pkg + "." + t.NS: ""}
}

// createCSVAsOLM creates a CSV as one of OLM's plans does.
func createCSVAsOLM(t *T, pkg, release string, options ...Option) *CSV {
	t.Helper()
	const properties = `{"properties":[{"type":"olm.package","value":{"packageName":%q,"version":%q}}]}`
	csv := NewCSV(pkg, release, options...)
	csv.Namespace = t.NS
	csv.Labels = olmPackageLabels(t, pkg)
	csv.Annotations = map[string]string{"operatorframework.io/properties": fmt.Sprintf(properties, pkg, release)}
	csv.Finalizers = []string{"operators.coreos.com/csv-cleanup"}
	createAsOLM(t, csv)
	return csv
}

// createAsOLM creates objects under the field manager of OLM's catalog operator.
func createAsOLM(t *T, objects ...client.Object) {
	t.Helper()
	for _, object := range objects {
		t.Must(t.Client.Create(t.Ctx, object, client.FieldOwner("catalog")))
	}
}

// olmOwnedMeta is the metadata of a namespaced object in a bundle of the test's package.
func olmOwnedMeta(t *T, csv *CSV, name string) metav1.ObjectMeta {
	meta := t.Meta(name)
	meta.Labels = olmPackageLabels(t, t.NS)
	meta.OwnerReferences = []metav1.OwnerReference{naming.CSVReference(csv)}
	return meta
}

// subscribeAndAwaitAdoption subscribes to the package of a CSV that is already there, and waits for its record.
func subscribeAndAwaitAdoption(t *T, pkg string, csv *CSV) *olm.Subscription {
	t.Helper()
	subscription := t.Subscribe(pkg)
	t.Eventually(func() []corev1.ConfigMap {
		return List(t, &corev1.ConfigMapList{}, client.InNamespace("olm")).Items
	}).Should(ContainElement(HaveField("Data", ContainElement(ContainSubstring(string(csv.UID))))))
	return subscription
}

func TestEditsToAConfigMapThatOLMInstalledSurviveTheFirstUpgrade(test *testing.T) {
	test.Parallel()
	for title, c := range map[string]struct{ editedUnderOLM, upgradeOnOffer bool }{
		"edited under OLM":                       {editedUnderOLM: true},
		"edited after the takeover":              {},
		"edited under OLM with an upgrade ready": {editedUnderOLM: true, upgradeOnOffer: true},
	} {
		test.Run(title, func(test *testing.T) {
			t := beginWithGroup(test)
			shipped := func(value string) *corev1.ConfigMap {
				return configMap("settings", map[string]string{"edited": value, "untouched": value})
			}
			bundles := []publish.Files{
				t.Bundle(t.CSV("1.0.0"), shipped("1")),
				t.Bundle(t.CSV("1.1.0", Replaces(name(t, "1.0.0"))), shipped("2")),
			}
			csv := createCSVAsOLM(t, t.NS, "1.0.0")
			settings := &corev1.ConfigMap{ObjectMeta: olmOwnedMeta(t, csv, "settings"), Data: shipped("1").Data}
			createAsOLM(t, settings)
			t.Succeeds(csv.Name)
			edit := func() { t.Edit(settings, func() { settings.Data["edited"] = "mine" }) }

			if c.editedUnderOLM {
				edit()
			}
			if c.upgradeOnOffer {
				t.Catalog(bundles...)
				t.Subscribe(t.NS)
			} else {
				t.Catalog(bundles[0])
				subscribeAndAwaitAdoption(t, t.NS, csv)
				if !c.editedUnderOLM {
					edit()
				}
				t.Publish(bundles...)
			}

			t.Ready(t.Subscription(t.NS), "Running", name(t, "1.1.0")+" is running")
			t.Expect(Get(t, settings).Data).To(HaveKeyWithValue("edited", "mine"))
			// An upgrade that comes before the adoption cannot tell which values are edits, and may keep them all.
			if !c.upgradeOnOffer {
				t.Expect(settings.Data).To(HaveKeyWithValue("untouched", "2"))
			}
		})
	}
}

// This runs alone, since an adopted object never goes while any operator in the cluster awaits its adoption.
func TestAClusterRoleThatTwoAdoptedInstallsShipDifferentlyGoesWithTheLast(test *testing.T) {
	t := alone(test)
	pkg := t.NS
	role := clusterRole(pkg, Rule("nodes"))
	// OLM sets olm.owner, and no other owner label, when a plan finds its ClusterRole already there.
	role.Labels = map[string]string{"olm.managed": "true", "olm.owner": name(t, "1.1.0")}
	createAsOLM(t, role)
	adopt := func(in *T, release string, rule rbacv1.PolicyRule) *olm.Subscription {
		in.Group(in.NS)
		in.Catalog(publish.Bundle(pkg, NewCSV(pkg, release), clusterRole(pkg, rule)))
		return subscribeAndAwaitAdoption(in, pkg, createCSVAsOLM(in, pkg, release))
	}
	other := t.In(t.Namespace(nil))
	overwritten := adopt(other, "1.0.0", Rule("pods"))
	live := adopt(t, "1.1.0", Rule("nodes"))
	t.Expect(Get(t, role).Rules).To(ConsistOf(Rule("nodes")), "adoption changes no rules")

	uninstallAndWait(t, live, name(t, "1.1.0"))
	expectNeverDeleted(t, role)

	uninstallAndWait(other, overwritten, name(t, "1.0.0"))
	t.Gone(role)
}

// This runs alone, since an operator elsewhere that awaits its adoption would hide the fault.
func TestAdoptingAHandMadeCSVClaimsNoClusterRoleOfAnotherOperator(test *testing.T) {
	owner := alone(test)
	owner.Group(owner.NS)
	owner.Catalog(owner.Bundle(owner.CSV("1.0.0", Owns(owner.CRD()), ClusterPermits(Rule("nodes"))), owner.CRD()))
	owner.Ready(owner.Subscribe(owner.NS), "Running", "")
	// One has the operator's owner labels. The other, for the users of its API, has only olm.managed.
	forOperator := &List(owner, &rbacv1.ClusterRoleList{}, ownedBy(owner.CSV("1.0.0"))).Items[0]
	forUsers := Await(owner, clusterRole(owner.CRD().Name+"-v1-view"))

	t := owner.In(owner.Namespace(nil))
	t.Group(t.NS)
	t.Catalog(t.Bundle(t.CSV("1.0.0"),
		clusterRole(forOperator.Name, forOperator.Rules...), clusterRole(forUsers.Name, forUsers.Rules...)))
	csv := createCSVAsOLM(t, t.NS, "1.0.0")
	uninstallAndWait(t, subscribeAndAwaitAdoption(t, t.NS, csv), csv.Name)

	for _, before := range []*rbacv1.ClusterRole{forOperator, forUsers} {
		after := clusterRole(before.Name)
		t.Expect(t.Read(after)).To(Succeed(), "the other operator's ClusterRole was deleted")
		t.Expect(after.UID).To(Equal(before.UID), "ClusterRole %s was deleted and repaired", before.Name)
		t.Expect(after.Annotations).To(Equal(before.Annotations))
	}
}

// olmRBAC returns the role and the binding that OLM makes for a CSV's permission. They are cluster-wide unless the
// metadata has a namespace.
func olmRBAC(t *T, csv *CSV, meta metav1.ObjectMeta, rules []rbacv1.PolicyRule) (role, binding client.Object) {
	labelled := func(hashed any) metav1.ObjectMeta {
		hash := map[string]string{"olm.permissions.hash": naming.Hash(naming.JSON(hashed))}
		meta.Labels = naming.Merge(olmPackageLabels(t, t.NS), naming.CSVOwner(csv).Labels(), hash)
		return *meta.DeepCopy()
	}
	subjects := []rbacv1.Subject{{Kind: "ServiceAccount", Name: Account, Namespace: t.NS}}
	ref := rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: meta.Name}
	if meta.Namespace != "" {
		ref.Kind = "Role"
	}
	roleMeta, bindingMeta := labelled(rules), labelled(map[string]any{"RoleRef": ref, "Subjects": subjects})
	if meta.Namespace != "" {
		return &rbacv1.Role{ObjectMeta: roleMeta, Rules: rules},
			&rbacv1.RoleBinding{ObjectMeta: bindingMeta, RoleRef: ref, Subjects: subjects}
	}
	return &rbacv1.ClusterRole{ObjectMeta: roleMeta, Rules: rules},
		&rbacv1.ClusterRoleBinding{ObjectMeta: bindingMeta, RoleRef: ref, Subjects: subjects}
}

// createPromotedRBACAsOLM creates the RBAC of a CSV in an all-namespaces group, and returns the promoted part of it.
func createPromotedRBACAsOLM(t *T, csv *CSV) (promotedRole, promotedBinding client.Object) {
	t.Helper()
	strategy := csv.Spec.InstallStrategy.StrategySpec
	for _, permission := range strategy.ClusterPermissions {
		hash := naming.HashJSON(map[string]any{"name": csv.Name, "namespace": t.NS, "permission": permission})
		role, binding := olmRBAC(t, csv, Named(naming.Hashed(csv.Name, hash)), permission.Rules)
		createAsOLM(t, role, binding)
	}
	permission := strategy.Permissions[0]
	hash := naming.HashJSON(map[string]any{"name": csv.Name, "permission": permission})
	roleName := naming.Hashed(csv.Name+"-"+Account, hash)
	role, binding := olmRBAC(t, csv, olmOwnedMeta(t, csv, roleName), permission.Rules)

	// OLM adds the right to read namespaces, and copies the labels, hashes included.
	readNamespaces := Rule("namespaces")
	readNamespaces.Verbs = []string{"get", "list", "watch"}
	promotedRole, promotedBinding = olmRBAC(t, csv, Named(roleName), append(permission.Rules, readNamespaces))
	promotedRole.SetLabels(role.GetLabels())
	promotedBinding.SetLabels(binding.GetLabels())
	createAsOLM(t, role, binding, promotedRole, promotedBinding)
	return promotedRole, promotedBinding
}

func TestRolesThatOLMPromotedNeedlesslyStayUntilTheirCSVGoes(test *testing.T) {
	test.Parallel()
	for title, options := range map[string][]Option{
		"empty permissions":   {Permits([]rbacv1.PolicyRule{}...)},
		"covered permissions": {Permits(Rule("pods")), ClusterPermits(Rule("pods"))},
	} {
		test.Run(title, func(test *testing.T) {
			t := begin(test)
			t.Group()
			t.Catalog(t.Bundle(t.CSV("1.0.0", options...)))
			csv := createCSVAsOLM(t, t.NS, "1.0.0", options...)
			role, binding := createPromotedRBACAsOLM(t, csv)
			// The CSV waits for its account, so it is installed only once all that OLM left is there.
			createAsOLM(t, &corev1.ServiceAccount{ObjectMeta: olmOwnedMeta(t, csv, Account)})
			subscription := subscribeAndAwaitAdoption(t, t.NS, csv)
			t.Ready(subscription, "Running", "")

			t.Consistently(t.Can).WithArguments(Account, "list", "", "namespaces", "").
				Should(BeTrue(), "the account can no longer read namespaces")

			uninstallAndWait(t, subscription, csv.Name)
			t.Gone(role, binding)
		})
	}
}

func TestAConfigMapThatOLMInstalledOutlivesAReleaseThatDropsItThoughItsBundleIsGone(test *testing.T) {
	t := beginWithGroup(test)
	csv := createCSVAsOLM(t, t.NS, "1.0.0")
	settings := &corev1.ConfigMap{ObjectMeta: olmOwnedMeta(t, csv, "settings"), Data: map[string]string{"edited": "mine"}}
	createAsOLM(t, settings)
	t.Succeeds(csv.Name)
	t.Catalog(t.Bundle(t.CSV("1.1.0", Replaces(csv.Name))))

	t.Ready(t.Subscribe(t.NS), "Running", name(t, "1.1.0")+" is running")
	expectNeverDeleted(t, settings)
	t.Expect(Get(t, settings).Labels).To(HaveKey("davit.dev/left-behind"))
}
