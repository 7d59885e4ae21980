package review

import (
	"fmt"
	"maps"
	"slices"

	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"davit.dev/davit/internal/kube"
)

type version = extensionsv1.CustomResourceDefinitionVersion

// crdChanges leaves descriptions out, since they change with most releases and decide nothing.
func crdChanges(before, after *Object) []string {
	var old, next extensionsv1.CustomResourceDefinition
	for object, into := range map[*Object]any{before: &old, after: &next} {
		if err := runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, into); err != nil {
			return []string{"cannot be compared: " + err.Error()}
		}
	}
	var changes []string
	if old.Spec.Scope != next.Spec.Scope {
		changes = append(changes, fmt.Sprintf("scope %s becomes %s", old.Spec.Scope, next.Spec.Scope))
	}
	for _, was := range old.Spec.Versions {
		if !slices.ContainsFunc(next.Spec.Versions, func(v version) bool { return v.Name == was.Name }) {
			changes = append(changes, was.Name+" is removed")
		}
	}
	for _, is := range next.Spec.Versions {
		was := version{Served: is.Served, Schema: is.Schema, Subresources: is.Subresources}
		if at := slices.IndexFunc(old.Spec.Versions, func(v version) bool { return v.Name == is.Name }); at >= 0 {
			was = old.Spec.Versions[at]
		} else {
			changes = append(changes, is.Name+" is added")
		}
		for _, change := range versionChanges(was, is) {
			changes = append(changes, is.Name+" "+change)
		}
	}
	return changes
}

func versionChanges(was, is version) []string {
	var changes []string
	if was.Served != is.Served {
		changes = append(changes, map[bool]string{true: "is served again", false: "is no longer served"}[is.Served])
	}
	if is.Storage && !was.Storage {
		changes = append(changes, "becomes the stored version")
	}
	if is.Deprecated && !was.Deprecated {
		changes = append(changes, "is deprecated")
	}
	if !kube.Same(was.Subresources, is.Subresources) {
		changes = append(changes, "changes its subresources")
	}
	if was.Schema != nil && is.Schema != nil && was.Schema.OpenAPIV3Schema != nil && is.Schema.OpenAPIV3Schema != nil {
		changes = schemaChanges(changes, "", *was.Schema.OpenAPIV3Schema, *is.Schema.OpenAPIV3Schema)
	}
	return changes
}

type props = extensionsv1.JSONSchemaProps

func schemaChanges(changes []string, path string, was, is props) []string {
	if was.Type != is.Type {
		return append(changes, fmt.Sprintf("changes %s from %q to %q", path, was.Type, is.Type))
	}
	for _, name := range is.Required {
		if !slices.Contains(was.Required, name) {
			changes = append(changes, "requires "+path+"."+name)
		}
	}
	if !kube.Same(rulesOf(was), rulesOf(is)) {
		changes = append(changes, "changes the validation or default of "+max(path, "."))
	}
	old, next := partsOf(was), partsOf(is)
	for _, name := range slices.Sorted(maps.Keys(old)) {
		if part, kept := next[name]; kept {
			changes = schemaChanges(changes, path+name, old[name], part)
		} else {
			changes = append(changes, "drops "+path+name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(next)) {
		if _, known := old[name]; !known {
			changes = append(changes, "adds "+path+name)
		}
	}
	return changes
}

func partsOf(s props) map[string]props {
	parts := map[string]props{}
	for name, part := range s.Properties {
		parts["."+name] = part
	}
	if s.Items != nil && s.Items.Schema != nil {
		parts["[*]"] = *s.Items.Schema
	}
	if s.AdditionalProperties != nil && s.AdditionalProperties.Schema != nil {
		parts[".*"] = *s.AdditionalProperties.Schema
	}
	return parts
}

func rulesOf(s props) props {
	s.Description, s.Title, s.Example, s.Required, s.Properties, s.Items, s.AdditionalProperties = "", "", nil, nil, nil, nil, nil
	return s
}
