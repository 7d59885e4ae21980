package api_test

import (
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/settings"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

func fails(csv *CSV) {
	neverReady(csv)
	Spec(csv).ProgressDeadlineSeconds = new(int32(1))
}

func storeWidget(t *T) *unstructured.Unstructured {
	t.Helper()
	widget := t.Widget("v1", "stored", "red")
	t.Eventually(func() error { return t.Client.Create(t.Ctx, widget) }).Should(Succeed())
	return widget
}

func specFields(t *T) map[string]extensionsv1.JSONSchemaProps {
	return Get(t, t.CRD()).Spec.Versions[0].Schema.OpenAPIV3Schema.Properties["spec"].Properties
}

func TestAFailedUpgradeIsRolledBackOnceAndItsFixFollows(test *testing.T) {
	t := beginWithGroup(test)
	newer := NewCRD(t.APIGroup(), []string{"colour", "color"}, "v1")
	newer.Spec.Versions[0].Schema.OpenAPIV3Schema.Properties["spec"].Properties["size"] = extensionsv1.JSONSchemaProps{Type: "string", Default: &extensionsv1.JSON{Raw: []byte(`"M"`)}}
	release := func(version, replaces string, crd *extensionsv1.CustomResourceDefinition, options ...Option) publish.Files {
		return t.Bundle(t.CSV(version, append(options, Owns(crd), Replaces(name(t, replaces)))...), crd,
			configMap("shared", map[string]string{"version": version}), configMap("only-"+version, nil))
	}
	bundles := []publish.Files{
		release("1.0.0", "0.1.0", t.CRD()), release("2.0.0", "1.0.0", newer, fails),
		release("2.0.1", "2.0.0", newer, Modes(olm.InstallModeTypeAllNamespaces)), release("2.0.2", "2.0.1", newer),
	}
	t.Catalog(bundles[0])
	subscription := t.Subscribe(t.NS, settings.OnFailure, settings.Rollback)
	t.Ready(subscription, settings.Running, "")
	widget, pods := storeWidget(t), t.Names(&corev1.PodList{}, client.InNamespace(t.NS))

	for i, failed := range []string{"2.0.0", "2.0.1"} {
		t.Publish(bundles[:i+2]...)
		t.Ready(subscription, settings.Running, name(t, "1.0.0")+" is running; "+name(t, failed)+" is held back: it failed and was rolled back")
		t.Expect(originals(t)).To(ConsistOf(name(t, "1.0.0")))
		t.Gone(&corev1.ConfigMap{ObjectMeta: t.Meta("only-" + failed)})
		t.Expect(Get(t, &corev1.ConfigMap{ObjectMeta: t.Meta("shared")}).Data).To(HaveKeyWithValue("version", "1.0.0"))
		t.Expect(specFields(t)).To(HaveKey("size"))
	}
	t.Expect(t.Names(&corev1.PodList{}, client.InNamespace(t.NS))).To(ContainElements(pods), "the old pod ran throughout")

	t.Publish(bundles...)
	t.Ready(subscription, settings.Running, name(t, "2.0.2")+" is running")
	t.Expect(originals(t)).To(ConsistOf(name(t, "2.0.2")))
	t.Expect(Get(t, widget).Object["spec"]).To(HaveKeyWithValue("colour", "red"))
	t.Shows(subscription, settings.RollbackAvailable, "LastHealthyVersion", "1.0.0")
}

func TestAVersionThatFailsOnProbationIsRolledBackFromTheRecord(test *testing.T) {
	t := beginWithGroup(test)
	t.Catalog(t.Bundle(t.CSV("1.0.0", Permits(Rule("pods"))), configMap("old", nil)))
	subscription := t.Subscribe(t.NS, settings.OnFailure, settings.Rollback, settings.Hold, "false")
	t.Ready(subscription, settings.Running, "")
	t.Annotate(subscription, settings.Hold, "true")
	// The catalog forgets the first version, and its image goes.
	t.Publish(t.Bundle(t.CSV("2.0.0", Replaces(name(t, "1.0.0")))))
	upgrade := t.Plan(subscription, olm.InstallPlanPhaseRequiresApproval)
	t.Must(t.Registry.Remove(t.Ctx, "registry.example/"+t.NS+"/"+t.NS+"-bundle:1.0.0"))
	t.Annotate(subscription, settings.Hold, "false", settings.MinHealthy, "1h")
	t.Ready(subscription, settings.RequiresApproval, upgrade.Name)
	t.Edit(upgrade, func() { upgrade.Spec.Approved = true })
	t.Ready(subscription, settings.Running, name(t, "2.0.0")+" is running")
	old := &corev1.ConfigMap{ObjectMeta: t.Meta("old")}
	t.Gone(old)

	deployment := app(t)
	t.Edit(deployment, func() {
		deployment.Spec.Template.Annotations[unready], deployment.Spec.ProgressDeadlineSeconds = "true", new(int32(1))
	})
	t.Ready(subscription, settings.Running, name(t, "1.0.0")+" is running")
	t.Expect(t.Exists(old)).To(BeTrue())
	t.Expect(t.Can(Account, "get", "", "pods", t.NS)).To(BeTrue())
	t.Expect(t.Events(subscription)).To(ContainElement(ContainSubstring("GoingBack")))
}

func TestGoingBackIsRefusedWhereItWouldStrandData(test *testing.T) {
	test.Parallel()
	for cause, next := range map[string]func(*T) *extensionsv1.CustomResourceDefinition{
		"the earlier release does not know spec.size of Widget": func(t *T) *extensionsv1.CustomResourceDefinition {
			return NewCRD(t.APIGroup(), []string{"colour", "size"}, "v1")
		},
		"objects may be stored as version v2": func(t *T) *extensionsv1.CustomResourceDefinition { return t.CRD("v2", "v1") },
	} {
		test.Run(cause, func(test *testing.T) {
			t := beginWithGroup(test)
			subscription := upgradeWithWidget(t, next(t))
			t.Ready(subscription, settings.Running, name(t, "2.0.0")+" is running")
			widget := t.Widget("v1", "stored", "")
			t.Edit(widget, func() { widget.Object["spec"].(map[string]any)["size"] = "L" })
			t.Annotate(subscription, settings.Version, "1.0.0", settings.Downgrade, settings.Allow)
			t.Ready(subscription, settings.InstallPlanFailed, cause)
			t.Expect(originals(t)).To(ConsistOf(name(t, "2.0.0")))

			t.Annotate(subscription, settings.Version, "2.0.0")
			t.Ready(subscription, settings.Running, name(t, "2.0.0"))
		})
	}
}

func TestAFailedReleaseIsSupersededOnlyByOneThatCoversTheLastHealthyVersion(test *testing.T) {
	t := beginWithGroup(test)
	bundles := []publish.Files{
		t.Bundle(t.CSV("1.0.0")), t.Bundle(t.CSV("2.0.0", Replaces(name(t, "1.0.0")), fails)), t.Bundle(t.CSV("3.0.0", Replaces(name(t, "2.0.0")))),
		t.Bundle(t.CSV("4.0.0", Replaces(name(t, "3.0.0")), func(csv *CSV) { csv.Annotations = map[string]string{"olm.skipRange": "<2.0.0"} })),
	}
	t.Catalog(bundles[:3]...)
	subscription := t.Subscription(t.NS)
	subscription.Spec.StartingCSV = name(t, "1.0.0")
	t.Create(subscription)
	t.Ready(subscription, settings.OperatorNotRunning, name(t, "2.0.0")+" is Failed")
	t.Consistently(func() []string { return originals(t) }).Should(ConsistOf(name(t, "1.0.0"), name(t, "2.0.0")))
	t.Publish(bundles...)
	t.Ready(subscription, settings.Running, name(t, "4.0.0"))
	t.Expect(originals(t)).To(ConsistOf(name(t, "4.0.0")))
	t.Shows(subscription, settings.RollbackAvailable, "LastHealthyVersion", "1.0.0")
}

func TestReleasesThatAllFailedStayUntilOneRuns(test *testing.T) {
	t := beginWithGroup(test)
	bundles := []publish.Files{
		t.Bundle(t.CSV("1.0.0", fails)), t.Bundle(t.CSV("2.0.0", fails, Replaces(name(t, "1.0.0")))), t.Bundle(t.CSV("3.0.0", Replaces(name(t, "2.0.0")))),
	}
	t.Catalog(bundles[0])
	subscription := t.Subscribe(t.NS, settings.OnFailure, settings.Rollback)
	t.Ready(subscription, settings.OperatorNotRunning, name(t, "1.0.0")+" is Failed")
	t.Publish(bundles[:2]...)
	t.Ready(subscription, settings.OperatorNotRunning, name(t, "2.0.0")+" is Failed: install failed: deployment app exceeded its progress deadline")
	t.Consistently(func() []string { return originals(t) }).Should(ConsistOf(name(t, "1.0.0"), name(t, "2.0.0")))
	t.Publish(bundles...)
	t.Ready(subscription, settings.Running, name(t, "3.0.0")+" is running")
	t.Expect(originals(t)).To(ConsistOf(name(t, "3.0.0")))
}

func TestARollbackTakesBackConversionAndAPIsBeforeTheFailedVersionGoes(test *testing.T) {
	t := begin(test)
	t.Group()
	crd, api := t.CRD("v1", "v2"), "api."+t.APIGroup()
	release := func(version, deployment string, options ...Option) publish.Files {
		return t.Bundle(t.CSV(version, append([]Option{Deploys(deployment), Owns(crd), Converts(crd), Serves(api, "v1")}, options...)...), crd)
	}
	t.Catalog(release("1.0.0", "app"), release("2.0.0", "moved", Replaces(name(t, "1.0.0"))))
	subscription := t.Subscribe(t.NS, settings.Version, "1")
	t.Ready(subscription, settings.Running, "")
	storeWidget(t)
	for _, step := range [][2]string{{"2.0.0", "moved-service"}, {"1.0.0", "app-service"}} {
		t.Annotate(subscription, settings.Version, step[0], settings.Downgrade, settings.Allow)
		t.Ready(subscription, settings.Running, name(t, step[0])+" is running")
		t.Expect(Get(t, crd.DeepCopy()).Spec.Conversion.Webhook.ClientConfig.Service.Name).To(Equal(step[1]))
		t.Expect(Get(t, t.Widget("v2", "stored", "")).Object["spec"]).To(HaveKeyWithValue("color", "red"))
	}
}
