// Package review says what a set of objects asks for, and how it differs from the set that it replaces.
package review

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/naming"
)

// Object is any Kubernetes object.
type Object = unstructured.Unstructured

// Key is an object's kind and name.
func Key(object *Object) string { return object.GetKind() + " " + object.GetName() }

// Distinct keeps the first object of each key.
func Distinct(objects []*Object) []*Object {
	seen := map[string]bool{}
	return slices.DeleteFunc(slices.Clone(objects), func(object *Object) bool {
		repeated := seen[Key(object)]
		seen[Key(object)] = true
		return repeated
	})
}

// Change is what becomes of one object.
type Change struct {
	// Action is "add", "change" or "remove".
	Action  string   `json:"action"`
	Object  string   `json:"object"`
	Details []string `json:"details,omitempty"`
}

// Diff is what a plan changes.
type Diff struct {
	NewRights     []Right  `json:"newRights"`
	CRDs          []Change `json:"crds"`
	Objects       []Change `json:"objects"`
	DroppedRights []Right  `json:"droppedRights"`
}

// Compare takes what an operator in a namespace has, and what it would get.
func Compare(namespace string, before, after []*Object) Diff {
	had, gets := grantsOf(namespace, before), grantsOf(namespace, after)
	diff := Diff{NewRights: gets.beyond(had), DroppedRights: had.beyond(gets), CRDs: []Change{}, Objects: []Change{}}
	old, next := byKey(before), byKey(after)
	for _, key := range slices.Sorted(maps.Keys(next)) {
		was, is := old[key], next[key]
		list, compare := &diff.Objects, fieldChanges
		if is.GetKind() == bundle.CRDKind {
			list, compare = &diff.CRDs, crdChanges
		}
		if was == nil {
			*list = append(*list, Change{Action: "add", Object: key})
		} else if details := compare(was, is); len(details) > 0 {
			*list = append(*list, Change{Action: "change", Object: key, Details: details})
		}
	}
	for _, key := range slices.Sorted(maps.Keys(old)) {
		if next[key] == nil && old[key].GetKind() != bundle.CRDKind {
			diff.Objects = append(diff.Objects, Change{Action: "remove", Object: key})
		}
	}
	return diff
}

// byKey leaves out the roles made from a CSV's permissions, whose names change with each version. The rights speak for them.
func byKey(objects []*Object) map[string]*Object {
	found := map[string]*Object{}
	for _, object := range Distinct(objects) {
		// A bundle can put the label on any object of its own.
		if object.GetLabels()[naming.PermissionsHash] == "" || !isRole(object) && !isBinding(object) {
			found[Key(object)] = object
		}
	}
	return found
}

// fieldChanges compares content and leaves metadata aside. Only the fields of the new object count
// where the old one came from a cluster, which has filled in others.
func fieldChanges(before, after *Object) []string {
	old, next := map[string]string{}, map[string]string{}
	for object, leaves := range map[*Object]map[string]string{before: old, after: next} {
		for name, value := range object.Object {
			if name != "metadata" && name != "status" {
				flatten(leaves, name, value)
			}
		}
	}
	if before.GetUID() == "" {
		for path := range old {
			next[path] = cmp.Or(next[path], unset)
		}
	}
	var changes []string
	for _, path := range slices.Sorted(maps.Keys(next)) {
		switch was := cmp.Or(old[path], unset); {
		// The pods' annotations and this variable only repeat the CSV's.
		case was == next[path], strings.HasPrefix(path, "spec.template.metadata.annotations."), strings.HasSuffix(path, ".env[OPERATOR_CONDITION_NAME].value"):
		case after.GetKind() == "Secret", len(was)+len(next[path]) > maxShown:
			changes = append(changes, path)
		default:
			changes = append(changes, fmt.Sprintf("%s: %s -> %s", path, was, next[path]))
		}
	}
	return changes
}

const (
	unset = "(unset)"
	// maxShown is the length past which a change is named without its values. It lets two image references by digest through.
	maxShown = 400
)

// flatten addresses list items by name where they have one, so that an insertion is one change.
func flatten(leaves map[string]string, path string, value any) {
	switch value := value.(type) {
	case nil:
	case map[string]any:
		for name, field := range value {
			flatten(leaves, path+"."+name, field)
		}
	case []any:
		named := map[string]map[string]any{}
		for _, item := range value {
			fields, _ := item.(map[string]any)
			if name, _ := fields["name"].(string); name != "" && len(fields) > 1 {
				named[name] = maps.Clone(fields)
				delete(named[name], "name")
			}
		}
		if len(named) < len(value) {
			leaves[path] = string(naming.JSON(value))
			return
		}
		for name, fields := range named {
			flatten(leaves, path+"["+name+"]", fields)
		}
	default:
		leaves[path] = string(naming.JSON(value))
	}
}
