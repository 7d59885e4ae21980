package apply

import (
	"reflect"
	"regexp"
	"slices"
	"strings"
)

// covers reports whether live has every field of desired. What the server adds is no difference,
// and neither is a zero value that it leaves out.
func covers(live, desired any) bool {
	switch want := desired.(type) {
	case map[string]any:
		got, _ := live.(map[string]any)
		for key, value := range want {
			if key == "labels" || key == "annotations" {
				if !hasKeys(got[key], value) {
					return false
				}
			}
			if !covers(got[key], value) {
				return false
			}
		}
		return true
	case []any:
		got, _ := live.([]any)
		return slices.EqualFunc(got, want, covers)
	}
	return live == desired || live == nil && reflect.ValueOf(desired).IsZero()
}

// hasKeys is for maps in which a key with an empty value means something.
func hasKeys(live, desired any) bool {
	got, _ := live.(map[string]any)
	want, _ := desired.(map[string]any)
	for key := range want {
		if _, ok := got[key]; !ok {
			return false
		}
	}
	return true
}

// dropNulls removes unset fields, but not from a schema, in which null can be a default.
func dropNulls(value any) {
	switch typed := value.(type) {
	case map[string]any:
		for key, child := range typed {
			if child == nil {
				delete(typed, key)
			} else if key != "openAPIV3Schema" {
				dropNulls(child)
			}
		}
	case []any:
		for _, child := range typed {
			dropNulls(child)
		}
	}
}

// A create forgives unknown fields and repeated list keys, which published bundles have. An apply names them in its error.
var (
	unknownField = regexp.MustCompile(`(\.\S+): field not declared in schema`)
	repeatedKey  = regexp.MustCompile(`(\.\S+): duplicate entries for key \[(.*?)\]`)
	listIndex    = regexp.MustCompile(`\[.*?\]`)
)

// dropRefusedField removes what an apply's error complains of, and reports whether there was any such thing.
func dropRefusedField(object map[string]any, err error) (dropped bool) {
	if err == nil {
		return false
	}
	for _, match := range unknownField.FindAllStringSubmatch(err.Error(), -1) {
		visit(object, fieldPath(match[1]), func(parent map[string]any, key string) {
			delete(parent, key)
			dropped = true
		})
	}
	for _, match := range repeatedKey.FindAllStringSubmatch(err.Error(), -1) {
		visit(object, fieldPath(match[1]), func(parent map[string]any, key string) {
			items, _ := parent[key].([]any)
			if kept := lastOfEach(items, strings.Split(match[2], ",")); len(kept) < len(items) {
				parent[key], dropped = kept, true
			}
		})
	}
	return dropped
}

func fieldPath(printed string) []string {
	return strings.Split(listIndex.ReplaceAllString(printed, ""), ".")[1:]
}

// visit finds a path in every item of the lists along it.
func visit(value any, path []string, found func(parent map[string]any, key string)) {
	switch typed := value.(type) {
	case []any:
		for _, item := range typed {
			visit(item, path, found)
		}
	case map[string]any:
		if child, ok := typed[path[0]]; ok && len(path) == 1 {
			found(typed, path[0])
		} else if ok {
			visit(child, path[1:], found)
		}
	}
}

// lastOfEach keeps the last of the items that agree in the fields of "field=value" keys.
func lastOfEach(items []any, keys []string) []any {
	same := func(a, b any) bool {
		first, isMap := a.(map[string]any)
		second, _ := b.(map[string]any)
		if !isMap {
			return reflect.DeepEqual(a, b)
		}
		return !slices.ContainsFunc(keys, func(key string) bool {
			field, _, _ := strings.Cut(key, "=")
			return !reflect.DeepEqual(first[field], second[field])
		})
	}
	var kept []any
	for i, item := range items {
		if !slices.ContainsFunc(items[i+1:], func(later any) bool { return same(item, later) }) {
			kept = append(kept, item)
		}
	}
	return kept
}
