package crdcheck

import (
	"maps"
	"slices"

	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/util/sets"
)

// This file compares schemas without looking at any object. Where it is unsure, it answers that an object could be
// harmed.

type props = extensionsv1.JSONSchemaProps

// anything is the schema of a value that the API server stores as it comes.
var anything = &props{XPreserveUnknownFields: new(true)}

// schemaOf leaves out the fields that every object keeps, whatever its schema says.
func schemaOf(version *Version) *props {
	if version.Schema == nil || version.Schema.OpenAPIV3Schema == nil {
		return anything
	}
	root := *version.Schema.OpenAPIV3Schema
	root.Properties = maps.Clone(root.Properties)
	for _, field := range []string{"apiVersion", "kind", "metadata"} {
		delete(root.Properties, field)
	}
	return &root
}

// Covers reports whether a CRD serves every version that another does, and takes every object that the other takes.
func Covers(wide, narrow *CRD) bool {
	if wide.Spec.Scope != narrow.Spec.Scope || wide.Spec.Names.Kind != narrow.Spec.Names.Kind {
		return false
	}
	return !slices.ContainsFunc(narrow.Spec.Versions, func(version Version) bool {
		other := VersionOf(wide, version.Name)
		if other == nil || version.Served && !other.Served || HasStatus(&version) && !HasStatus(other) {
			return true
		}
		return !keepsFields(schemaOf(&version), schemaOf(other)) || !accepts(schemaOf(&version), schemaOf(other))
	})
}

// OnlyAdds reports whether the next CRD's versions are the live one's with nothing but further fields, columns and
// versions.
func OnlyAdds(live, next *CRD) bool {
	return Covers(next, live) && !slices.ContainsFunc(live.Spec.Versions, func(before Version) bool {
		after := VersionOf(next, before.Name)
		same := before.Storage == after.Storage && before.Served == after.Served &&
			equality.Semantic.DeepEqual(before.Subresources, after.Subresources)
		keepsAll := hasAll(after.AdditionalPrinterColumns, before.AdditionalPrinterColumns) &&
			hasAll(after.SelectableFields, before.SelectableFields)
		return !same || !keepsAll || !accepts(schemaOf(after), schemaOf(&before))
	})
}

func hasAll[T comparable](whole, part []T) bool { return sets.New(whole...).HasAll(part...) }

// HasStatus reports whether a version has the status subresource.
func HasStatus(version *Version) bool {
	return version.Subresources != nil && version.Subresources.Status != nil
}

// SameFields reports whether an object can pass between two versions, unconverted, and lose nothing.
func SameFields(a, b *Version) bool {
	return keepsFields(schemaOf(a), schemaOf(b)) && keepsFields(schemaOf(b), schemaOf(a))
}

// keepsFields reports whether after prunes nothing that before keeps.
func keepsFields(before, after *props) bool {
	if after == anything {
		return true
	}
	if before.Nullable && !after.Nullable && after.Default != nil {
		return false // A null would read as the default.
	}
	return eachChild(before, after, func(before, after *props) bool {
		return after != nil && keepsFields(before, after)
	})
}

// accepts reports whether after asks no more of a value than before does.
func accepts(before, after *props) bool {
	if after == anything {
		return true
	}
	if !sets.New(before.Required...).HasAll(after.Required...) {
		return false
	}
	if len(after.Enum) > 0 && (len(before.Enum) == 0 || !enumOf(after).IsSuperset(enumOf(before))) {
		return false
	}
	return equality.Semantic.DeepEqual(otherConstraints(before), otherConstraints(after)) &&
		eachChild(before, after, func(before, after *props) bool { return after == nil || accepts(before, after) })
}

func enumOf(schema *props) sets.Set[string] {
	values := sets.New[string]()
	for _, value := range schema.Enum {
		values.Insert(string(value.Raw))
	}
	return values
}

// otherConstraints is a schema without its prose, its children and the constraints that accepts compares itself.
func otherConstraints(schema *props) props {
	rest := *schema
	rest.Description, rest.Title, rest.Example, rest.ExternalDocs = "", "", nil, nil
	rest.Properties, rest.AdditionalProperties, rest.Items, rest.XPreserveUnknownFields = nil, nil, nil, nil
	rest.Required, rest.Enum = nil, nil
	return rest
}

// eachChild reports whether a test holds for each field and item that before can have.
// Its second argument is nil where after would prune that child.
func eachChild(before, after *props, holds func(before, after *props) bool) bool {
	pairs := [][2]*props{{undeclared(before), undeclared(after)}, {items(before), items(after)}}
	for name := range sets.KeySet(before.Properties).Union(sets.KeySet(after.Properties)) {
		pairs = append(pairs, [2]*props{field(before, name), field(after, name)})
	}
	return !slices.ContainsFunc(pairs, func(pair [2]*props) bool { return pair[0] != nil && !holds(pair[0], pair[1]) })
}

func field(schema *props, name string) *props {
	if declared, found := schema.Properties[name]; found {
		return &declared
	}
	return undeclared(schema)
}

// undeclared is the schema of the fields that are not among the properties, or nil if they are pruned.
func undeclared(schema *props) *props {
	switch extra := schema.AdditionalProperties; {
	case extra != nil && extra.Schema != nil:
		return extra.Schema
	case preservesUnknown(schema):
		return anything
	case extra != nil && extra.Allows:
		return &props{}
	}
	return nil
}

func items(schema *props) *props {
	switch {
	case schema.Items != nil && schema.Items.Schema != nil && preservesUnknown(schema):
		item := *schema.Items.Schema
		item.XPreserveUnknownFields = schema.XPreserveUnknownFields // The API server passes it on to a list's items.
		return &item
	case schema.Items != nil:
		return schema.Items.Schema
	case preservesUnknown(schema) && schema.Type != "object":
		return anything
	}
	return nil
}

func preservesUnknown(schema *props) bool {
	return schema.XPreserveUnknownFields != nil && *schema.XPreserveUnknownFields
}
