package api_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	. "davit.dev/davit/test/harness"
)

// lossQuestion is an upgrade that waits because it drops spec.colour, which ten Widgets use, and spec.size, which one
// uses in another namespace. It also drops spec.shape, which none uses, and it keeps spec.label.
type lossQuestion struct {
	*T
	plan      *olm.InstallPlan
	elsewhere string
	// stored is what the Widgets hold.
	stored widgetSpecs
}

func askAboutLosingValues(test *testing.T) *lossQuestion {
	t := beginWithGroup(test)
	t.Helper()
	first := plainRelease(storedWidgets("v1", "colour", "size", "shape", "label"))
	next := plainRelease(storedWidgets("v1", "label"))
	installFirstWidgetRelease(t, first.bundle(t, "1.0.0"), next.bundle(t, "1.1.0"))
	q := &lossQuestion{T: t, elsewhere: t.Namespace(nil), stored: widgetSpecs{}}
	q.store(t.NS, numberedWidgetSpecs(10, "colour"))
	q.store(q.elsewhere, widgetSpecs{"with-size": {"size": "enormous", "label": "kept"}})
	q.plan = beginWidgetUpgrade(t)
	planComesToRest(t, q.plan)
	q.expectAsking()
	return q
}

func (q *lossQuestion) store(namespace string, specs widgetSpecs) {
	q.Helper()
	storeWidgetSpecs(q.T, "v1", namespace, specs)
	maps.Copy(q.stored, specs)
}

func (q *lossQuestion) expectAsking() {
	q.Helper()
	q.Expect(q.plan.Status.Phase).To(Equal(olm.InstallPlanPhaseRequiresApproval), q.plan.Status.Message)
	q.Expect(q.plan.Status.GetCondition(olm.InstallPlanInstalled).Reason).To(BeEquivalentTo("StoredValuesAtRisk"))
	q.Expect(readWidgetSpecs(q.T, "v1")).To(Equal(q.stored))
}

// keepsAsking watches for longer than Davit takes to check and make a change that drops fields.
func (q *lossQuestion) keepsAsking() {
	q.Helper()
	q.Consistently(func() widgetSpecs { return readWidgetSpecs(q.T, "v1") }).
		WithTimeout(4 * time.Second).WithPolling(500 * time.Millisecond).Should(Equal(q.stored))
	planComesToRest(q.T, q.plan)
	q.expectAsking()
}

// awaitedConsent is the value of the CRD's annotation that the plan asked for when it was last read.
func (q *lossQuestion) awaitedConsent() string {
	q.Helper()
	var awaited []map[string]any
	q.Expect(q.plan.Annotations).To(HaveKey("davit.dev/awaits-consent"))
	q.Must(json.Unmarshal([]byte(q.plan.Annotations["davit.dev/awaits-consent"]), &awaited))
	q.Expect(awaited).To(ConsistOf(And(
		HaveKeyWithValue("kind", "CustomResourceDefinition"),
		HaveKeyWithValue("name", q.CRD().Name),
		HaveKeyWithValue("annotation", "davit.dev/may-drop"),
	)))
	return awaited[0]["value"].(string)
}

// fullConsent is what someone would write by hand, or keep in Git.
func (q *lossQuestion) fullConsent() string {
	return fmt.Sprintf(`{"fields": {"spec.colour": {%q: 10}, "spec.size": {%q: 1}}}`, q.NS, q.elsewhere)
}

func (q *lossQuestion) consent(value string) {
	q.Helper()
	crd := q.CRD()
	q.Edit(crd, func() { metav1.SetMetaDataAnnotation(&crd.ObjectMeta, "davit.dev/may-drop", value) })
}

func (q *lossQuestion) goesOn() {
	q.Helper()
	q.Succeeds(name(q.T, "1.1.0"))
	q.Expect(widgetFields(Get(q.T, q.CRD()))).To(And(HaveLen(1), HaveKey("label")))
	q.Expect(readWidgetSpecs(q.T, "v1")["with-size"]).To(HaveKeyWithValue("label", "kept"))
}

func TestEveryFieldAtRiskIsNamedWithItsCountsAndNeedsConsent(test *testing.T) {
	q := askAboutLosingValues(test)
	q.Expect(q.plan.Status.Message).To(ContainSubstring("spec.size (1 in %s)", q.elsewhere))
	q.Expect(q.plan.Status.Message).To(ContainSubstring("spec.colour (10 in %s)", q.NS))
	q.Expect(q.plan.Status.Message).NotTo(ContainSubstring("spec.shape"))
	// Whoever reads the plan may have no right to another namespace's values.
	q.Expect(fmt.Sprint(q.plan.Status.Message, q.plan.Annotations)).NotTo(ContainSubstring("enormous"))

	q.consent(fmt.Sprintf(`{"fields": {"spec.colour": {%q: 10}}}`, q.NS))
	q.keepsAsking()
	q.consent(q.fullConsent())
	q.goesOn()
}

