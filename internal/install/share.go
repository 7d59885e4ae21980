package install

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/component-helpers/auth/rbac/validation"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// addTo lets a bundle use an object that is not its operator's, provided that nothing in it has to be changed or
// removed.
func (w Writer) addTo(ctx context.Context, live *unstructured.Unstructured, shipment Shipment) (apply.Result, error) {
	desired, ownership := shipment.Object, w.ownershipOf(live)
	ofAnotherPackage := len(ownership.Rivals) > 0 && !Predates(live)
	if fields := disagreements(desired, live, ofAnotherPackage); len(fields) > 0 {
		obstacle := "the bundle's differs in " + strings.Join(fields, ", ")
		return apply.Result{}, notOwned(live, w.Operator, ownership, obstacle)
	}
	var failure error
	written, err := kube.Change(ctx, w.cluster, w.ActorFor(Install), live, func(edited *unstructured.Unstructured) {
		switch {
		case holdsValues(live.GetKind()):
			values := valuesOf(desired)
			maps.Copy(values, valuesOf(live))
			failure = setValues(edited, values)
		case live.GetKind() == rbacv1.ServiceAccountKind:
			joinPullSecrets(edited, live, desired)
		}
		if ofAnotherPackage {
			w.holdToo(edited, shipment, ownership)
		} else if isBinding(live) {
			w.addSubjects(edited, desired)
		}
	})
	changed := written.GetResourceVersion() != live.GetResourceVersion()
	return apply.Result{Changed: changed, Object: written}, cmp.Or(failure, err)
}

// holdToo makes an object of another package's stay until both operators have gone.
func (w Writer) holdToo(edited *unstructured.Unstructured, shipment Shipment, ownership Ownership) {
	tied := shipment.Object.DeepCopy()
	w.tie(tied, edited, shipment.Tie, ownership)
	edited.SetOwnerReferences(apply.JoinReferences(edited.GetOwnerReferences(), tied.GetOwnerReferences()))
	edited.SetLabels(naming.Merge(edited.GetLabels(), naming.ComponentLabels(tied)))
	if all := claimsOf(tied); len(all) > 0 {
		all.writeTo(edited)
	} else if isBinding(edited) {
		edited.Object["subjects"] = union(subjectsOf(edited), subjectsOf(tied))
	}
}

// addSubjects adds to a user's binding under a claim, so that the operator's subjects, and only those, go with it.
func (w Writer) addSubjects(edited, desired *unstructured.Unstructured) {
	all, present := claimsOf(edited), subjectsOf(edited)
	if len(all) == 0 && len(union(present, subjectsOf(desired))) == len(present) {
		return
	}
	all.credit(predated, edited)
	all[w.claimant()] = subjectsOf(desired)
	all.writeTo(edited)
}

// disagreements lists the fields in which a live object would have to change to be what a bundle ships.
func disagreements(desired, live *unstructured.Unstructured, ofAnotherPackage bool) []string {
	switch kind := live.GetKind(); {
	case kind == rbacv1.ServiceAccountKind:
		return nil
	case holdsValues(kind) && !ofAnotherPackage:
		return nil // A user's values are edits, made in advance.
	case holdsValues(kind):
		return disagreeingValues(desired, live)
	case isBinding(live):
		return apply.Differences(live, only(desired, "roleRef"))
	case strings.HasSuffix(kind, "Role"):
		return disagreeingRights(desired, live)
	}
	fields := apply.Differences(live, withoutUnsetPorts(desired))
	// A selector with more labels selects other pods.
	liveSelector, _, _ := unstructured.NestedFieldNoCopy(live.Object, "spec", "selector")
	selector, _, _ := unstructured.NestedFieldNoCopy(desired.Object, "spec", "selector")
	if !kube.Same(liveSelector, selector) && !slices.Contains(fields, "spec.selector") {
		fields = append(fields, "spec.selector")
	}
	return fields
}

// disagreeingRights lets no role fit by adding. More rules would give its present subjects more rights,
// and fewer would give the operator more than it asks for.
func disagreeingRights(desired, live *unstructured.Unstructured) []string {
	const aggregation = "aggregationRule"
	switch {
	case !kube.Same(live.Object[aggregation], desired.Object[aggregation]):
		return []string{aggregation}
	case live.Object[aggregation] == nil && !sameRules(desired, live):
		return []string{"rules"}
	}
	return nil
}

// withoutUnsetPorts drops the target port 0 that a generated Service has, since the API server takes that for none.
func withoutUnsetPorts(object *unstructured.Unstructured) *unstructured.Unstructured {
	object = object.DeepCopy()
	ports, _, _ := unstructured.NestedFieldNoCopy(object.Object, "spec", "ports")
	listed, _ := ports.([]any)
	for _, item := range listed {
		if port, _ := item.(map[string]any); port["targetPort"] == int64(0) {
			delete(port, "targetPort")
		}
	}
	return object
}

// disagreeingValues counts a value that a user has edited as the one that the other package ships.
func disagreeingValues(desired, live *unstructured.Unstructured) []string {
	theirs := hashesOf(live)
	_ = json.Unmarshal([]byte(live.GetAnnotations()[shippedKey]), &theirs) // OLM notes none.
	var keys []string
	for key, hash := range hashesOf(desired) {
		if other, found := theirs[key]; found && other != hash {
			keys = append(keys, "key "+key)
		}
	}
	slices.Sort(keys)
	return keys
}

func only(object *unstructured.Unstructured, field string) *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{field: object.Object[field]}}
}

func sameRules(a, b *unstructured.Unstructured) bool {
	var first, second rbacv1.Role
	converter := runtime.DefaultUnstructuredConverter
	if converter.FromUnstructured(a.Object, &first) != nil || converter.FromUnstructured(b.Object, &second) != nil {
		return false
	}
	covers, _ := validation.Covers(first.Rules, second.Rules)
	covered, _ := validation.Covers(second.Rules, first.Rules)
	return covers && covered
}

// Agree reports whether two packages ship an object alike, so that they can share it.
func Agree(a, b *unstructured.Unstructured) bool {
	if a.GetKind() == kube.CRDKind.Kind {
		first, firstErr := typedCRD(a)
		second, secondErr := typedCRD(b)
		return firstErr != nil || secondErr != nil || crdcheck.Covers(first, second) && crdcheck.Covers(second, first)
	}
	return len(disagreements(a, b, true))+len(disagreements(b, a, true)) == 0
}
