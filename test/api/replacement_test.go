package api_test

import (
	"testing"

	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	operatorsv2 "github.com/operator-framework/api/pkg/operators/v2"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
)

func TestAChainOfThreeEndsWithTheNewestAlone(test *testing.T) {
	t := beginWithGroup(test)
	t.Create(t.CRD("v1", "v2"))
	oldest := t.Install("1.0.0", Deploys("app", "old"), Owns(t.CRD("v1")))
	deployment := Get(t, app(t))
	uid := deployment.UID
	middle := t.CSV("2.0.0", Replaces(oldest.Name), Owns(t.CRD("v1")), Owns(t.CRD("v2")))
	newest := t.CSV("3.0.0", Replaces(middle.Name), Owns(t.CRD("v2")))
	t.Create(middle, newest)

	t.Reaches(newest, olm.CSVPhaseSucceeded)
	t.Gone(oldest, middle, &appsv1.Deployment{ObjectMeta: t.Meta("old")})
	t.Expect(Get(t, deployment).UID).To(Equal(uid))
	t.Expect(deployment.OwnerReferences).To(ConsistOf(naming.CSVReference(newest)))
	t.Eventually(t.Events).WithArguments(oldest).Should(ContainElements("Normal BeingReplaced: being replaced by csv: "+middle.Name, HavePrefix("Normal Replaced")))
}

func TestAReplacedCSVIsRepairedAndReturnsIfItsSuccessorGoes(test *testing.T) {
	t := beginWithGroup(test)
	old := t.Install("1.0.0", Deploys("app", "old"), Admits(olm.ValidatingAdmissionWebhook, "v.example.com", t.APIGroup(), "widgets"))
	next := t.CSV("2.0.0", Replaces(old.Name), Deploys("new"), neverReady)
	t.Create(next)
	t.Reaches(old, olm.CSVPhaseReplacing, olm.CSVReasonBeingReplaced)
	t.Reaches(next, olm.CSVPhaseInstalling)
	t.Returns(&appsv1.Deployment{ObjectMeta: t.Meta("old")})
	t.Returns(&corev1.Secret{ObjectMeta: t.Meta("app-service-cert")})
	atRest(t)

	t.Delete(next)
	neverFailed(t, old)
}

func TestAFailedCSVBlocksItsSuccessorUnlessTheGroupFailsForward(test *testing.T) {
	t := begin(test)
	group := t.Group(t.NS)
	old := t.CSV("1.0.0", neverReady, func(csv *CSV) { Spec(csv).ProgressDeadlineSeconds = new(int32(1)) })
	next := t.CSV("2.0.0", Replaces(old.Name))
	t.Create(old, next)
	t.Reaches(old, olm.CSVPhaseFailed)
	t.Consistently(func() olm.ClusterServiceVersionPhase { return Get(t, next).Status.Phase }).Should(Equal(olm.CSVPhasePending))

	t.Edit(group, func() { group.Spec.UpgradeStrategy = operatorsv1.UpgradeStrategyUnsafeFailForward })
	t.Reaches(next, olm.CSVPhaseSucceeded)
	t.Gone(old)
}

func TestACycleOfReplacementsHangsNothing(test *testing.T) {
	t := beginWithGroup(test)
	csvs := []*CSV{
		t.CSV("1.0.0", Deploys("a"), Replaces(name(t, "2.0.0"))), t.CSV("2.0.0", Deploys("b"), Replaces(name(t, "1.0.0"))),
		t.CSV("4.0.0", Deploys("c"), Replaces(name(t, "4.0.0"))),
	}
	// Neither may succeed before the cycle is closed.
	Requires(t.CRD())(csvs[0])
	Requires(t.CRD())(csvs[1])
	t.Create(csvs[0], csvs[1], csvs[2], t.CRD())
	for _, csv := range csvs {
		neverFailed(t, csv)
	}
}

func upgradeable(status metav1.ConditionStatus) []metav1.Condition {
	return []metav1.Condition{{Type: operatorsv2.Upgradeable, Status: status, Reason: "Test", Message: "migrating", LastTransitionTime: metav1.Now()}}
}