func TestApprovingAPlanIsNoConsentToALoss(test *testing.T) {
	q := askAboutLosingValues(test)
	q.store(q.NS, widgetSpecs{"written-after-the-question": {"size": "tiny"}})
	for _, approved := range []bool{false, true} {
		q.Edit(q.plan, func() { q.plan.Spec.Approved = approved })
	}
	q.keepsAsking()
	q.Expect(q.plan.Spec.Approved).To(BeTrue(), "spec.approved is not Davit's to take back")
}

func TestConsentLapsesWhenTheLossGrows(test *testing.T) {
	q := askAboutLosingValues(test)
	for _, growth := range []struct {
		title string
		write func()
		// says is a pattern for the new message.
		says string
	}{
		{
			"a count grows",
			func() { q.store(q.NS, widgetSpecs{"eleventh": {"colour": "red"}}) },
			"spec.colour [(]11 in " + q.NS,
		},
		{
			"a namespace is new",
			func() { q.store(q.NS, widgetSpecs{"also-with-size": {"size": "tiny"}}) },
			"spec.size [(][^)]*1 in " + q.NS,
		},
		{
			"a field is new",
			func() { q.store(q.NS, widgetSpecs{"with-shape": {"shape": "round"}}) },
			"spec.shape [(]1 in " + q.NS,
		},
		{
			"a value changes",
			func() {
				const repaint = `{"spec": {"colour": "blue"}}`
				q.Eventually(func() error { return patchWidget(q.T, "v1", "eleventh", repaint) }).Should(Succeed())
				q.stored["eleventh"]["colour"] = "blue"
			},
			"spec.colour [(]11 in " + q.NS,
		},
	} {
		stale, question := q.awaitedConsent(), q.plan.Annotations["davit.dev/awaits-consent"]
		growth.write()
		q.consent(stale)
		q.Until(q.plan, func(g Gomega) {
			g.Expect(q.plan.Status.Phase).To(Equal(olm.InstallPlanPhaseRequiresApproval), growth.title)
			g.Expect(q.plan.Annotations["davit.dev/awaits-consent"]).NotTo(BeElementOf(question, ""), growth.title)
			g.Expect(q.plan.Status.Message).To(MatchRegexp(growth.says), growth.title)
		})
		q.expectAsking()
	}
	q.keepsAsking()
	q.consent(q.awaitedConsent())
	q.goesOn()
}

func TestApproveSavesTheValuesBeforeItConsentsToTheirLoss(test *testing.T) {
	q := askAboutLosingValues(test)
	taken, file := filepath.Join(q.TempDir(), "taken.json"), filepath.Join(q.TempDir(), "values.json")
	q.Must(os.WriteFile(taken, []byte("an earlier backup"), 0o600))
	result := runOnWidgetOperator(q.T, "approve", "--allow-data-loss", "--save-to", taken)
	q.Expect(result.Code).NotTo(BeZero())
	q.Expect(result.Progress).To(ContainSubstring(taken))
	q.Expect(os.ReadFile(taken)).To(BeEquivalentTo("an earlier backup"))
	q.Expect(Get(q.T, q.CRD()).Annotations).NotTo(HaveKey("davit.dev/may-drop"), "nothing was saved")

	result = runOnWidgetOperator(q.T, "approve", "--allow-data-loss", "--save-to", file)
	q.Expect(result.Code).To(BeZero(), result.Progress)
	q.goesOn()
	info, err := os.Stat(file)
	q.Must(err)
	q.Expect(info.Mode().Perm()).To(Equal(os.FileMode(0o600)))
	saved, err := os.ReadFile(file)
	q.Must(err)
	q.Expect(json.Valid(saved)).To(BeTrue(), string(saved))
	for _, text := range []string{q.elsewhere, "with-size", "enormous"} {
		q.Expect(string(saved)).To(ContainSubstring(text))
	}
	for name, spec := range numberedWidgetSpecs(10, "colour") {
		q.Expect(string(saved)).To(And(ContainSubstring(name), ContainSubstring("%q", spec["colour"])))
	}
}

