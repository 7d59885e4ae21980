package api_test

import (
	"strings"
	"sync/atomic"
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	. "davit.dev/davit/test/harness"
)

// secondWidgetTenant is the test in another namespace, which targets itself.
func secondWidgetTenant(t *T) *T {
	other := t.In(t.Namespace(nil))
	other.Group(other.NS)
	return other
}

// installBeforeV1IsWithdrawn runs 1.0.0, which owns v1, with a 1.1.0 on offer that no longer serves it.
func installBeforeV1IsWithdrawn(t *T) {
	t.Helper()
	withdrawn := servedWidgets("v1", "colour")
	withdrawn.Served = false
	first, next := plainRelease(storedWidgets("v1", "colour")), plainRelease(withdrawn, storedWidgets("v2", "colour"))
	installFirstWidgetRelease(t, first.bundle(t, "1.0.0"), next.bundle(t, "1.1.0"))
	storeWidgetSpecs(t, "v1", t.NS, numberedWidgetSpecs(1, "colour"))
}

// planSpeaksOrCompletes waits until Davit has tried a plan, and has either finished it or said why not.
func planSpeaksOrCompletes(t *T, plan *olm.InstallPlan) {
	t.Helper()
	t.Until(plan, func(g Gomega) {
		g.Expect(plan.Status).To(Or(
			HaveField("Phase", olm.InstallPlanPhaseComplete),
			HaveField("Message", Not(BeEmpty())),
		))
	})
}

// expectHeldForV1 expects a plan to wait for the CSV that uses v1, and to have left v1 alone.
func expectHeldForV1(t *T, plan *olm.InstallPlan, subscription *olm.Subscription, user *CSV) {
	t.Helper()
	planSpeaksOrCompletes(t, plan)
	t.Expect(Get(t, t.CRD()).Spec.Versions[0].Served).To(BeTrue(), "%s has lost v1", user.Name)
	t.Expect(plan.Status.Phase).To(Equal(olm.InstallPlanPhaseInstalling), plan.Status.Message)
	t.Expect(plan.Status.GetCondition(olm.InstallPlanInstalled).Reason).To(BeEquivalentTo("APIInUse"))
	t.Expect(plan.Status.Message).To(ContainSubstring(user.Namespace + "/" + user.Name))
	t.Shows(subscription, "Ready", "InstallPlanBlocked", user.Namespace+"/"+user.Name)
	t.Expect(readWidgetSpecs(t, "v1")).To(Equal(numberedWidgetSpecs(1, "colour")))
	neverFailed(t, user)
}

func TestASecondInstallWaitsForTheFirstToLeaveAVersionThatItWouldStopServing(test *testing.T) {
	t := beginWithGroup(test)
	installBeforeV1IsWithdrawn(t)
	other := secondWidgetTenant(t)
	other.Create(NewSource(other.Meta("catalog"), t.CatalogImage()))
	subscription := other.Subscribe(t.NS)
	expectHeldForV1(t, awaitWidgetPlan(other, name(t, "1.1.0")), subscription, t.CSV("1.0.0"))
	t.Expect(originals(other)).To(BeEmpty())

	widgetUpgradeFinishes(t, beginWidgetUpgrade(t))
	other.Shows(subscription, "Ready", "Running", name(t, "1.1.0"))
	t.Expect(readWidgetSpecs(t, "v2")).To(Equal(numberedWidgetSpecs(1, "colour")))
}

func TestAnUpgradeWaitsForAnotherOperatorThatRequiresAVersionThatItWouldStopServing(test *testing.T) {
	t := beginWithGroup(test)
	installBeforeV1IsWithdrawn(t)
	dependent := secondWidgetTenant(t).Install("1.0.0", Requires(t.CRD("v1")))
	plan := beginWidgetUpgrade(t)
	expectHeldForV1(t, plan, t.Subscription(t.NS), dependent)

	t.Delete(dependent)
	widgetUpgradeFinishes(t, plan)
}

// alongsideMarks lists the CSVs that the test's CRD says it was installed with, as NAMESPACE/NAME.
func alongsideMarks(t *T) []string {
	t.Helper()
	var marks []string
	for key, csv := range Get(t, t.CRD()).Annotations {
		if strings.HasPrefix(key, "operatorframework.io/installed-alongside-") {
			marks = append(marks, csv)
		}
	}
	return marks
}

// offerWidgetsTwice gives the test's namespace and a second one the same release, which ships the test's CRD.
func offerWidgetsTwice(t *T) (other *T, csv string) {
	t.Helper()
	other = secondWidgetTenant(t)
	t.Catalog(widgetBundle(t, "1.0.0", t.CRD()))
	other.Create(NewSource(other.Meta("catalog"), t.CatalogImage()))
	return other, name(t, "1.0.0")
}

