package install

import (
	"encoding/json"
	"maps"
	"slices"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// claimsKey annotates an object that bundles ship and that no owner reference can tie to their CSVs.
const claimsKey = "davit.dev/claims"

// Claimants that are no CSV.
const (
	// predated stands for whoever made an object before any plan did. It lets go only by a handover.
	predated = "*"
	// unrecorded stands for operators that hold an object without having claimed it, as those that OLM installed may.
	unrecorded = "?"
)

// claims maps each "namespace/csv" that ships an object to the subjects it gives it, if it is a binding.
type claims map[string][]any

func claimsOf(object metav1.Object) claims {
	found := claims{}
	text, claimed := object.GetAnnotations()[claimsKey]
	if claimed && (json.Unmarshal([]byte(text), &found) != nil || found == nil) {
		return claims{predated: nil} // Nobody can tell any more whose it is.
	}
	return found
}

// Predates reports whether an object is marked as having been there before any plan shipped it.
func Predates(object metav1.Object) bool { return claimsOf(object).has(predated) }

func (c claims) has(claimant string) bool {
	_, found := c[claimant]
	return found
}

func (c claims) csvs() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(c)), func(claimant string) bool {
		return claimant == predated || claimant == unrecorded
	})
}

// credit gives a claimant those subjects of a live binding that no CSV put there, so that they outlast every other
// claim.
func (c claims) credit(claimant string, live *unstructured.Unstructured) {
	var fromCSVs []any
	for _, csv := range c.csvs() {
		fromCSVs = union(fromCSVs, c[csv])
	}
	before := c[claimant]
	c[claimant] = slices.DeleteFunc(slices.Clone(subjectsOf(live)), func(subject any) bool {
		return contains(fromCSVs, subject) && !contains(before, subject)
	})
}

// writeTo gives an object the claims and, if it is a binding, the subjects of all claimants.
func (c claims) writeTo(object *unstructured.Unstructured) {
	annotate(object, claimsKey, string(naming.JSON(c)))
	if !isBinding(object) {
		return
	}
	var subjects []any
	for _, claimant := range slices.Sorted(maps.Keys(c)) {
		subjects = union(subjects, c[claimant])
	}
	object.Object["subjects"] = subjects
}

func isBinding(object *unstructured.Unstructured) bool { return object.Object["roleRef"] != nil }

// subjectsOf returns a binding's subjects as the API server stores them, so that equal ones compare as equal.
func subjectsOf(binding *unstructured.Unstructured) []any {
	subjects, _, _ := unstructured.NestedSlice(binding.Object, "subjects")
	for _, item := range subjects {
		subject, _ := item.(map[string]any)
		maps.DeleteFunc(subject, func(_ string, value any) bool { return value == "" })
		if kind := subject["kind"]; kind == rbacv1.UserKind || kind == rbacv1.GroupKind {
			subject["apiGroup"] = rbacv1.GroupName
		}
	}
	return subjects
}

func contains(list []any, item any) bool {
	return slices.ContainsFunc(list, func(known any) bool { return kube.Same(known, item) })
}

func union(list, more []any) []any {
	for _, item := range more {
		if !contains(list, item) {
			list = append(list, item)
		}
	}
	return list
}

func annotate(object metav1.Object, key, value string) {
	object.SetAnnotations(naming.Merge(object.GetAnnotations(), map[string]string{key: value}))
}

func unannotate(object metav1.Object, key string) {
	annotations := maps.Clone(object.GetAnnotations())
	delete(annotations, key)
	object.SetAnnotations(annotations)
}
