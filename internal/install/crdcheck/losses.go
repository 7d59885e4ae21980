package crdcheck

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"davit.dev/davit/internal/naming"
)

// Value is one value of an object.
type Value struct {
	// Field stands for the same place in every item of a list or a map, as spec.rules[*].host does.
	Field string `json:"field"`
	// Path is the exact place, such as spec.rules[2].host.
	Path  string `json:"path"`
	Value any    `json:"value"`
}

// place is where a walk through an object has got to.
type place struct{ field, path string }

const anyItem, anyKey = "[*]", "*"

func (p place) item(index int) place {
	return place{p.field + anyItem, p.path + "[" + strconv.Itoa(index) + "]"}
}

func (p place) child(key string, isMapKey bool) place {
	separator, field := ".", key
	if p.path == "" {
		separator = ""
	}
	if isMapKey {
		field = anyKey
	}
	return place{p.field + separator + field, p.path + separator + key}
}

// ValuesOf lists the values that an object has in a field.
func ValuesOf(object *unstructured.Unstructured, field string) []Value {
	found := valuesAt(object.Object, place{}, field)
	slices.SortFunc(found, func(a, b Value) int { return strings.Compare(a.Path, b.Path) })
	return found
}

func valuesAt(value any, at place, field string) (found []Value) {
	if at.field == field {
		return []Value{{Field: field, Path: at.path, Value: value}}
	}
	if !strings.HasPrefix(field, at.field) {
		return nil
	}
	switch typed := value.(type) {
	case []any:
		for i, item := range typed {
			found = append(found, valuesAt(item, at.item(i), field)...)
		}
	case map[string]any:
		for key, child := range typed {
			found = append(found, valuesAt(child, at.child(key, false), field)...)
			if key != anyKey {
				found = append(found, valuesAt(child, at.child(key, true), field)...)
			}
		}
	}
	return found
}

// Counts maps a field to the number of objects that have a value in it, by namespace.
// Cluster-scoped objects count under the empty namespace.
type Counts map[string]map[string]int

// Within reports whether every count is at most that of the same field and namespace in the limits.
func (c Counts) Within(limits Counts) bool {
	for field, namespaces := range c {
		for namespace, count := range namespaces {
			if count > limits[field][namespace] {
				return false
			}
		}
	}
	return true
}

// Lines has one for each field, such as "spec.size (10 in team-a, 1 in team-b)".
func (c Counts) Lines() []string {
	var lines []string
	for _, field := range slices.Sorted(maps.Keys(c)) {
		var counts []string
		for _, namespace := range slices.Sorted(maps.Keys(c[field])) {
			where := "in " + namespace
			if namespace == "" {
				where = "cluster-wide"
			}
			counts = append(counts, fmt.Sprintf("%d %s", c[field][namespace], where))
		}
		lines = append(lines, field+" ("+strings.Join(counts, ", ")+")")
	}
	return lines
}

// Losses are the stored values that a change would drop. They hold no value, only hashes.
type Losses struct {
	Counts Counts
	// Versions are those through which the values were seen.
	Versions sets.Set[string]
	// Example names one value and its object.
	Example string

	counted sets.Set[countedField]
	hashes  sets.Set[string]
}

type countedField struct {
	object types.UID
	field  string
}

func (l *Losses) add(object *unstructured.Unstructured, values []Value) {
	slices.SortFunc(values, func(a, b Value) int { return strings.Compare(a.Path, b.Path) })
	for _, value := range values {
		if l.Counts == nil {
			l.Counts, l.Versions = Counts{}, sets.New[string]()
			l.counted, l.hashes = sets.New[countedField](), sets.New[string]()
			l.Example = value.Path + " of " + describe(object)
		}
		l.Versions.Insert(object.GroupVersionKind().Version)
		// An operator may rewrite a status all the time, and nobody could consent in between.
		if !strings.HasPrefix(value.Path+".", "status.") {
			l.hashes.Insert(naming.HashJSON([]any{object.GetUID(), value.Path, value.Value}))
		}
		key := countedField{object.GetUID(), value.Field}
		if l.counted.Has(key) {
			continue
		}
		l.counted.Insert(key)
		if l.Counts[value.Field] == nil {
			l.Counts[value.Field] = map[string]int{}
		}
		l.Counts[value.Field][object.GetNamespace()]++
	}
}

// Digest changes with any of the values outside a status. The objects' UIDs go into it, so it gives no value away.
func (l Losses) Digest() string {
	sum := sha256.Sum256(naming.JSON(sets.List(l.hashes)))
	return fmt.Sprintf("%x", sum[:12])
}