func TestPlansWaitForACRDThatIsBeingDeletedAndBothMarkTheNewOne(test *testing.T) {
	t := beginWithGroup(test)
	other, csv := offerWidgetsTwice(t)
	dying, holder := t.CRD(), t.Widget("v1", "holder", "red")
	holder.SetFinalizers([]string{"example.com/hold"})
	t.Create(dying)
	t.Eventually(func() error { return t.Client.Create(t.Ctx, holder) }).Should(Succeed())
	t.Delete(dying)
	t.Until(holder, func(g Gomega) { g.Expect(holder.GetDeletionTimestamp()).NotTo(BeNil()) })

	for _, tenant := range []*T{t, other} {
		tenant.Subscribe(t.NS)
		planSpeaksOrCompletes(tenant, awaitWidgetPlan(tenant, csv))
	}
	marksOnTheDying := alongsideMarks(t)
	t.Edit(holder, func() { holder.SetFinalizers(nil) })
	crd := t.CRD()
	t.Until(crd, func(g Gomega) { g.Expect(crd.UID).NotTo(Equal(dying.UID)) })
	for _, tenant := range []*T{t, other} {
		tenant.Plan(tenant.Subscription(t.NS), olm.InstallPlanPhaseComplete)
		tenant.Succeeds(csv)
	}
	t.Expect(alongsideMarks(t)).To(ConsistOf(t.NS+"/"+csv, other.NS+"/"+csv))
	t.Expect(marksOnTheDying).To(BeEmpty(), "a plan wrote to a CRD that was being deleted")
}

func TestAPlanKeepsTheMarkOfAnotherThatHasWrittenTheCRDAndNotYetItsCSV(test *testing.T) {
	t := beginWithGroup(test)
	other, csv := offerWidgetsTwice(t)
	var released atomic.Bool
	writeInterceptor{
		operation: admissionv1.Create,
		group:     olm.GroupName,
		resource:  "clusterserviceversions",
		namespace: t.NS,
		name:      csv,
		dryRun:    func() error { return t.Client.Create(t.Ctx, t.CSV("1.0.0"), client.DryRunAll) },
		admit:     func([]byte) bool { return released.Load() },
	}.start(t)
	held := t.Subscribe(t.NS)
	t.Shows(held, "Ready", "InstallPlanBlocked", "the test holds this write")
	t.Expect(alongsideMarks(t)).To(ConsistOf(t.NS + "/" + csv))

	other.Plan(other.Subscribe(t.NS), olm.InstallPlanPhaseComplete)
	// A mark that is put back later would have left the CRD unguarded meanwhile.
	marksMeanwhile := alongsideMarks(t)
	released.Store(true)
	t.Plan(held, olm.InstallPlanPhaseComplete)
	t.Succeeds(csv)
	t.Expect(alongsideMarks(t)).To(ConsistOf(t.NS+"/"+csv, other.NS+"/"+csv))
	t.Expect(marksMeanwhile).To(ConsistOf(t.NS+"/"+csv, other.NS+"/"+csv))
}

func TestDeleteDataSparesTheObjectsOfAnInstallThatNeverRan(test *testing.T) {
	test.Parallel()
	for title, crdIsTheUsers := range map[string]bool{"the user's CRD": true, "the plan's CRD": false} {
		test.Run(title, func(test *testing.T) {
			t := beginWithGroup(test)
			if crdIsTheUsers {
				t.Create(t.CRD())
			}
			t.Catalog(widgetBundle(t, "1.0.0", t.CRD(), neverReady))
			t.Plan(t.Subscribe(t.NS), olm.InstallPlanPhaseComplete)
			csv := t.CSV("1.0.0")
			t.Reaches(csv, olm.CSVPhaseInstalling)
			widget := storeWidget(t)

			result := runOnWidgetOperator(t, "uninstall", "--delete-data", "--yes")
			t.Expect(result.Code).To(BeZero(), result.Progress)
			t.Expect(t.Exists(csv)).To(BeFalse())
			t.Expect(t.Exists(widget)).To(BeTrue(), "the Widget was deleted")
			t.Expect(Get(t, t.CRD()).DeletionTimestamp).To(BeNil())
		})
	}
}

func TestDeleteDataSparesACRDThatIsNotTheOperators(test *testing.T) {
	t := beginWithGroup(test)
	t.Create(t.CRD())
	t.Catalog(widgetBundle(t, "1.0.0", t.CRD()))
	t.Shows(t.Subscribe(t.NS), "Ready", "Running", "")
	widget := storeWidget(t)

	result := runOnWidgetOperator(t, "uninstall", "--delete-data", "--yes")
	t.Expect(result.Code).To(BeZero(), result.Progress)
	t.Expect(t.Exists(widget)).To(BeFalse())
	t.Expect(Get(t, t.CRD()).DeletionTimestamp).To(BeNil())
}
