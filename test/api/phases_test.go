package api_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
)

func neverReady(csv *CSV) { Spec(csv).Template.Annotations = map[string]string{unready: "true"} }

func setPodsReady(t *T, ready bool) {
	t.Helper()
	for _, pod := range List(t, &corev1.PodList{}, client.InNamespace(t.NS)).Items {
		t.Edit(&pod, func() { metav1.SetMetaDataAnnotation(&pod.ObjectMeta, unready, map[bool]string{false: "true"}[ready]) })
	}
}

// neverFailed waits for a CSV to be Succeeded, and checks how it got there.
func neverFailed(t *T, csv *CSV) {
	t.Helper()
	t.Reaches(csv, olm.CSVPhaseSucceeded)
	t.Expect(History(csv)).NotTo(ContainElement(HavePrefix("Failed")))
}

// atRest checks that Davit stops writing in the test's namespace. Other tests' operators are copied there too, so of CSVs only
// the namespace's own and those of the named namespaces count.
func atRest(t *T, origins ...string) {
	t.Helper()
	count := func() int {
		return len(slices.DeleteFunc(writes(t), func(write string) bool {
			_, csv, isCSV := strings.Cut(write, " clusterserviceversions/")
			return isCSV && !slices.ContainsFunc(append(origins, t.NS), func(origin string) bool { return strings.HasPrefix(csv, origin) })
		}))
	}
	t.Eventually(func(g Gomega) {
		g.Consistently(count).WithTimeout(2 * time.Second).WithPolling(time.Second).Should(Equal(count()))
	}).Should(Succeed())
}

func TestAHandAppliedCSVPassesEachPhaseWithAnEvent(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.Install("1.0.0")
	t.Expect(History(csv)).To(Equal([]string{
		"Pending/RequirementsUnknown", "InstallReady/AllRequirementsMet", "Installing/InstallSucceeded", "Installing/InstallWaiting", "Succeeded/InstallSucceeded",
	}))
	t.Expect(csv.Finalizers).To(ConsistOf(naming.CSVFinalizer))
	t.Eventually(t.Events).WithArguments(csv).Should(ContainElements(
		"Normal AllRequirementsMet: all requirements found, attempting install", "Normal InstallSucceeded: install strategy completed with no errors"))
	atRest(t)

	t.EditStatus(csv, func() { csv.Status.Phase = olm.CSVPhasePending })
	neverFailed(t, csv)
	t.Expect(Get(t, app(t)).Generation).To(BeEquivalentTo(1))
}

func TestACSVFailsForEachFaultOfItsGroupAndRecovers(test *testing.T) {
	t := begin(test)
	csv := t.CSV("1.0.0", Modes(olm.InstallModeTypeOwnNamespace, olm.InstallModeTypeOwnNamespace))
	fails := func(reason olm.ConditionReason, message string) {
		t.Helper()
		t.Reaches(csv, olm.CSVPhaseFailed, reason)
		t.Expect(csv.Status.Message).To(ContainSubstring(message))
	}
	t.Create(csv)
	fails(olm.CSVReasonNoOperatorGroup, "csv in namespace with no operatorgroups")
	t.Eventually(t.Events).WithArguments(csv).Should(ContainElement(HavePrefix("Warning NoOperatorGroup")))

	group := &operatorsv1.OperatorGroup{ObjectMeta: t.Meta("group"), Spec: operatorsv1.OperatorGroupSpec{Selector: metav1.SetAsLabelSelector(map[string]string{"none": t.NS})}}
	second := &operatorsv1.OperatorGroup{ObjectMeta: t.Meta("second")}
	t.Create(group)
	fails(olm.CSVReasonNoTargetNamespaces, "no targetNamespaces are matched")
	t.Create(second)
	fails(olm.CSVReasonTooManyOperatorGroups, "can't pick one automatically")
	t.Delete(group)
	fails(olm.CSVReasonInvalidInstallModes, "duplicates")
	t.Edit(csv, func() { Modes(olm.InstallModeTypeOwnNamespace)(csv) })
	fails(olm.CSVReasonUnsupportedOperatorGroup, "AllNamespaces")
	t.Expect(t.Exists(app(t))).To(BeFalse())

	t.Edit(second, func() { second.Spec.TargetNamespaces = []string{t.NS} })
	t.Reaches(csv, olm.CSVPhaseSucceeded)
	t.Expect(History(csv)).To(ContainElement("Pending/RequirementsUnknown"))
}

