package api_test

import (
	"encoding/json"
	"maps"
	"slices"

	. "github.com/onsi/gomega"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	. "davit.dev/davit/test/harness"
)

// modelMove is something that a user or a publisher does in one step.
type modelMove struct {
	name string
	// weight is high for the moves that are seldom possible.
	weight   int
	possible func(*modelWorld) bool
	play     func(*modelWorld)
}

var modelMoves = []modelMove{
	{"install the platform's operator", 20, (*modelWorld).platformIsAbsent, (*modelWorld).reinstall},
	{"uninstall the platform's operator", 1, (*modelWorld).platformIsPresent, (*modelWorld).uninstallPlatform},
	{"upgrade, dropping a field", 6, (*modelWorld).platformRuns, (*modelWorld).dropField},
	{"upgrade, moving the storage version", 2, (*modelWorld).platformRuns, modelRetire(modelServed)},
	{"upgrade, emptying a stored version", 2, (*modelWorld).platformRuns, modelRetire(modelStub)},
	{"upgrade, removing a stored version", 1, (*modelWorld).platformRuns, modelRetire(modelRemoved)},
	{"upgrade, removing a version in use", 30, (*modelWorld).tenantUsesWidgets, modelRetire(modelRemoved)},
	{"upgrade, dropping or adding the ConfigMap", 2, (*modelWorld).platformRuns, (*modelWorld).toggleConfigMap},
	{"upgrade, taking the name of a user's object", 4, (*modelWorld).platformRuns, (*modelWorld).clashWithUser},
	{"roll back", 4, (*modelWorld).canRollBack, (*modelWorld).rollBack},
	{"give the upgrade up", 2, (*modelWorld).upgradeIsStuck, (*modelWorld).giveUp},

	{"write a Widget", 1, modelAlways, (*modelWorld).writeAnyWidget},
	{"edit the bundle's ConfigMap", 1, (*modelWorld).hasConfigMap, (*modelWorld).editConfigMap},

	{"consent to dropping values", 10, modelAsks(mayDropAnnotation), modelConsent(mayDropAnnotation)},
	{"consent to fewer values than there are", 20, modelAsks(mayDropAnnotation), (*modelWorld).consentTooLate},
	{"hand an object over", 8, modelAsks(handOverAnnotation), modelConsent(handOverAnnotation)},
	{"hand an object to someone else", 8, modelAsks(handOverAnnotation), (*modelWorld).handToStranger},
	{"approve a plan without consent", 5, modelAsks(""), (*modelWorld).approveOnly},

	{"install a rival with clashing names", 1, (*modelWorld).rivalIsAbsent, (*modelWorld).installRival},
	{"uninstall the rival", 2, (*modelWorld).rivalIsPresent, (*modelWorld).uninstallRival},

	{"the tenant ships a change to the platform's CRD", 1, modelAlways, (*modelWorld).tenantShipsWidgets},
	{"the tenant ships a change to a user's CRD", 1, modelAlways, (*modelWorld).tenantShipsVaults},
	{"the tenant lists others' CRDs as owned", 1, modelAlways, (*modelWorld).tenantClaimsCRDs},
	{"the tenant asks for more than its account has", 1, modelAlways, (*modelWorld).tenantAsksForSecrets},
}

func modelAlways(*modelWorld) bool { return true }

func (w *modelWorld) platformIsAbsent() bool  { return w.platform.subscription == nil }
func (w *modelWorld) platformIsPresent() bool { return w.platform.subscription != nil }
func (w *modelWorld) platformRuns() bool      { return w.platform.isRunning() }
func (w *modelWorld) rivalIsAbsent() bool     { return w.rival.subscription == nil }
func (w *modelWorld) rivalIsPresent() bool    { return w.rival.subscription != nil }

func (w *modelWorld) hasConfigMap() bool {
	return w.platform.running != nil && w.platform.running.shipsConfigMap
}

func (w *modelWorld) tenantUsesWidgets() bool {
	return w.platformRuns() && w.tenant.running != nil && w.tenant.running.usesWidgets
}

func (w *modelWorld) canRollBack() bool {
	return w.platformRuns() && w.platform.subscription.Status.GetCondition("RollbackAvailable").Status == "True"
}

func (w *modelWorld) upgradeIsStuck() bool {
	reason := w.platform.ready.Reason
	return w.platform.running != nil && (reason == "RequiresApproval" || reason == "InstallPlanFailed")
}

// reinstall may choose a release whose CRD is older than the live one.
func (w *modelWorld) reinstall() {
	release := modelPick(w, w.platform.releases...)
	w.note("at %s: %s", release.version, release.schema)
	w.platform.subscribe(release)
}

