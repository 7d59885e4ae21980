package crdcheck

import (
	"testing"

	. "github.com/onsi/gomega"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"pgregory.net/rapid"
)

var fieldNames = rapid.SampledFrom([]string{"a", "b"})

func anySchema(t *rapid.T, depth int) props {
	kinds := []string{"string", "anything", "object", "map", "array"}
	if depth == 0 {
		kinds = kinds[:2]
	}
	switch kind := rapid.SampledFrom(kinds).Draw(t, "kind"); kind {
	case "anything":
		return *anything
	case "map":
		values := anySchema(t, depth-1)
		return props{Type: "object", AdditionalProperties: &extensionsv1.JSONSchemaPropsOrBool{Allows: true, Schema: &values}}
	case "array":
		return props{Type: kind, Items: &extensionsv1.JSONSchemaPropsOrArray{Schema: new(anySchema(t, depth-1))}}
	case "object":
		object := props{Type: kind, Properties: map[string]props{}, Required: rapid.SliceOfN(fieldNames, 0, 1).Draw(t, "required")}
		if rapid.Bool().Draw(t, "open") {
			object.XPreserveUnknownFields = new(true)
		}
		for _, name := range rapid.SliceOfN(fieldNames, 0, 2).Draw(t, "fields") {
			object.Properties[name] = anySchema(t, depth-1)
		}
		return object
	}
	return props{Type: "string", MaxLength: rapid.SampledFrom([]*int64{nil, new(int64(1))}).Draw(t, "length")}
}

// valueOf makes a value that has the types of a schema. It may have fields that the schema prunes.
func valueOf(t *rapid.T, schema *props, depth int) any {
	kind := schema.Type
	if kind == "" {
		kind = rapid.SampledFrom([]string{"string", "object", "array"}[:min(3, 1+2*max(depth, 0))]).Draw(t, "type")
	}
	switch kind {
	case "array":
		return []any{valueOf(t, items(schema), depth-1)}
	case "object":
		object := map[string]any{}
		for _, name := range rapid.SliceOfN(fieldNames, 0, 3).Draw(t, "keys") {
			if child := field(schema, name); child != nil {
				object[name] = valueOf(t, child, depth-1)
			}
		}
		return object
	}
	return rapid.SampledFrom([]string{"x", "long"}).Draw(t, "text")
}

func versionWith(spec props) *Version {
	root := &props{Type: "object", Properties: map[string]props{"spec": spec}}
	return &Version{Schema: &extensionsv1.CustomResourceValidation{OpenAPIV3Schema: root}}
}

// Whenever the comparison of two schemas spares reading the objects, the API server's own code must find no harm to
// any.
func TestSchemasThatCompareAsSafeHarmNoObject(test *testing.T) {
	rapid.Check(test, func(t *rapid.T) {
		g := NewWithT(t)
		first := anySchema(t, 2)
		before, err := compile(versionWith(first))
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(keepsFields(&first, &first) && accepts(&first, &first)).To(BeTrue())
		for range 20 {
			second := anySchema(t, 2)
			after, err := compile(versionWith(second))
			g.Expect(err).NotTo(HaveOccurred())
			object := &unstructured.Unstructured{Object: map[string]any{"spec": valueOf(t, &first, 2)}}
			dropped := after.dropped(object.Object)
			for _, value := range dropped {
				g.Expect(ValuesOf(object, value.Field)).To(ContainElement(value), "what is named can be saved")
			}
			if !keepsFields(&first, &second) {
				continue
			}
			g.Expect(dropped).To(BeEmpty())
			if accepts(&first, &second) && len(before.schemaFaults(object)) == 0 {
				g.Expect(after.schemaFaults(object)).To(BeEmpty())
			}
		}
	})
}