func TestALastingFaultSettlesInFailedUntilItIsCorrected(test *testing.T) {
	test.Parallel()
	hook := func(group, resource string) Option {
		return Admits(olm.ValidatingAdmissionWebhook, "v.example.com", group, resource)
	}
	const guarded = "webhook rules cannot include MutatingWebhookConfiguration or ValidatingWebhookConfiguration resources"
	for title, c := range map[string]struct {
		spoil   Option
		reason  olm.ConditionReason
		message string
	}{
		"strategy":         {func(csv *CSV) { csv.Spec.InstallStrategy.StrategyName = "helm" }, olm.CSVReasonInvalidStrategy, "install strategy invalid: "},
		"rule":             {Permits(rbacv1.PolicyRule{Verbs: []string{}, Resources: []string{"pods"}}), olm.CSVReasonInvalidStrategy, "has no verbs"},
		"repeated webhook": {func(csv *CSV) { hook("a.io", "as")(csv); hook("b.io", "bs")(csv) }, olm.CSVReasonInvalidWebhookDescription, "CSV contains repeated WebhookDescription name"},
		"all groups":       {hook("*", "pods"), olm.CSVReasonInvalidWebhookDescription, "webhook rules cannot include all groups"},
		"OLM's group":      {hook("operators.coreos.com", "subscriptions"), olm.CSVReasonInvalidWebhookDescription, "webhook rules cannot include the OLM group"},
		"webhook kind":     {hook("admissionregistration.k8s.io", "MutatingWebhookConfiguration"), olm.CSVReasonInvalidWebhookDescription, guarded},
		"webhook resource": {hook("admissionregistration.k8s.io", "validatingwebhookconfigurations"), olm.CSVReasonInvalidWebhookDescription, guarded},
		"foreign CRD":      {Converts(NewCRD("example.com", nil, "v1")), olm.CSVReasonComponentFailed, "which the CSV does not own"},
		"no CRD": {
			func(csv *CSV) {
				Converts(NewCRD("example.com", nil, "v1"))(csv)
				csv.Spec.WebhookDefinitions[0].ConversionCRDs = nil
			},
			olm.CSVReasonComponentFailed, "lists no conversionCRDs",
		},
		"deployment": {func(csv *CSV) { Spec(csv).Template.Labels = nil }, olm.CSVReasonComponentFailed, "install strategy failed: "},
	} {
		test.Run(title, func(test *testing.T) {
			t := begin(test)
			t.Group()
			csv := t.CSV("1.0.0", c.spoil)
			t.Create(csv)
			t.Reaches(csv, olm.CSVPhaseFailed, c.reason)
			t.Expect(csv.Status.Message).To(ContainSubstring(c.message))
			version := csv.ResourceVersion
			t.Consistently(func() string { return Get(t, csv).ResourceVersion }).Should(Equal(version))

			t.Edit(csv, func() { csv.Spec = t.CSV("1.0.0").Spec })
			t.Reaches(csv, olm.CSVPhaseSucceeded)
		})
	}
}

func TestTheSecondOwnerOfACRDOrDeploymentWaitsForTheFirstToGo(test *testing.T) {
	test.Parallel()
	for message, rivalry := range map[string]func(*T) []Option{
		"conflicting CRD owner in namespace":        func(t *T) []Option { return []Option{Owns(t.CRD()), Deploys("other")} },
		"conflicting Deployment owner in namespace": func(*T) []Option { return nil },
	} {
		test.Run(message, func(test *testing.T) {
			t := beginWithGroup(test)
			t.Create(t.CRD())
			first := t.Install("1.0.0", Owns(t.CRD()))
			second := t.CSV("2.0.0", rivalry(t)...)
			t.Create(second)
			t.Reaches(second, olm.CSVPhaseFailed, olm.CSVReasonOwnerConflict)
			t.Expect(second.Status.Message).To(HavePrefix(message))
			t.Expect(second.Status.RequirementStatus).To(HaveLen(len(second.Spec.CustomResourceDefinitions.Owned)))
			atRest(t)
			neverFailed(t, first)
			t.Delete(first)
			t.Reaches(second, olm.CSVPhaseSucceeded)
		})
	}
}