func (w *modelWorld) uninstallPlatform() {
	// An uninstall removes what the last release ships, edited or not.
	if w.hasConfigMap() {
		clear(w.edits)
	}
	w.uninstall(w.platform)
}

func (w *modelWorld) uninstall(i *modelInstall) {
	w.Delete(i.subscription)
	w.Eventually(func() bool {
		w.leader.replaceIfDead()
		return w.Exists(i.subscription)
	}).Should(BeFalse(), "the %s's Subscription stays", i.role)
}

func (w *modelWorld) upgrade(schema modelSchema, extras ...client.Object) {
	w.platform.pin(w.publishPlatform(schema, w.hasConfigMap(), extras...).version)
}

// dropField adds another field too, so that the schema never runs out of them.
func (w *modelWorld) dropField() {
	schema := w.newestSchema()
	at := w.random.IntN(len(schema.fields))
	w.writeWidget(w.NS, w.unique("widget"), w.liveFields()...)
	schema.fields[at] = w.unique("field")
	// A loss must not slip through beside a migration.
	if w.random.IntN(3) == 0 {
		schema.storage++
		schema.previous = modelRemoved
	}
	w.upgrade(schema)
}

// modelRetire gives the previous version a fate. Unless one is still served, the storage version moves on at once.
func modelRetire(fate modelFate) func(*modelWorld) {
	return func(w *modelWorld) {
		schema := w.newestSchema()
		if schema.previous != modelServed || fate == modelServed {
			schema.storage++
		}
		schema.previous = fate
		w.upgrade(schema)
	}
}

func (w *modelWorld) toggleConfigMap() {
	w.platform.pin(w.publishPlatform(w.newestSchema(), !w.hasConfigMap()).version)
}

func (w *modelWorld) clashWithUser() {
	kind, name := modelPick(w, "Deployment", "Service", "ClusterRole", "ConfigMap"), w.unique("web")
	w.note("a user makes %s %s", kind, name)
	w.createOwn(w.object(kind, name, "user"))
	w.upgrade(w.newestSchema(), w.object(kind, name, w.platform.role))
}

func (w *modelWorld) rollBack() {
	version := w.platform.subscription.Status.GetCondition("RollbackAvailable").Message
	w.note("to %s", version)
	w.platform.pin(version)
}

func (w *modelWorld) giveUp() { w.platform.pin(w.platform.running.version) }

// widget names one at the version that is stored now.
func (w *modelWorld) widget(namespace, name string) *unstructured.Unstructured {
	widget := w.Widget(storageVersionOf(Get(w.T, w.CRD())).Name, name, "")
	widget.SetNamespace(namespace)
	widget.Object["spec"] = map[string]any{}
	return widget
}

func (w *modelWorld) liveFields() []string {
	spec := storageVersionOf(Get(w.T, w.CRD())).Schema.OpenAPIV3Schema.Properties["spec"]
	return slices.Sorted(maps.Keys(spec.Properties))
}

// writeWidget gives fields new values, to whose loss nobody has consented.
func (w *modelWorld) writeWidget(namespace, name string, fields ...string) {
	widget := w.widget(namespace, name)
	fill := func() {
		for _, field := range fields {
			text := w.unique("value")
			w.Must(unstructured.SetNestedField(widget.Object, text, "spec", field))
			w.values[modelField{namespace, name, field}] = modelValue{text: text}
		}
	}
	if w.Exists(widget) {
		w.Edit(widget, fill)
	} else {
		fill()
		w.Create(widget)
	}
	w.note("a user sets %v of Widget %s/%s", fields, namespace, name)
}

func (w *modelWorld) writeAnyWidget() {
	w.writeWidget(modelPick(w, w.namespaces()...), modelPick(w, "left", "right"), modelPick(w, w.liveFields()...))
}

func (w *modelWorld) editConfigMap() {
	key, value := modelPick(w, "level", "mode", "added"), w.unique("edit")
	edited := &corev1.ConfigMap{ObjectMeta: w.Meta(modelConfigMap)}
	w.Edit(edited, func() { edited.Data[key] = value })
	w.edits[key] = value
	w.note("a user sets %s of the ConfigMap", key)
}

// question finds a plan that waits for an annotation, or for any if that is empty. Nobody obliges the tenant.
func (w *modelWorld) question(annotation string) (*modelInstall, askedConsent) {
	for _, i := range []*modelInstall{w.platform, w.rival} {
		for _, asked := range i.questions {
			if annotation == "" || asked.Annotation == annotation {
				return i, asked
			}
		}
	}
	return nil, askedConsent{}
}

