// Package vars turns a resource into the extra variables of its run.
package vars

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/ansible/watches"
)

// maxDepth stays well below the nesting at which Ansible's own recursion gives out.
const maxDepth = 64

// For returns the variables that come from the resource, and the keys of its spec that were not allowed to be variables.
func For(watch *watches.Watch, resource *unstructured.Unstructured) (variables map[string]any, withheld []string, err error) {
	spec, _ := resource.Object["spec"].(map[string]any)
	asGiven := conversion{markUnsafe: watch.MarkUnsafe}
	renamed := conversion{markUnsafe: watch.MarkUnsafe, snakeCase: watch.SnakeCaseParameters}
	whole := "_" + strings.NewReplacer(".", "_", "-", "_").Replace(watch.Group+"_"+strings.ToLower(watch.Kind))

	variables = renamed.object(spec, 1)
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		if watch.MarkUnsafe && strings.HasPrefix(name, "ansible_") {
			delete(variables, name)
			withheld = append(withheld, name)
		}
	}
	var name any = resource.GetName()
	if strings.Contains(resource.GetName(), "{") { // The names of some built-in kinds can hold Jinja.
		name = asGiven.value(name, 0)
	}
	variables["ansible_operator_meta"] = map[string]any{"name": name, "namespace": resource.GetNamespace()}
	variables[whole], variables[whole+"_spec"] = asGiven.object(resource.Object, 0), asGiven.object(spec, 1)
	if asGiven.fault != nil {
		return nil, nil, asGiven.fault
	}
	return variables, withheld, renamed.fault
}

type conversion struct {
	snakeCase, markUnsafe bool
	fault                 error
}

func (c *conversion) value(value any, depth int) any {
	if depth > maxDepth {
		c.fault = fmt.Errorf("the resource is nested more than %d levels deep", maxDepth)
		return nil
	}
	switch value := value.(type) {
	case map[string]any:
		return c.object(value, depth)
	case []any:
		items := make([]any, len(value))
		for i, item := range value {
			items[i] = c.value(item, depth+1)
		}
		return items
	case string:
		if c.markUnsafe {
			return map[string]any{"__ansible_unsafe": value}
		}
	}
	return value
}

func (c *conversion) object(object map[string]any, depth int) map[string]any {
	converted := make(map[string]any, len(object))
	for _, key := range slices.Sorted(maps.Keys(object)) {
		name := key
		if c.snakeCase {
			name = SnakeCase(key)
		}
		if c.markUnsafe && strings.HasPrefix(name, "__ansible_") {
			c.fault = fmt.Errorf("the key %q would be read as an instruction to Ansible", key)
		}
		// Of keys that collide, the one that is spelt as the variable wins, or else the first in order.
		if _, taken := converted[name]; !taken || name == key {
			converted[name] = c.value(object[key], depth+1)
		}
	}
	return converted
}
