package api_test

import (
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	operatorsv2 "github.com/operator-framework/api/pkg/operators/v2"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

// awaitRunningOr waits until an install has either gone through or stopped for the given reason.
// A test can then report the harm that was done, instead of timing out on a refusal that never comes.
func awaitRunningOr(t *T, subscription *olm.Subscription, reason string) {
	t.Helper()
	t.Until(subscription, func(g Gomega) {
		ready := subscription.Status.GetCondition("Ready")
		g.Expect(ready.Reason).To(BeElementOf("Running", reason), ready.Message)
	})
}

// expectHandOverRequest checks that a plan has stopped at an object, given as "Kind name", before installing anything.
func expectHandOverRequest(t *T, subscription *olm.Subscription, object, field string) {
	t.Helper()
	plan := t.Plan(subscription, olm.InstallPlanPhaseRequiresApproval)
	t.Expect(plan.Spec.Approved).To(BeTrue(), "an automatic plan stays approved, which does not hand anything over")
	t.Expect(plan.Status.GetCondition(olm.InstallPlanInstalled).Reason).To(BeEquivalentTo("ObjectNotOwned"))
	t.Expect(plan.Status.Message).To(ContainSubstring(object))
	t.Expect(plan.Status.Message).To(ContainSubstring(field))
	t.Expect(plan.Status.Message).To(ContainSubstring("davit.dev/hand-over-to=" + t.NS + "/" + t.NS))
	t.Ready(subscription, "RequiresApproval", plan.Status.Message)
	t.Expect(originals(t)).To(BeEmpty())
}

// expectNeverDeleted checks that an object is still the one that was last read, and stays so.
// It compares UIDs, because a repair soon hides a deletion.
func expectNeverDeleted(t *T, object client.Object) {
	t.Helper()
	uid := object.GetUID()
	t.Consistently(func() (types.UID, error) {
		err := t.Read(object)
		return object.GetUID(), err
	}).Should(Equal(uid), "%T %s was deleted", object, object.GetName())
}

// uninstallAndWait deletes a Subscription and its CSV, and waits for the CSV's finalizer.
func uninstallAndWait(t *T, subscription *olm.Subscription, csvName string) {
	t.Helper()
	csv := &CSV{ObjectMeta: t.Meta(csvName)}
	t.Delete(subscription, csv)
	t.Gone(csv)
}

func serviceWithPort(name, portName string, port int32) *corev1.Service {
	return &corev1.Service{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Service"},
		ObjectMeta: Named(name),
		Spec: corev1.ServiceSpec{
			Selector: map[string]string{"app": "app"},
			Ports:    []corev1.ServicePort{{Name: portName, Port: port}},
		},
	}
}

func TestAPlanStopsAtAUsersObjectUntilItIsHandedOver(test *testing.T) {
	test.Parallel()
	type clash struct {
		users   client.Object
		shipped []any
		// field is where the two differ, and value reads it from the user's object.
		field string
		value func() any
	}
	for kind, arrange := range map[string]func(*T) clash{
		"Deployment": func(t *T) clash {
			users := &appsv1.Deployment{ObjectMeta: t.Meta("app"), Spec: DeploymentSpec("app")}
			users.Spec.Template.Spec.Containers[0].Image = "registry.example/users/app:1"
			image := func() any { return users.Spec.Template.Spec.Containers[0].Image }
			return clash{users: users, field: "spec", value: image}
		},
		"Service": func(t *T) clash {
			users, shipped := serviceWithPort("web", "http", 80), serviceWithPort("web", "http", 80)
			users.Namespace = t.NS
			users.Spec.Selector["app"] = "shop"
			selector := func() any { return users.Spec.Selector["app"] }
			return clash{users: users, shipped: []any{shipped}, field: "selector", value: selector}
		},
		"ClusterRole": func(t *T) clash {
			users, shipped := clusterRole(t.NS, Rule("pods")), clusterRole(t.NS, Rule("nodes"))
			resource := func() any { return users.Rules[0].Resources[0] }
			return clash{users: users, shipped: []any{shipped}, field: "rules", value: resource}
		},
	} {
		test.Run(kind, func(test *testing.T) {
			t := beginWithGroup(test)
			c := arrange(t)
			t.Create(c.users)
			before := c.value()
			t.Catalog(t.Bundle(append(c.shipped, t.CSV("1.0.0", Owns(t.CRD())), t.CRD())...))
			subscription := t.Subscribe(t.NS)

			awaitRunningOr(t, subscription, "RequiresApproval")
			t.Must(t.Read(c.users))
			t.Expect(c.value()).To(Equal(before), "the user's %s was overwritten", kind)
			t.Expect(c.users.GetOwnerReferences()).To(BeEmpty())
			t.Expect(c.users.GetLabels()).To(BeEmpty())
			t.Expect(t.Exists(t.CRD())).To(BeFalse(), "a CRD is a plan's first write")
			expectHandOverRequest(t, subscription, kind+" "+c.users.GetName(), c.field)

			t.Edit(c.users, func() {
				c.users.SetAnnotations(map[string]string{"davit.dev/hand-over-to": t.NS + "/" + t.NS})
			})
			t.Ready(subscription, "Running", "")
			t.Must(t.Read(c.users))
			t.Expect(c.value()).NotTo(Equal(before))

			uninstallAndWait(t, subscription, name(t, "1.0.0"))
			t.Gone(c.users)
		})
	}
}

func TestASecondPackageStopsAtAClusterRoleThatTheFirstShipsWithOtherRules(test *testing.T) {
	first := beginWithGroup(test)
	second := first.In(first.Namespace(nil))
	second.Group(second.NS)
	first.Catalog(first.Bundle(first.CSV("1.0.0"), clusterRole(first.NS, Rule("pods"))))
	second.Catalog(second.Bundle(second.CSV("1.0.0"), clusterRole(first.NS, Rule("nodes"))))
	first.Ready(first.Subscribe(first.NS), "Running", "")
	before := Get(first, clusterRole(first.NS))

	subscription := second.Subscribe(second.NS)
	awaitRunningOr(second, subscription, "RequiresApproval")
	after := Get(first, clusterRole(first.NS))
	first.Expect(after.Rules).To(ConsistOf(Rule("pods")), "the first package's rules were overwritten")
	first.Expect(after.ResourceVersion).To(Equal(before.ResourceVersion))
	expectHandOverRequest(second, subscription, "ClusterRole "+first.NS, "rules")
}

func TestAWebhooksServiceKeepsThePortsThatTheBundleShipsUnderItsName(test *testing.T) {
	t := beginWithGroup(test)
	t.Catalog(t.Bundle(t.CSV("1.0.0", validates(t)), serviceWithPort("app-service", "metrics", 8080)))
	t.Ready(t.Subscribe(t.NS), "Running", "")
	service := &corev1.Service{ObjectMeta: t.Meta("app-service")}
	ports := func() (numbers []int32) {
		for _, port := range Get(t, service).Spec.Ports {
			numbers = append(numbers, port.Port)
		}
		return numbers
	}
	t.Consistently(ports).Should(ConsistOf(int32(443), int32(8080)))

	t.Returns(service)
	t.Eventually(ports).Should(ConsistOf(int32(443), int32(8080)))
}

func TestAUsersRoleWithTheNameOfACSVIsNotTakenForItsOperatorCondition(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.CSV("1.0.0")
	role := &rbacv1.Role{ObjectMeta: t.Meta(csv.Name), Rules: []rbacv1.PolicyRule{Rule("secrets")}}
	t.Create(role, csv)
	t.Until(&operatorsv2.OperatorCondition{ObjectMeta: t.Meta(csv.Name)})

	t.Consistently(func(g Gomega) {
		g.Expect(Get(t, role).Rules).To(ConsistOf(Rule("secrets")), "the user's Role was overwritten")
		g.Expect(role.OwnerReferences).To(BeEmpty())
		g.Expect(t.Can("default", "get", "", "secrets", t.NS)).
			To(BeFalse(), "the operator was bound to the user's Role")
	}).Should(Succeed())
}

func TestInstallsWhoseRecordNamesCollideEachKeepTheirOwn(test *testing.T) {
	t := begin(test)
	pkg, csvName := t.NS, name(t, "1.0.0")
	install := func(namespace string) (*T, *olm.Subscription, *rbacv1.ClusterRole) {
		twin, object := t.In(namespace), &corev1.Namespace{ObjectMeta: Named(namespace)}
		t.Gone(object) // With -count, the last run's may still be terminating.
		t.Create(object)
		t.Cleanup(func() { t.Delete(object) })
		twin.Group(namespace)
		role := clusterRole(pkg+"-"+namespace, Rule("nodes"))
		twin.Catalog(publish.Bundle(pkg, NewCSV(pkg, "1.0.0"), role))
		subscription := twin.Subscribe(pkg)
		twin.Ready(subscription, "Running", "")
		return twin, subscription, Get(t, role)
	}
	// These two have the same 64-bit FNV-1a hash, and so do they with any "/csv" appended.
	first, firstSubscription, firstRole := install("twin-efehnidmfkdapaca")
	second, secondSubscription, secondRole := install("twin-mannkkfniefbclco")

	uninstallAndWait(first, firstSubscription, csvName)
	expectNeverDeleted(t, secondRole)
	t.Gone(firstRole)

	// The second record must still be found, now that the name which it could not have is free.
	t.Returns(secondRole)
	uninstallAndWait(second, secondSubscription, csvName)
	t.Gone(secondRole)
}

func TestAUsersServiceThatEqualsTheBundlesIsLeftAlone(test *testing.T) {
	t := beginWithGroup(test)
	// The Go type writes the unset target port as 0, and the API server fills it in.
	service := &corev1.Service{ObjectMeta: t.Meta("metrics"), Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 80}}}}
	service.APIVersion, service.Kind = "v1", "Service"
	t.Catalog(t.Bundle(t.CSV("1.0.0"), service))
	t.Create(service)
	before := service.ResourceVersion

	subscription := t.Subscribe(t.NS)
	t.Ready(subscription, "Running", "")
	uninstallAndWait(t, subscription, name(t, "1.0.0"))
	expectNeverDeleted(t, service)
	t.Expect(Get(t, service).ResourceVersion).To(Equal(before))
}
