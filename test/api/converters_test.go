package api_test

import (
	"path/filepath"
	"sync/atomic"
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	. "davit.dev/davit/test/harness"
)

// sizedWidget has a field that the operand's converter passes on, and that v2 has no place for.
var sizedWidget = widgetSpecs{"sized": {"colour": "red", "size": "big"}}

func TestAValueThatTheConverterHasNoPlaceForIsAskedAbout(test *testing.T) {
	test.Parallel()
	v1, v2 := storedWidgets("v1", "colour", "size"), servedWidgets("v2", "color")
	for title, first := range map[string]widgetRelease{"running": convertingRelease(v1, v2), "new": plainRelease(v1)} {
		test.Run(title, func(test *testing.T) {
			t := begin(test)
			t.Group()
			next := convertingRelease(stubbedV1(), storedWidgets("v2", "color"))
			installFirstWidgetRelease(t, first.bundle(t, "1.0.0"), next.bundle(t, "1.1.0"))
			storeWidgetSpecs(t, "v1", t.NS, sizedWidget)

			plan := beginWidgetUpgrade(t)
			t.Ready(t.Subscription(t.NS), "RequiresApproval", "values of spec.size (1 in "+t.NS+");")
			t.Expect(readWidgetSpecs(t, "v1")).To(Equal(sizedWidget))
			t.Expect(widgetStorageVersion(Get(t, t.CRD()))).To(Equal("v1"))

			saved := filepath.Join(t.TempDir(), "saved.json")
			t.Expect(runOnWidgetOperator(t, "approve", "--allow-data-loss", "--save-to", saved)).To(HaveField("Code", 0))
			widgetUpgradeFinishes(t, plan)
			t.Expect(readWidgetSpecs(t, "v2")).To(Equal(widgetSpecs{"sized": {"color": "red"}}))
		})
	}
}

func TestAnUninstallKeepsConversionOnRatherThanMigrateAValueAway(test *testing.T) {
	t := alone(test) // Its Widget holds up the deletion of namespaces.
	t.Group()
	crd := defineWidgets(t, storedWidgets("v1", "colour", "size"), servedWidgets("v2", "color"))
	t.Create(crd)
	csv := t.Install("1.0.0", Owns(crd), Converts(crd))
	storeWidgetSpecs(t, "v1", t.NS, sizedWidget)
	t.Edit(crd, func() { crd.Spec.Versions[0].Storage, crd.Spec.Versions[1].Storage = false, true })

	t.Delete(csv)
	t.Gone(csv)
	t.Expect(Get(t, crd).Spec.Conversion.Strategy).To(Equal(extensionsv1.WebhookConverter))
	t.Expect(crd.Annotations).To(HaveKeyWithValue("davit.dev/conversion-kept", ContainSubstring("would drop spec.size")))

	t.Install("1.0.0", Owns(crd), Converts(crd))
	t.Eventually(widgetLister(t, "v1")).Should(Equal(sizedWidget))
	t.Delete(crd)
	t.Gone(crd)
}

func TestARollbackIsRefusedIfTheEarlierReleaseCouldNotConvertWhatIsStored(test *testing.T) {
	t := begin(test)
	t.Group()
	unserved := servedWidgets("v2", "color")
	unserved.Served = false
	first := plainRelease(unserved, storedWidgets("v1", "colour"))
	next := convertingRelease(servedWidgets("v1", "colour"), storedWidgets("v2", "color"))
	installFirstWidgetRelease(t, first.bundle(t, "1.0.0"), next.bundle(t, "1.1.0"))
	specs := numberedWidgetSpecs(1, "colour")
	storeWidgetSpecs(t, "v1", t.NS, specs)
	widgetUpgradeFinishes(t, beginWidgetUpgrade(t))

	subscription := t.Subscription(t.NS)
	t.Annotate(subscription, "davit.dev/version", "1.0.0", "davit.dev/downgrade", "allow")
	t.Ready(subscription, "InstallPlanFailed", "the earlier release uses v1 and has no converter")
	t.Expect(readWidgetSpecs(t, "v1")).To(Equal(specs))
}

func TestAReleaseMendsAnOperatorWhoseConverterIsDown(test *testing.T) {
	t := begin(test)
	t.Group()
	first := convertingRelease(storedWidgets("v1", "colour"), servedWidgets("v2", "color"))
	crd := defineWidgets(t, stubbedV1(), storedWidgets("v2", "color"))
	installFirstWidgetRelease(t, first.bundle(t, "1.0.0"), widgetBundle(t, "1.1.0", crd, Deploys("mended"), Converts(crd)))
	storeWidgetSpecs(t, "v1", t.NS, widgetSpecs{"kept": {"colour": "red"}})
	service := &corev1.Service{ObjectMeta: t.Meta("app-service")}
	t.Edit(service, func() { metav1.SetMetaDataAnnotation(&service.ObjectMeta, unready, "true") })
	t.Eventually(func() error {
		return t.Read(t.FromYAML(`{apiVersion: v1, kind: Endpoints, metadata: {name: app-service}}`))
	}).ShouldNot(Succeed())

	widgetUpgradeFinishes(t, beginWidgetUpgrade(t))
	t.Expect(readWidgetSpecs(t, "v2")).To(Equal(widgetSpecs{"kept": {"color": "red"}}))
}

