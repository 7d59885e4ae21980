package review_test

import (
	"fmt"
	"slices"
	"testing"

	. "github.com/onsi/gomega"
	"pgregory.net/rapid"
	"sigs.k8s.io/yaml"

	"davit.dev/davit/internal/review"
)

func objects(texts ...string) (all []*review.Object) {
	for _, text := range texts {
		object := &review.Object{}
		if err := yaml.Unmarshal([]byte(text), &object.Object); err != nil {
			panic(err)
		}
		all = append(all, object)
	}
	return all
}

type rule struct{ kind, resource, verb string }

func granting(rules []rule) (texts []string) {
	for i, r := range rules {
		texts = append(texts,
			fmt.Sprintf(`{kind: %s, metadata: {name: r%d}, rules: [{apiGroups: [""], resources: [%q], verbs: [%q]}]}`, r.kind, i, r.resource, r.verb),
			fmt.Sprintf(`{kind: %sBinding, metadata: {name: r%d}, roleRef: {kind: %[1]s, name: r%[2]d}, subjects: [{kind: ServiceAccount, name: op}]}`, r.kind, i))
	}
	return texts
}

func TestARightIsNewExactlyWhenNoOldRuleCoversIt(t *testing.T) {
	rules := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) rule {
		return rule{
			rapid.SampledFrom([]string{"Role", "ClusterRole"}).Draw(t, "kind"),
			rapid.SampledFrom([]string{"pods", "secrets", "*"}).Draw(t, "resource"), rapid.SampledFrom([]string{"get", "delete", "*"}).Draw(t, "verb"),
		}
	}), 0, 4)
	rapid.Check(t, func(t *rapid.T) {
		before, after := rules.Draw(t, "before"), rules.Draw(t, "after")
		want, got := map[rule]bool{}, map[rule]bool{}
		for _, r := range after {
			if !slices.ContainsFunc(before, func(old rule) bool {
				return (old.kind == "ClusterRole" || r.kind == "Role") && (old.resource == "*" || old.resource == r.resource) && (old.verb == "*" || old.verb == r.verb)
			}) {
				want[r] = true
			}
		}
		for _, right := range review.Compare("", objects(granting(before)...), objects(granting(after)...)).NewRights {
			for _, verb := range right.Verbs {
				got[rule{map[string]string{review.Namespaced: "Role", review.ClusterWide: "ClusterRole"}[right.Scope], right.Resource, verb}] = true
			}
		}
		NewWithT(t).Expect(got).To(Equal(want))
	})
}

func TestCRDChangesLeaveDescriptionsOut(t *testing.T) {
	crd := func(versions string) []*review.Object {
		return objects(`{kind: CustomResourceDefinition, metadata: {name: c}, spec: {versions: [` + versions + `]}}`)
	}
	diff := review.Compare("",
		crd(`{name: v0}, {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {description: old, properties:
  {size: {type: string}, mode: {enum: [a, b]}, list: {items: {properties: {old: {}}}}}}}}`),
		crd(`{name: v2, storage: true}, {name: v1, schema: {openAPIV3Schema: {description: new, required: [size], properties:
  {size: {type: integer}, mode: {enum: [a]}, list: {items: {properties: {new: {}}}}}}}}`))
	NewWithT(t).Expect(diff.CRDs[0].Details).To(HaveExactElements("v0 is removed", "v2 is added", "v2 becomes the stored version", "v1 is no longer served",
		"v1 requires .size", "v1 drops .list[*].old", "v1 adds .list[*].new", "v1 changes the validation or default of .mode", `v1 changes .size from "string" to "integer"`))
}

func TestABundleCannotLabelAnObjectOutOfADiff(t *testing.T) {
	labelled := objects(`{kind: NetworkPolicy, metadata: {name: open, labels: {olm.permissions.hash: x}}}`)
	NewWithT(t).Expect(review.Compare("", nil, labelled).Objects).To(ConsistOf(review.Change{Action: "add", Object: "NetworkPolicy open"}))
}
