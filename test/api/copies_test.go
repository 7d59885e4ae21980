package api_test

import (
	"slices"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	operatorsv2 "github.com/operator-framework/api/pkg/operators/v2"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
)

func TestACopyMirrorsItsOriginalAndEditsAreReverted(test *testing.T) {
	t := begin(test)
	later := t.In(t.NS + "-later")
	t.Group(t.NS, later.NS)
	csv := t.Install("1.0.0", func(csv *CSV) {
		csv.Labels = map[string]string{"kept": "yes", naming.ComponentLabel(t.NS): ""}
		csv.Annotations = map[string]string{"kept": "yes", corev1.LastAppliedConfigAnnotation: "{}"}
	})
	atRest(t)
	t.Create(&corev1.Namespace{ObjectMeta: Named(later.NS)})
	defer t.Delete(&corev1.Namespace{ObjectMeta: Named(later.NS)})

	copied, status := &CSV{ObjectMeta: later.Meta(csv.Name)}, csv.Status.DeepCopy()
	status.Reason, status.Message = "Copied", "The operator is running in "+t.NS+" but is managing this namespace"
	mirrors := func(g Gomega) {
		g.Expect(copied.Labels).To(Equal(map[string]string{"kept": "yes", "olm.copiedFrom": t.NS}))
		g.Expect(copied.Annotations).To(Equal(map[string]string{"kept": "yes", "olm.operatorGroup": "group", "olm.operatorNamespace": t.NS}))
		g.Expect(copied.Spec).To(Equal(csv.Spec))
		g.Expect(copied.Status).To(Equal(*status))
		g.Expect(len(copied.Finalizers) + len(copied.OwnerReferences)).To(BeZero())
	}
	t.Until(copied, mirrors)
	atRest(later, t.NS)
	t.Expect(slices.DeleteFunc(writes(later), func(write string) bool { return !strings.HasSuffix(write, csv.Name) })).To(HaveLen(2))
	t.Expect(t.Exists(app(later)) || t.Exists(&operatorsv2.OperatorCondition{ObjectMeta: later.Meta(csv.Name)})).To(BeFalse())

	for _, spoil := range []func(){
		func() { t.EditStatus(copied, func() { copied.Status.LastUpdateTime = new(metav1.Unix(1, 0)) }) },
		func() { t.Edit(copied, func() { copied.Spec.DisplayName = "edited" }) },
		func() { t.Edit(copied, func() { delete(copied.Labels, naming.CopiedFrom) }) },
		func() { t.Edit(copied, func() { copied.Annotations["olm.operatorNamespace"] = later.NS }) },
		func() { t.Delete(copied) },
	} {
		spoil()
		t.Until(copied, mirrors)
	}
	t.Delete(csv)
	t.Gone(copied)
}

func TestOLMConfigDisablesTheCopiesOfAllNamespaceOperators(test *testing.T) {
	t := alone(test)
	listed, plain := t.In(t.Namespace(nil)), t.In(t.Namespace(nil))
	protected := &corev1.Namespace{ObjectMeta: Named(protectedNamespace)}
	t.Create(protected)
	defer t.Delete(protected)
	t.Group()
	listed.Group(plain.NS)
	global, local := t.Install("1.0.0"), listed.Install("1.0.0")
	config := &operatorsv1.OLMConfig{ObjectMeta: Named("cluster")}
	says := func(status metav1.ConditionStatus, reason, message string) {
		t.Helper()
		t.Until(config, func(g Gomega) {
			g.Expect(config.Status.Conditions).To(ConsistOf(And(HaveField("Status", status), HaveField("Reason", reason), HaveField("Message", message))))
		})
	}
	disable := func(disabled bool) {
		t.Edit(config, func() { config.Spec.Features = &operatorsv1.Features{DisableCopiedCSVs: &disabled} })
	}
	const present, warning = "Copied CSVs are enabled and present across the cluster", "Warning DisabledCopiedCSVs: CSV copying disabled for "
	stuck := Await(t, &CSV{ObjectMeta: plain.Meta(global.Name)})
	says(metav1.ConditionFalse, "CopiedCSVsEnabled", present)

	// An admission policy holds back Davit's creates and deletes there, which shows the states in between.
	policy := func(operation string) func() {
		objects := []string{
			`{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, metadata: {name: hold}, spec: {validations: [{expression: "request.namespace != '` + plain.NS + `'"}],
				matchConstraints: {resourceRules: [{apiGroups: [operators.coreos.com], apiVersions: ["*"], resources: [clusterserviceversions], operations: [` + operation + `]}]}}}`,
			`{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {name: hold}, spec: {policyName: hold, validationActions: [Deny]}}`,
		}
		t.Create(t.FromYAML(objects[0]), t.FromYAML(objects[1]))
		t.Eventually(func() error { return t.Client.Create(t.Ctx, plain.CSV("9.0.0"), client.DryRunAll) }).Should(HaveOccurred())
		return func() { t.Delete(t.FromYAML(objects[1]), t.FromYAML(objects[0])) }
	}
	release := policy("CREATE, DELETE")
	disable(true)
	says(metav1.ConditionFalse, "CopiedCSVsDisabled", "Copied CSVs are disabled and at least one unexpected copied CSV was found for an operator installed in AllNamespace mode")
	release()
	says(metav1.ConditionTrue, "CopiedCSVsDisabled", "Copied CSVs are disabled and no unexpected copied CSVs were found for operators installed in AllNamespace mode")
	t.Expect([]bool{t.Exists(stuck), t.Exists(&CSV{ObjectMeta: t.In(protectedNamespace).Meta(global.Name)}), t.Exists(&CSV{ObjectMeta: plain.Meta(local.Name)})}).
		To(Equal([]bool{false, true, true}))
	t.Expect(t.Events(global)).To(ContainElement(warning + t.NS + "/" + global.Name))

	release = policy("CREATE")
	disable(false)
	says(metav1.ConditionFalse, "CopiedCSVsEnabled", "Copied CSVs are enabled and at least one copied CSVs is missing")
	release()
	says(metav1.ConditionFalse, "CopiedCSVsEnabled", present)
	t.Expect(t.Events(global)).NotTo(ContainElement(HavePrefix(warning)))
	t.Reaches(global, olm.CSVPhaseSucceeded)
}

func TestSlimCopiesLackWhatOnlyConsolesShow(test *testing.T) {
	t := alone(test)
	options := plane.Davit
	options.SlimCopies = true
	restartDavit(t, options)
	target := t.In(t.Namespace(nil))
	t.Group(target.NS)
	csv := t.Install("1.0.0", Deploys(), func(csv *CSV) {
		csv.Annotations, csv.Spec.Description, csv.Spec.Icon = map[string]string{"alm-examples": "[]"}, "long", []olm.Icon{{Data: "AAAA", MediaType: "image/png"}}
	})
	copied := Await(t, &CSV{ObjectMeta: target.Meta(csv.Name)})
	t.Expect(copied.Annotations).NotTo(HaveKey("alm-examples"))
	t.Expect(copied.Spec).To(And(HaveField("Description", ""), HaveField("Icon", BeEmpty()), HaveField("DisplayName", csv.Spec.DisplayName)))
}