func TestObjectsCanBeAppliedAfterTheVersionThatTheyWereAppliedAtHasGone(test *testing.T) {
	test.Parallel()
	for title, first := range map[string]widgetRelease{
		"stored":      plainRelease(storedWidgets("v1", "colour")),
		"only served": plainRelease(servedWidgets("v1", "colour"), storedWidgets("v2", "colour")),
	} {
		test.Run(title, func(test *testing.T) {
			t := beginWithGroup(test)
			next := plainRelease(storedWidgets("v2", "colour"))
			installFirstWidgetRelease(t, first.bundle(t, "1.0.0"), next.bundle(t, "1.1.0"))
			apply := func(version, manager, colour string) error {
				widget := t.Widget(version, "applied", colour)
				_, err := widgetsAPI(t, version).Namespace(t.NS).Apply(t.Ctx, "applied", widget, metav1.ApplyOptions{FieldManager: manager})
				return err
			}
			t.Eventually(apply).WithArguments("v1", "flux", "red").Should(Succeed())

			widgetUpgradeFinishes(t, beginWidgetUpgrade(t))
			t.Expect(apply("v2", "other", "blue")).To(MatchError(ContainSubstring(`conflict with "flux"`)))
			t.Expect(apply("v2", "flux", "blue")).To(Succeed())
		})
	}
}

func TestAMigrationRefusesWritesThroughAVersionThatIsGoingUntilItIsCancelled(test *testing.T) {
	t := beginWithGroup(test)
	first, next := plainRelease(storedWidgets("v1", "colour", "size")), plainRelease(storedWidgets("v2", "colour"))
	installFirstWidgetRelease(t, first.bundle(t, "1.0.0"), next.bundle(t, "1.1.0"))
	storeWidgetSpecs(t, "v1", t.NS, widgetSpecs{"held": {"colour": "red"}})
	var released atomic.Bool
	writeInterceptor{
		operation: "UPDATE", group: t.APIGroup(), resource: "widgets", namespace: t.NS, name: "held",
		dryRun: func() error {
			options := metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}}
			_, err := widgetsAPI(t, "v1").Namespace(t.NS).Patch(t.Ctx, "held", "application/merge-patch+json", []byte("{}"), options)
			return err
		},
		admit: func([]byte) bool { return released.Load() },
	}.start(t)
	plan, subscription := beginWidgetUpgrade(t), t.Subscription(t.NS)
	t.Ready(subscription, "InstallPlanBlocked", "held up by: Widget "+t.NS+"/held")
	t.Expect(createWidget(t, "v1", t.NS, "sized", sizedWidget["sized"])).To(MatchError(ContainSubstring("Davit is changing this API")))

	t.Annotate(subscription, "davit.dev/version", "1.0.0")
	t.Gone(plan)
	t.Ready(subscription, "Running", name(t, "1.0.0"))
	released.Store(true)
	storeWidgetSpecs(t, "v1", t.NS, sizedWidget)
	t.Expect(readWidgetSpecs(t, "v1")).To(Equal(widgetSpecs{"held": {"colour": "red"}, "sized": sizedWidget["sized"]}))
	t.Expect(Get(t, t.CRD()).Annotations).NotTo(HaveKey("davit.dev/migration"))
}

func TestANullThatWouldReadAsADefaultIsAskedAbout(test *testing.T) {
	t := beginWithGroup(test)
	release := func(nullable bool) *widgetDefinition {
		crd := defineWidgets(t, storedWidgets("v1"))
		widgetFields(crd)["keep"] = widgetSchema{Type: "string", Nullable: nullable, Default: &extensionsv1.JSON{Raw: []byte(`"all"`)}}
		return crd
	}
	installFirstWidgetRelease(t, widgetBundle(t, "1.0.0", release(true)), widgetBundle(t, "1.1.0", release(false)))
	storeWidgetSpecs(t, "v1", t.NS, widgetSpecs{"null": {"keep": nil}, "unset": {}})
	plan := beginWidgetUpgrade(t)
	planComesToRest(t, plan)
	t.Expect(plan.Status.Phase).To(Equal(olm.InstallPlanPhaseRequiresApproval))
	t.Expect(plan.Status.Message).To(ContainSubstring("spec.keep (1 in " + t.NS + ")"))
}

func TestAMigrationIsFinishedThoughItsSubscriptionIsPausedAndItsStorageVersionIsNotServed(test *testing.T) {
	t := beginWithGroup(test)
	hub := storedWidgets("v2", "colour")
	hub.Served = false
	first, next := plainRelease(storedWidgets("v1", "colour")), plainRelease(hub, servedWidgets("v3", "colour"))
	installFirstWidgetRelease(t, first.bundle(t, "1.0.0"), next.bundle(t, "1.1.0"))
	specs := numberedWidgetSpecs(2, "colour")
	storeWidgetSpecs(t, "v1", t.NS, specs)
	plan, subscription := beginWidgetUpgrade(t), t.Subscription(t.NS)
	t.Until(plan, func(g Gomega) { g.Expect(plan.Status.Message).To(HavePrefix("migrating")) })

	t.Annotate(subscription, "davit.dev/paused", "true")
	t.Plan(subscription, olm.InstallPlanPhaseComplete)
	t.Expect(readWidgetSpecs(t, "v3")).To(Equal(specs))
}