func TestACorrectionReachesADeploymentPastItsDeadline(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.CSV("1.0.0", neverReady, func(csv *CSV) { Spec(csv).ProgressDeadlineSeconds = new(int32(1)) })
	t.Create(csv)
	t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonInstallCheckFailed)
	t.Expect(csv.Status.Message).To(HavePrefix("install failed: "))
	atRest(t)
	t.Edit(csv, func() { *Spec(csv) = DeploymentSpec("app") })
	t.Reaches(csv, olm.CSVPhaseSucceeded)
}

func TestAnInstallTimesOutAndSucceedsOnceHealthy(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.CSV("1.0.0", neverReady)
	t.Create(csv)
	t.Reaches(csv, olm.CSVPhaseInstalling, olm.CSVReasonWaiting)
	t.Expect(csv.Status.Message).To(HavePrefix("installing: "))
	t.EditStatus(csv, func() { csv.Status.LastTransitionTime = new(metav1.NewTime(time.Now().Add(-298 * time.Second))) })
	t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonInstallCheckFailed)
	t.Expect(csv.Status.Message).To(Equal("install timeout"))
	setPodsReady(t, true)
	t.Reaches(csv, olm.CSVPhaseSucceeded)
}

func TestOnlyALongOutageFailsASucceededCSV(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.Install("1.0.0")
	deployment := app(t)
	setPodsReady(t, false)
	t.Until(deployment, func(g Gomega) { g.Expect(deployment.Status.AvailableReplicas).To(BeZero()) })
	t.Consistently(func() olm.ClusterServiceVersionPhase { return Get(t, csv).Status.Phase }).Should(Equal(olm.CSVPhaseSucceeded))

	t.EditStatus(deployment, func() {
		for i := range deployment.Status.Conditions {
			deployment.Status.Conditions[i].LastTransitionTime = metav1.NewTime(time.Now().Add(-118 * time.Second))
		}
	})
	t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonComponentUnhealthy)
	setPodsReady(t, true)
	t.Reaches(csv, olm.CSVPhaseSucceeded)
	t.Expect(Get(t, deployment).Generation).To(BeEquivalentTo(1))
}

func TestSomeoneElsesRolloutFailsTheCSVOnlyPastItsDeadline(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.Install("1.0.0")
	version, deployment := csv.ResourceVersion, app(t)
	t.Edit(deployment, func() {
		deployment.Spec.Replicas, deployment.Spec.Template.Annotations["restartedAt"] = new(int32(3)), "now"
	})
	t.Until(deployment, func(g Gomega) {
		g.Expect([]int32{deployment.Status.Replicas, deployment.Status.UpdatedReplicas, deployment.Status.AvailableReplicas}).To(HaveEach(int32(3)))
	})
	t.Expect(Get(t, csv).ResourceVersion).To(Equal(version))

	t.Edit(deployment, func() {
		deployment.Spec.ProgressDeadlineSeconds, deployment.Spec.Template.Annotations[unready] = new(int32(1)), "true"
	})
	t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonInstallCheckFailed)
}

func TestAHotfixRollsOutInPlaceAndADeletedDeploymentReturns(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.Install("1.0.0", Deploys("app", "dropped"))
	deployment := app(t)
	t.Edit(deployment, func() { deployment.Labels["theirs"], deployment.Spec.Replicas = "kept", new(int32(2)) })

	t.Edit(csv, func() { Deploys("app")(csv); Spec(csv).Template.Spec.Containers[0].Image = "fixed" })
	t.Until(deployment, func(g Gomega) { g.Expect(deployment.Spec.Template.Spec.Containers[0].Image).To(Equal("fixed")) })
	t.Expect(deployment.Labels).To(HaveKeyWithValue("theirs", "kept"))
	t.Expect(deployment.Spec.Replicas).To(HaveValue(BeEquivalentTo(1)))
	t.Gone(&appsv1.Deployment{ObjectMeta: t.Meta("dropped")})
	t.Reaches(csv, olm.CSVPhaseSucceeded)

	t.Returns(deployment)
	t.Until(csv, func(g Gomega) {
		g.Expect(History(csv)).To(ContainElements("InstallReady/ComponentUnhealthy", "Pending/NeedsReinstall"))
	})
	neverFailed(t, csv)
}