func TestAnOperatorConditionComesWithItsRightsAndReturns(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.CSV("1.0.0", Permits(Rule("pods")), ClusterPermits(Rule("nodes")))
	t.Create(csv)
	condition := Await(t, &operatorsv2.OperatorCondition{ObjectMeta: t.Meta(csv.Name)})
	t.Expect(condition.Spec.Deployments).To(Equal([]string{"app"}))
	t.Expect(condition.Spec.ServiceAccounts).To(Equal([]string{Account, Account}))
	t.Expect(metav1.IsControlledBy(condition, csv)).To(BeTrue())
	role := Await(t, &rbacv1.Role{ObjectMeta: t.Meta(csv.Name)})
	t.Expect(role.Rules).To(ConsistOf(And(HaveField("Verbs", []string{"get", "update", "patch"}), HaveField("ResourceNames", []string{csv.Name}))))
	t.Expect(Await(t, &rbacv1.RoleBinding{ObjectMeta: t.Meta(csv.Name)}).Subjects).To(ConsistOf(HaveField("Name", Account)))

	// The Deployment does not exist, since the CSV's requirements are unmet.
	t.Edit(condition, func() { condition.Spec.Conditions = upgradeable(metav1.ConditionFalse) })
	t.Until(condition, func(g Gomega) {
		g.Expect(condition.Status.Conditions).To(ConsistOf(HaveField("ObservedGeneration", condition.Generation)))
	})
	t.Returns(condition)
}

func TestTheUpgradeGate(test *testing.T) {
	test.Parallel()
	type condition = operatorsv2.OperatorCondition
	report := func(status metav1.ConditionStatus) func(*T, *condition) {
		return func(t *T, c *condition) { t.Edit(c, func() { c.Spec.Conditions = upgradeable(status) }) }
	}
	override := func(status metav1.ConditionStatus) func(*T, *condition) {
		return func(t *T, c *condition) { t.Edit(c, func() { c.Spec.Overrides = upgradeable(status) }) }
	}
	for title, c := range map[string]struct{ block, allow func(*T, *condition) }{
		"the operator":      {report(metav1.ConditionFalse), report(metav1.ConditionTrue)},
		"an override wins":  {report(metav1.ConditionFalse), override(metav1.ConditionTrue)},
		"an override holds": {override(metav1.ConditionUnknown), override(metav1.ConditionTrue)},
		"a stale status": {
			func(t *T, c *condition) {
				t.EditStatus(c, func() { c.Status.Conditions = upgradeable(metav1.ConditionTrue) })
			}, report(metav1.ConditionTrue),
		},
		"a withdrawn report": {report(metav1.ConditionFalse), func(t *T, c *condition) { t.Edit(c, func() { c.Spec.Conditions = nil }) }},
	} {
		test.Run(title, func(test *testing.T) {
			t := beginWithGroup(test)
			old := t.Install("1.0.0")
			gate := Await(t, &condition{ObjectMeta: t.Meta(old.Name)})
			c.block(t, gate)
			next := t.CSV("2.0.0", Replaces(old.Name))
			t.Create(next)
			t.Reaches(next, olm.CSVPhasePending, olm.CSVReasonOperatorConditionNotUpgradeable)
			t.Expect(next.Status.Message).To(HavePrefix("operator is not upgradeable: "))
			c.allow(t, gate)
			t.Reaches(next, olm.CSVPhaseSucceeded)
		})
	}
}

func TestAVersionGetsTimeToWriteItsConditionIfItsForerunnerDid(test *testing.T) {
	t := beginWithGroup(test)
	first := t.Install("1.0.0")
	gate := Await(t, &operatorsv2.OperatorCondition{ObjectMeta: t.Meta(first.Name)})
	t.Edit(gate, func() { gate.Spec.Conditions = upgradeable(metav1.ConditionTrue) })
	t.Until(gate, func(g Gomega) { g.Expect(gate.Status.Conditions).To(HaveLen(1)) })
	second := t.Install("2.0.0", Replaces(first.Name))
	third := t.CSV("3.0.0", Replaces(second.Name))
	t.Create(third)
	t.Reaches(third, olm.CSVPhasePending, olm.CSVReasonOperatorConditionNotUpgradeable)
	t.Expect(third.Status.Message).To(ContainSubstring("has 30s to write"))
	t.Reaches(third, olm.CSVPhaseSucceeded)
}
