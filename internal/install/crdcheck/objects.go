package crdcheck

import (
	"cmp"
	"context"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"

	"k8s.io/apiextensions-apiserver/pkg/apis/apiextensions"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	structural "k8s.io/apiextensions-apiserver/pkg/apiserver/schema"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/cel"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/cel/model"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/defaulting"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/pruning"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/validation"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	fieldpath "k8s.io/apimachinery/pkg/util/validation/field"
	celconfig "k8s.io/apiserver/pkg/apis/cel"
	"k8s.io/apiserver/pkg/cel/common"
	"k8s.io/client-go/tools/cache"

	"davit.dev/davit/internal/naming"
)

// compiled is a version's schema in the forms that the API server's own code works with.
type compiled struct {
	shape     *structural.Structural
	validator validation.SchemaValidator
	// rules returns nil for a schema without CEL rules.
	rules func() *cel.Validator
}

func compile(version *Version) (compiled, error) {
	source := anything
	if version.Schema != nil && version.Schema.OpenAPIV3Schema != nil {
		source = version.Schema.OpenAPIV3Schema
	}
	internal := &apiextensions.JSONSchemaProps{}
	err := extensionsv1.Convert_v1_JSONSchemaProps_To_apiextensions_JSONSchemaProps(source, internal, nil)
	if err != nil {
		return compiled{}, err
	}
	shape, err := structural.NewStructural(internal)
	if err != nil {
		return compiled{}, err
	}
	validator, _, err := validation.NewSchemaValidator(internal)
	rules := sync.OnceValue(func() *cel.Validator { return cel.NewValidator(shape, true, celconfig.PerCallLimit) })
	return compiled{shape: shape, validator: validator, rules: rules}, err
}

// compileLive takes a schema from before Kubernetes required structural ones as accepting anything.
func compileLive(version *Version) compiled {
	live, err := compile(version)
	if err != nil {
		live, _ = compile(&Version{})
	}
	return live
}

// dropped lists the values that the API server would prune from an object, and the nulls that it would put a default in
// place of.
func (c compiled) dropped(object map[string]any) []Value {
	read := runtime.DeepCopyJSON(object)
	pruning.Prune(read, c.shape, true)
	defaulting.Default(read, c.shape)
	return missing(object, read, c.shape, place{})
}

// missing lists what is in a value and not in what is left of it.
func missing(value, left any, shape *structural.Structural, at place) (found []Value) {
	switch whole := value.(type) {
	case nil:
		if left != nil {
			found = append(found, Value{Field: at.field, Path: at.path})
		}
	case []any:
		items, _ := left.([]any)
		if len(items) < len(whole) {
			return []Value{{Field: at.field, Path: at.path, Value: whole}}
		}
		for i, item := range whole {
			found = append(found, missing(item, items[i], itemShape(shape), at.item(i))...)
		}
	case map[string]any:
		fields, _ := left.(map[string]any)
		for key, child := range whole {
			childShape, isMapKey := fieldShape(shape, key)
			place := at.child(key, isMapKey)
			if fields[key] != nil {
				found = append(found, missing(child, fields[key], childShape, place)...)
			} else if child != nil {
				found = append(found, Value{Field: place.field, Path: place.path, Value: child})
			}
		}
	}
	return found
}

func itemShape(shape *structural.Structural) *structural.Structural {
	return cmp.Or(shape.Items, &structural.Structural{})
}

func fieldShape(shape *structural.Structural, key string) (child *structural.Structural, isMapKey bool) {
	declared, found := shape.Properties[key]
	if !found && shape.AdditionalProperties != nil && shape.AdditionalProperties.Structural != nil {
		return shape.AdditionalProperties.Structural, true
	}
	return &declared, false
}

// dropDefaults removes the values that the API server filled in, since nobody chose them.
func dropDefaults(value any, shape *structural.Structural) {
	switch typed := value.(type) {
	case []any:
		for _, item := range typed {
			dropDefaults(item, itemShape(shape))
		}
	case map[string]any:
		for key, child := range typed {
			childShape, isMapKey := fieldShape(shape, key)
			// A default is itself filled in with the defaults of its fields.
			usual := runtime.DeepCopyJSONValue(childShape.Default.Object)
			defaulting.Default(usual, childShape)
			if !isMapKey && usual != nil && reflect.DeepEqual(usual, child) {
				delete(typed, key)
			} else {
				dropDefaults(child, childShape)
			}
		}
	}
}

// asRead is an object as the API server would read it under this schema.
func (c compiled) asRead(object *unstructured.Unstructured) map[string]any {
	read := object.DeepCopy().Object
	pruning.Prune(read, c.shape, true)
	defaulting.PruneNonNullableNullsWithoutDefaults(read, c.shape)
	defaulting.Default(read, c.shape)
	return read
}

// schemaFaults lists the fields that fail the OpenAPI schema, and not their values: the object may be another tenant's.
func (c compiled) schemaFaults(object *unstructured.Unstructured) sets.Set[string] {
	faults := sets.New[string]()
	for _, fault := range validation.ValidateCustomResource(nil, c.asRead(object), c.validator) {
		faults.Insert(fault.Field + ": " + fault.Type.String())
	}
	return faults
}

// ruleFaults lists the CEL rules for which the API server would refuse an unrelated edit of an object. Its ratcheting
// excuses a rule on a value that the edit leaves alone. Every edit changes the object, and its spec or status.
func (c compiled) ruleFaults(ctx context.Context) func(*unstructured.Unstructured) sets.Set[string] {
	return func(object *unstructured.Unstructured) sets.Set[string] {
		faults := sets.New[string]()
		if c.rules() == nil {
			return faults
		}
		read := c.asRead(object)
		edit := common.NewCorrelatedObject(read, beforeAnEdit(read), &model.Structural{Structural: c.shape})
		ratcheting := cel.WithRatcheting(edit)
		refusals, _ := c.rules().Validate(ctx, nil, c.shape, read, read, celconfig.RuntimeCELCostBudget, ratcheting)
		for _, refusal := range refusals {
			faults.Insert(describeRule(refusal))
		}
		return faults
	}
}

func describeRule(refusal *fieldpath.Error) string {
	if refusal.Field == (*fieldpath.Path)(nil).String() {
		return "a CEL rule on the whole object"
	}
	return "a CEL rule on " + refusal.Field
}

// beforeAnEdit is an object that differs from this one at its root, in its spec and in its status, and nowhere below.
func beforeAnEdit(object map[string]any) map[string]any {
	const edited = "a field that was edited"
	before := maps.Clone(object)
	before[edited] = true
	for _, part := range []string{"spec", "status"} {
		if fields, isMap := object[part].(map[string]any); isMap {
			fields = maps.Clone(fields)
			fields[edited] = true
			before[part] = fields
		}
	}
	return before
}

// newFaults describes what is wrong with an object after a change and was not before. It is empty if nothing is.
func newFaults(object *unstructured.Unstructured, before, after func(*unstructured.Unstructured) sets.Set[string]) string {
	faults := after(object)
	if len(faults) > 0 {
		faults = faults.Difference(before(object))
	}
	if len(faults) == 0 {
		return ""
	}
	const shown = 10
	listed := naming.Abridge(slices.Sorted(maps.Keys(faults)), shown, "and ")
	return describe(object) + ": " + strings.Join(listed, ", ")
}

func describe(object *unstructured.Unstructured) string {
	return object.GetKind() + " " + cache.MetaObjectToName(object).String()
}