func TestAUserWhoMayNotChangeTheCRDCannotConsentToALoss(test *testing.T) {
	q := askAboutLosingValues(test)
	const account, resource = "approver", "installplans"
	user := "system:serviceaccount:" + q.NS + ":" + account
	grantEverywhere(q.T, account,
		rbacv1.PolicyRule{Verbs: []string{"get", "list", "watch"}, APIGroups: []string{"*"}, Resources: []string{"*"}},
		rbacv1.PolicyRule{Verbs: []string{"*"}, APIGroups: []string{olm.GroupName}, Resources: []string{resource}},
	)
	q.Eventually(q.Can).WithArguments(account, "update", olm.GroupName, resource, q.NS).Should(BeTrue())

	// This is all that such a user can write.
	config := *plane.Config
	config.Impersonate.UserName = user
	asUser, err := client.New(&config, client.Options{Scheme: q.Client.Scheme(), Mapper: q.Client.RESTMapper()})
	q.Must(err)
	patch := fmt.Appendf(nil, `{"spec": {"approved": true}, "metadata": {"annotations": {"davit.dev/may-drop": %q}}}`,
		q.fullConsent())
	q.Must(asUser.Patch(q.Ctx, q.plan, client.RawPatch(types.MergePatchType, patch)))

	file := filepath.Join(q.TempDir(), "values.json")
	result := runOnWidgetOperator(q.T, "approve", "--allow-data-loss", "--save-to", file, "--as", user)
	q.keepsAsking()
	q.Expect(result.Code).NotTo(BeZero())
	q.Expect(result.Progress).To(And(ContainSubstring("forbidden"), ContainSubstring(q.CRD().Name)))
	q.Expect(Get(q.T, q.CRD()).Annotations).NotTo(HaveKey("davit.dev/may-drop"))
}

// lateColourWriter writes spec.colour from the last possible moment on: once Davit has sent the CRD that lacks it.
type lateColourWriter struct {
	t            *T
	mutex        sync.Mutex
	attempts     int
	acknowledged widgetSpecs
}

func (w *lateColourWriter) write() error {
	w.attempts++
	name, spec := fmt.Sprintf("late-%d", w.attempts), map[string]any{"colour": "red"}
	err := createWidget(w.t, "v1", w.t.NS, name, spec)
	if err == nil {
		w.acknowledged[name] = spec
	}
	return err
}

func (w *lateColourWriter) beforeCRDIsStored(object []byte) bool {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	crd := &widgetDefinition{}
	if err := json.Unmarshal(object, crd); err != nil {
		return false
	}
	if _, kept := widgetFields(crd)["colour"]; !kept {
		_ = w.write() // A refusal is one of the right answers.
	}
	return true
}

func (w *lateColourWriter) keepWriting() error {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	if w.attempts == 0 {
		return nil
	}
	return w.write()
}

func TestAValueWrittenWhileItsFieldIsBeingDroppedIsNotLost(test *testing.T) {
	t := beginWithGroup(test)
	first, next := plainRelease(storedWidgets("v1", "colour", "label")), plainRelease(storedWidgets("v1", "label"))
	installFirstWidgetRelease(t, first.bundle(t, "1.0.0"), next.bundle(t, "1.1.0"))
	writer := &lateColourWriter{t: t, acknowledged: widgetSpecs{"early": {"label": "kept"}}}
	storeWidgetSpecs(t, "v1", t.NS, writer.acknowledged)
	writeInterceptor{
		operation: admissionv1.Update,
		group:     extensionsv1.GroupName,
		resource:  "customresourcedefinitions",
		name:      t.CRD().Name,
		dryRun:    func() error { return t.Client.Update(t.Ctx, Get(t, t.CRD()), client.DryRunAll) },
		admit:     writer.beforeCRDIsStored,
	}.start(t)

	stop := t.Stream(map[string]func() error{"create": writer.keepWriting})
	widgetUpgradeFinishes(t, beginWidgetUpgrade(t))
	t.Eventually(func() error {
		return createWidget(t, "v1", t.NS, "probe", map[string]any{"colour": "red"}, metav1.DryRunAll)
	}).Should(MatchError(ContainSubstring("unknown field")))
	stop()

	writer.mutex.Lock()
	defer writer.mutex.Unlock()
	t.Expect(writer.attempts).NotTo(BeZero())
	t.Expect(readWidgetSpecs(t, "v1")).To(Equal(writer.acknowledged))
	// Writes must not stay refused.
	storeWidgetSpecs(t, "v1", t.NS, widgetSpecs{"afterwards": {"label": "new"}})
}

func TestABundleCannotConsentForItsUsers(test *testing.T) {
	t := beginWithGroup(test)
	consenting := func(crd *extensionsv1.CustomResourceDefinition) *extensionsv1.CustomResourceDefinition {
		crd.Annotations = map[string]string{"davit.dev/may-drop": fmt.Sprintf(`{"fields": {"spec.colour": {%q: 9}}}`, t.NS)}
		return crd
	}
	narrower := consenting(NewCRD(t.APIGroup(), []string{"size"}, "v1"))
	first := t.Bundle(t.CSV("1.0.0", Owns(t.CRD())), consenting(t.CRD()))
	t.Catalog(first)
	subscription := t.Subscribe(t.NS)
	t.Ready(subscription, "Running", "")
	widget := storeWidget(t)

	t.Publish(first, t.Bundle(t.CSV("2.0.0", Owns(narrower), Replaces(name(t, "1.0.0"))), narrower))
	t.Ready(subscription, "RequiresApproval", "spec.colour (1 in "+t.NS+")")
	t.Expect(Get(t, widget).Object["spec"]).To(HaveKeyWithValue("colour", "red"))
}