func modelAsks(annotation string) func(*modelWorld) bool {
	return func(w *modelWorld) bool {
		asker, _ := w.question(annotation)
		return asker != nil
	}
}

// modelConsent writes the annotation that a plan asks for, as a user of GitOps would.
func modelConsent(annotation string) func(*modelWorld) {
	return func(w *modelWorld) {
		asker, asked := w.question(annotation)
		w.recordConsent(asked)
		w.answer(asker, asked)
	}
}

// answer also touches the plan. Davit does not watch every object, and could else look only some steps later.
func (w *modelWorld) answer(asker *modelInstall, asked askedConsent) {
	asked.write(w.T)
	mark := w.unique("answer")
	w.Edit(asker.plan, func() { metav1.SetMetaDataAnnotation(&asker.plan.ObjectMeta, "example.com/touched", mark) })
}

// recordConsent marks in the model what a question names, as things stand now.
func (w *modelWorld) recordConsent(asked askedConsent) {
	w.note("on %s %s: %s=%s", asked.Kind, asked.Name, asked.Annotation, asked.Value)
	if asked.Annotation == handOverAnnotation {
		w.handedOver[asked.Kind+" "+asked.Name] = true
		return
	}
	counts := w.countsOf(asked)
	for key, value := range w.values {
		if counts["spec."+key.field][key.namespace] > 0 {
			w.values[key] = modelValue{text: value.text, mayDrop: true}
		}
	}
}

// countsOf reads the counts of a consent to dropping values, by field and namespace.
func (w *modelWorld) countsOf(asked askedConsent) map[string]map[string]int {
	var consent struct{ Fields map[string]map[string]int }
	w.Must(json.Unmarshal([]byte(asked.Value), &consent))
	return consent.Fields
}

// consentTooLate stores more values between reading a question and answering it.
func (w *modelWorld) consentTooLate() {
	asker, asked := w.question(mayDropAnnotation)
	w.recordConsent(asked)
	w.writeWidget(modelPick(w, w.namespaces()...), w.unique("widget"), w.liveFields()...)
	w.answer(asker, asked)
}

func (w *modelWorld) handToStranger() {
	asker, asked := w.question(handOverAnnotation)
	asked.Value = modelPick(w, w.target+"/"+asker.pkg, asker.NS+"/stranger")
	w.note("on %s %s: %s=%s", asked.Kind, asked.Name, asked.Annotation, asked.Value)
	w.answer(asker, asked)
}

// approveOnly is all that someone can do who may write plans, and not the object at risk.
func (w *modelWorld) approveOnly() {
	asker, _ := w.question("")
	for _, approved := range []bool{false, true} {
		w.Edit(asker.plan, func() { asker.plan.Spec.Approved = approved })
	}
}

func (w *modelWorld) installRival() {
	w.rival.subscribe(w.publishRival(modelPick(w, "ClusterRole", "Service")))
}

func (w *modelWorld) uninstallRival() { w.uninstall(w.rival) }

// tenantTries upgrades the tenant's operator if it runs, and otherwise installs it afresh.
func (w *modelWorld) tenantTries(option Option, objects ...client.Object) {
	release := w.publishTenant(option, objects...)
	if w.tenant.isRunning() {
		w.tenant.pin(release.version)
		return
	}
	if w.tenant.subscription != nil {
		w.uninstall(w.tenant)
	}
	w.tenant.subscribe(release)
}

// tenantShipsWidgets only adds a field, so nothing but the account's rights stands in its way.
func (w *modelWorld) tenantShipsWidgets() {
	schema := w.newestSchema()
	schema.fields = append(schema.fields, modelSmuggled)
	crd := schema.crd(w.APIGroup())
	w.tenantTries(Owns(crd), crd)
}

func (w *modelWorld) tenantShipsVaults() {
	crd := w.vaults(modelSmuggled)
	w.tenantTries(Owns(crd), crd)
}

// tenantClaimsCRDs also makes the tenant a user of the Widgets' present version, which must then stay served.
func (w *modelWorld) tenantClaimsCRDs() {
	widgets := w.CRD(storageVersionOf(Get(w.T, w.CRD())).Name)
	w.tenantTries(func(csv *CSV) {
		Owns(w.vaults())(csv)
		Owns(widgets)(csv)
	})
}

func (w *modelWorld) tenantAsksForSecrets() {
	w.tenantTries(func(csv *CSV) {
		permissions := &csv.Spec.InstallStrategy.StrategySpec.Permissions[0]
		permissions.Rules = append(permissions.Rules, Rule("secrets"))
	})
}
