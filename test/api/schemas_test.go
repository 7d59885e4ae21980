package api_test

import (
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	. "davit.dev/davit/test/harness"
)

// withWidgetRule adds a CEL rule to a schema, at a path of fields below it.
func withWidgetRule(schema widgetSchema, rule string, path ...string) widgetSchema {
	if len(path) == 0 {
		schema.XValidations = extensionsv1.ValidationRules{{Rule: rule, Message: "the new rule refuses it"}}
		return schema
	}
	schema.Properties[path[0]] = withWidgetRule(schema.Properties[path[0]], rule, path[1:]...)
	return schema
}

// beginUpgradeToRule stores a red Widget, and upgrades to a release that differs only in one CEL rule.
func beginUpgradeToRule(t *T, rule string, path ...string) *olm.InstallPlan {
	t.Helper()
	first, next := storedWidgets("v1", "colour", "size"), storedWidgets("v1", "colour", "size")
	*next.Schema.OpenAPIV3Schema = withWidgetRule(*next.Schema.OpenAPIV3Schema, rule, path...)
	installFirstWidgetRelease(t, plainRelease(first).bundle(t, "1.0.0"), plainRelease(next).bundle(t, "1.1.0"))
	storeWidgetSpecs(t, "v1", t.NS, widgetSpecs{"the-red-one": {"colour": "red"}})
	return beginWidgetUpgrade(t)
}

// unrelatedWidgetEdit changes a field that no rule mentions.
const unrelatedWidgetEdit = `{"spec": {"size": "large"}}`

type widgetRule struct {
	rule string
	path []string
}

func TestANewCELRuleThatWouldRefuseAnyEditOfAStoredObjectFailsThePlan(test *testing.T) {
	test.Parallel()
	for title, added := range map[string]widgetRule{
		"on the root":       {"self.spec.colour != 'red'", nil},
		"on spec":           {"self.colour != 'red'", []string{"spec"}},
		"a transition rule": {"self != 'red' || oldSelf != 'red'", []string{"spec", "colour"}},
	} {
		test.Run(title, func(test *testing.T) {
			t := beginWithGroup(test)
			plan := beginUpgradeToRule(t, added.rule, added.path...)
			planComesToRest(t, plan)
			t.Expect(plan.Status.Phase).To(Equal(olm.InstallPlanPhaseFailed), plan.Status.Message)
			t.Expect(plan.Status.Message).To(ContainSubstring(t.NS + "/the-red-one"))
			t.Expect(originals(t)).To(ConsistOf(name(t, "1.0.0")))
			t.Expect(Get(t, t.CRD()).Generation).To(BeEquivalentTo(1))
			t.Must(patchWidget(t, "v1", "the-red-one", unrelatedWidgetEdit))
		})
	}
}

func TestANewCELRuleThatLeavesStoredObjectsEditableGoesAhead(test *testing.T) {
	test.Parallel()
	for title, added := range map[string]widgetRule{
		"ratcheting excuses it": {"self == 'green'", []string{"spec", "colour"}},
		"the object passes it":  {"self.colour == 'red'", []string{"spec"}},
	} {
		test.Run(title, func(test *testing.T) {
			t := beginWithGroup(test)
			widgetUpgradeFinishes(t, beginUpgradeToRule(t, added.rule, added.path...))
			t.Eventually(func() error {
				return createWidget(t, "v1", t.NS, "probe", map[string]any{"colour": "blue"}, metav1.DryRunAll)
			}).Should(MatchError(ContainSubstring("the new rule refuses it")))
			t.Must(patchWidget(t, "v1", "the-red-one", unrelatedWidgetEdit))
		})
	}
}

func TestAnObjectThatWasInvalidAlreadyDoesNotBlockAnUpgrade(test *testing.T) {
	t := beginWithGroup(test)
	describedAs := func(description string) *widgetDefinition {
		crd := defineWidgets(t, storedWidgets("v1", "colour"), servedWidgets("v2", "colour"))
		widgetFields(crd)["colour"] = widgetSchema{Type: "string", MaxLength: new(int64(3)), Description: description}
		return crd
	}
	first, next := describedAs("The colour."), describedAs("What colour it has.")
	installFirstWidgetRelease(t, widgetBundle(t, "1.0.0", first), widgetBundle(t, "1.1.0", next))
	// v2 has no limit, so it lets in what v1 would refuse.
	invalid := widgetSpecs{"too-long": {"colour": "turquoise"}}
	storeWidgetSpecs(t, "v2", t.NS, invalid)

	widgetUpgradeFinishes(t, beginWidgetUpgrade(t))
	t.Expect(widgetFields(Get(t, t.CRD()))["colour"].Description).To(Equal("What colour it has."))
	t.Expect(readWidgetSpecs(t, "v1")).To(Equal(invalid))
}

// beginUpgradeWithoutDefaultedSize stores Widgets, and upgrades to a release that drops spec.size and its default.
func beginUpgradeWithoutDefaultedSize(t *T, specs widgetSpecs) *olm.InstallPlan {
	t.Helper()
	first, next := defineWidgets(t, storedWidgets("v1", "colour")), defineWidgets(t, storedWidgets("v1", "colour"))
	widgetFields(first)["size"] = widgetSchema{Type: "string", Default: &extensionsv1.JSON{Raw: []byte(`"medium"`)}}
	installFirstWidgetRelease(t, widgetBundle(t, "1.0.0", first), widgetBundle(t, "1.1.0", next))
	storeWidgetSpecs(t, "v1", t.NS, specs)
	t.Expect(readWidgetSpecs(t, "v1")).To(HaveKeyWithValue("defaulted", HaveKeyWithValue("size", "medium")))
	return beginWidgetUpgrade(t)
}

func TestDroppingADefaultThatNobodySetAsksNothing(test *testing.T) {
	t := beginWithGroup(test)
	specs := widgetSpecs{"defaulted": {"colour": "red"}}
	widgetUpgradeFinishes(t, beginUpgradeWithoutDefaultedSize(t, specs))
	t.Eventually(widgetLister(t, "v1")).Should(Equal(specs))
}

func TestDroppingAFieldWithADefaultCountsOnlyTheValuesThatWereSet(test *testing.T) {
	t := beginWithGroup(test)
	plan := beginUpgradeWithoutDefaultedSize(t, widgetSpecs{"defaulted": {"colour": "red"}, "set": {"size": "large"}})
	planComesToRest(t, plan)
	t.Expect(plan.Status.Phase).To(Equal(olm.InstallPlanPhaseRequiresApproval), plan.Status.Message)
	t.Expect(plan.Status.Message).To(ContainSubstring("spec.size (1 in %s)", t.NS))
}
