package api_test

import (
	"fmt"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/settings"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

// chain is a bundle of each release, each replacing the one before.
func chain(t *T, releases ...string) (bundles []publish.Files) {
	var replaces string
	for _, release := range releases {
		bundles, replaces = append(bundles, t.Bundle(t.CSV(release, Replaces(replaces)))), name(t, release)
	}
	return bundles
}

func TestAVersionRangeIsFollowedReachedAndLeftOnlyWhenAllowed(test *testing.T) {
	t := beginWithGroup(test)
	t.Catalog(chain(t, "1.0.0", "1.1.0", "2.0.0", "2.1.0", "3.0.0")...)
	subscription := t.Subscribe(t.NS, settings.Version, "1.0.0")
	t.Ready(subscription, settings.Running, name(t, "1.1.0")+" is held back: it is outside davit.dev/version 1.0.0")

	t.Annotate(subscription, settings.Version, "2.x")
	t.Ready(subscription, settings.Running, name(t, "2.1.0")+" is running")
	t.Expect(plans(t)).To(HaveLen(4))
	t.Shows(subscription, settings.HeldBack, "HeldBack", name(t, "3.0.0"))

	t.Annotate(subscription, settings.Version, "9")
	t.Ready(subscription, settings.OutsideRange, "the channel has no version in the range")
	t.Annotate(subscription, settings.Version, "1.0.0")
	t.Ready(subscription, settings.OutsideRange, "set davit.dev/downgrade: allow")
	t.Annotate(subscription, settings.Downgrade, settings.Allow)
	t.Ready(subscription, settings.Running, name(t, "1.0.0")+" is running")
	t.Expect(originals(t)).To(ConsistOf(name(t, "1.0.0")))
}

func TestAMalformedSettingChangesNothing(test *testing.T) {
	t := beginWithGroup(test)
	t.Catalog(chain(t, "1.0.0", "2.0.0")...)
	subscription := t.Subscribe(t.NS, settings.Version, "1", settings.Patches, "[{deployment: app, replicas: 2}]")
	t.Ready(subscription, settings.Running, name(t, "1.0.0"))
	t.Annotate(subscription, settings.Version, "one", settings.Patches, "[{deployment: app, replicas: two}]")
	t.Ready(subscription, settings.SettingInvalid, `annotation davit.dev/version: "one" is not a version`)
	t.Consistently(func() int64 { return Get(t, app(t)).Generation }).Should(BeEquivalentTo(1))
	t.Expect(plans(t)).To(HaveLen(1))
}

func TestHoldMakesAPlanWaitAndAPinWithdrawsIt(test *testing.T) {
	t := beginWithGroup(test)
	bundles := chain(t, "1.0.0", "2.0.0")
	t.Catalog(bundles[0])
	subscription := t.Subscribe(t.NS)
	t.Ready(subscription, settings.Running, "")
	t.Annotate(subscription, settings.Hold, "true")
	t.Ready(subscription, settings.Running, "")
	t.Publish(bundles...)
	waiting := t.Plan(subscription, olm.InstallPlanPhaseRequiresApproval)

	other := t.NS + "-other"
	t.Publish(append(bundles, publish.Bundle(other, NewCSV(other, "1.0.0", Deploys("other"))))...)
	t.Ready(t.Subscribe(other), settings.Running, "")
	t.Expect(originals(t)).To(ConsistOf(name(t, "1.0.0"), other+".v1.0.0"))

	t.Annotate(subscription, settings.Version, "1")
	t.Ready(subscription, settings.Running, name(t, "1.0.0"))
	t.Expect(subscription.Status.State).To(BeEquivalentTo(olm.SubscriptionStateAtLatest))
	t.Expect(t.Exists(waiting)).To(BeFalse())
}

func TestAPausedOperatorIsNeitherUpgradedNorRepaired(test *testing.T) {
	t := beginWithGroup(test)
	first := t.Bundle(t.CSV("1.0.0"), configMap("shipped", nil))
	t.Catalog(first)
	subscription := t.Subscribe(t.NS)
	t.Ready(subscription, settings.Running, "")
	t.Annotate(subscription, settings.Paused, "true")
	t.Publish(first, t.Bundle(t.CSV("2.0.0", Replaces(name(t, "1.0.0")))))
	t.Ready(subscription, settings.Running, name(t, "2.0.0")+" is held back: the Subscription is paused")

	shipped := &corev1.ConfigMap{ObjectMeta: t.Meta("shipped")}
	t.Delete(app(t), shipped)
	t.Ready(subscription, settings.PausedReason, "")
	t.Consistently(func() bool { return t.Exists(app(t)) || t.Exists(shipped) }).Should(BeFalse())

	t.Annotate(subscription, settings.Paused, "false", settings.Version, "1")
	t.Ready(subscription, settings.Running, name(t, "1.0.0"))
	t.Until(shipped)
}

func TestPatchesAndConfigOutlastUpgradesAndTheirSubscription(test *testing.T) {
	t := beginWithGroup(test)
	bundles := chain(t, "1.0.0", "2.0.0")
	t.Catalog(bundles[0])
	const patches = "- {deployment: app, replicas: 2, containers: [{name: main, extraArgs: [-v], resources: {limits: {memory: 1Gi}}}]}\n"
	subscription := t.Subscribe(t.NS, settings.Patches, patches)
	t.Ready(subscription, settings.Running, "")
	t.Publish(bundles...)
	t.Ready(subscription, settings.Running, name(t, "2.0.0"))
	deployment := Get(t, app(t))
	t.Expect(deployment.Status.AvailableReplicas).To(BeEquivalentTo(2))
	t.Expect(deployment.Spec.Template.Spec.Containers[0].Args).To(Equal([]string{"idle", "-v"}))
	t.Expect(deployment.Spec.Template.Spec.Containers[0].Resources.Limits.Memory().String()).To(Equal("1Gi"))

	t.Delete(subscription)
	t.Consistently(func() int64 { return Get(t, app(t)).Generation }).Should(Equal(deployment.Generation))
	subscription = t.Subscribe(t.NS, settings.Patches, patches+"- {deployment: app, containers: [{name: typo}]}")
	t.Ready(subscription, settings.SettingInvalid, "has no container typo in Deployment app")
	t.Expect(Get(t, app(t)).Generation).To(Equal(deployment.Generation))
}

func TestReadyNeverVouchesForAChangeThatIsNotRunning(test *testing.T) {
	t := beginWithGroup(test)
	t.Catalog(chain(t, "1.0.0")...)
	subscription := t.Subscribe(t.NS)
	t.Ready(subscription, settings.Running, "")
	events, err := t.Client.Watch(t.Ctx, &olm.SubscriptionList{}, client.InNamespace(t.NS))
	t.Must(err)
	defer events.Stop()
	t.Edit(subscription, func() {
		subscription.Spec.Config = &olm.SubscriptionConfig{Annotations: map[string]string{unready: "true"}}
	})
	t.Reaches(&CSV{ObjectMeta: t.Meta(name(t, "1.0.0"))}, olm.CSVPhaseInstalling)
	t.Edit(subscription, func() { subscription.Spec.Config = nil })
	for event := range events.ResultChan() {
		seen := event.Object.(*olm.Subscription)
		if ready, current := settings.Readiness(seen); current && ready.Status == corev1.ConditionTrue && seen.Generation > 1 {
			t.Expect(seen.Generation).To(BeEquivalentTo(3))
			return
		}
	}
	t.Fatal("the watch ended")
}

func TestMinHealthyPacesTheHops(test *testing.T) {
	t := beginWithGroup(test)
	t.Catalog(chain(t, "1.0.0", "2.0.0")...)
	subscription := t.Subscribe(t.NS, settings.Version, "1", settings.MinHealthy, "1h")
	t.Ready(subscription, settings.Running, "")
	first := t.Succeeds(name(t, "1.0.0"))
	t.Annotate(subscription, settings.Version, "*")
	t.Ready(subscription, settings.Running, "has yet to run for davit.dev/min-healthy 1h0m0s")
	wait := time.Since(first.Status.LastTransitionTime.Time) + time.Second
	t.Annotate(subscription, settings.MinHealthy, wait.String())
	t.Expect(t.Succeeds(name(t, "2.0.0")).CreationTimestamp.Sub(first.Status.LastTransitionTime.Time)).To(BeNumerically(">=", wait))
}

func TestDeletingASubscriptionUninstallsIfItSaysSoAndKeepsTheData(test *testing.T) {
	t := beginWithGroup(test)
	t.Catalog(t.Bundle(t.CSV("1.0.0", Owns(t.CRD())), t.CRD(), clusterRole(t.NS)))
	subscription := t.Subscribe(t.NS, settings.OnDelete, settings.Uninstall)
	t.Ready(subscription, settings.Running, "")
	widget := storeWidget(t)
	t.Delete(subscription)
	t.Gone(subscription)
	t.Expect(originals(t)).To(BeEmpty())
	t.Expect(t.Exists(clusterRole(t.NS))).To(BeFalse())
	t.Gone(app(t))
	t.Expect(t.Exists(widget)).To(BeTrue())
}

func TestAReleaseThatTheClusterIsTooOldForIsHeldBackAndARunningDependencyServes(test *testing.T) {
	t := beginWithGroup(test)
	elsewhere := t.In(t.Namespace(nil))
	elsewhere.Group()
	provider := t.NS + "-provider"
	bundles := []publish.Files{
		publish.Bundle(provider, NewCSV(provider, "1.0.0", Owns(t.CRD())), t.CRD()), t.Bundle(t.CSV("1.0.0", Requires(t.CRD()))),
		t.Bundle(t.CSV("2.0.0", Replaces(name(t, "1.0.0")), func(csv *CSV) { csv.Spec.MinKubeVersion = "9.0.0" })),
	}
	elsewhere.Catalog(bundles...)
	t.Ready(elsewhere.Subscribe(provider), settings.Running, "")
	t.Catalog(bundles...)
	t.Ready(t.Subscribe(t.NS), settings.Running, name(t, "1.0.0")+" is running; "+name(t, "2.0.0")+" is held back: bundle "+name(t, "2.0.0")+" needs Kubernetes 9.0.0")
	t.Expect(originals(t)).To(ConsistOf(name(t, "1.0.0")))
}

// A GitOps tool removes a field by leaving it out, which works only while it is the field's manager.
func TestWritingAStatusLeavesTheOtherFieldsWithTheirManager(test *testing.T) {
	t := beginWithGroup(test)
	applied := func(metadata, spec string) *olm.Subscription {
		t.Must(t.Client.Apply(t.Ctx, client.ApplyConfigurationFromUnstructured(t.FromYAML(fmt.Sprintf(`{apiVersion: operators.coreos.com/v1alpha1,
			kind: Subscription, metadata: {name: %s, namespace: %[1]s, %s}, spec: {name: %[1]s, source: absent, sourceNamespace: %[1]s, %[3]s}}`,
			t.NS, metadata, spec))), client.FieldOwner("gitops")))
		return Get(t, t.Subscription(t.NS))
	}
	t.Ready(applied("annotations: {davit.dev/hold: 'true'}", "channel: stable"), settings.ResolutionFailed, "")
	trimmed := applied("", "")
	t.Expect(trimmed.Annotations).To(BeEmpty())
	t.Expect(trimmed.Spec.Channel).To(BeEmpty())
}
