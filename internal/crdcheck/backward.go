package crdcheck

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"

	structural "k8s.io/apiextensions-apiserver/pkg/apiserver/schema"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/defaulting"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/tenancy"
)

// Backward refuses to go back to an operator that was written for an older CRD, if it could not work with what is stored.
// The live CRD stays, but that operator would drop the fields that it does not know whenever it wrote an object.
func Backward(ctx context.Context, reader client.Reader, live, older *crd, targets tenancy.Targets) error {
	refuse := func(format string, args ...any) error {
		return plan.Lasting(fmt.Errorf("going back would strand data of %s: %s", live.Name, fmt.Sprintf(format, args...)))
	}
	for _, stored := range live.Status.StoredVersions {
		if !slices.ContainsFunc(older.Spec.Versions, named(stored)) {
			return refuse("objects may be stored as version %s, which the earlier release does not know", stored)
		}
	}
	var findings, validation Findings
	for _, version := range older.Spec.Versions {
		at := slices.IndexFunc(live.Spec.Versions, named(version.Name))
		if version.Storage && (at < 0 || !live.Spec.Versions[at].Served) {
			return refuse("the earlier release uses version %s, which is no longer served", version.Name)
		}
		// One version shows every object. Reading a second may need a conversion webhook that has failed.
		if at < 0 || !live.Spec.Versions[at].Storage || version.Schema == nil {
			continue
		}
		prune, pruneErr := newInspector(version.Schema.OpenAPIV3Schema, false, &findings)
		validate, validateErr := newInspector(version.Schema.OpenAPIV3Schema, true, &validation)
		_, shape, shapeErr := shapeOf(live.Spec.Versions[at].Schema.OpenAPIV3Schema)
		if err := cmp.Or(pruneErr, validateErr, shapeErr); err != nil {
			return refuse("schema of version %s: %v", version.Name, err)
		}
		if err := each(ctx, reader, live, version.Name, func(object *unstructured.Unstructured) {
			if namespace := object.GetNamespace(); namespace != "" && !targets.All() && !slices.Contains(targets, namespace) {
				return
			}
			// An operator writes the status anew, and the API server puts the defaults back.
			delete(object.Object, "status")
			validate(object.DeepCopy())
			dropDefaults(object.Object, shape)
			prune(object)
		}); err != nil {
			return fmt.Errorf("reading the objects of %s: %w", live.Name, err)
		}
	}
	switch {
	case len(findings.Losses) > 0:
		return refuse("the earlier release does not know %s", strings.Join(findings.Losses, ", "))
	case validation.Violation != "":
		return refuse("the earlier release would not accept %s", validation.Violation)
	}
	return nil
}

func dropDefaults(value any, shape *structural.Structural) {
	switch typed := value.(type) {
	case []any:
		for _, item := range typed {
			dropDefaults(item, cmp.Or(shape.Items, &structural.Structural{}))
		}
	case map[string]any:
		for key, child := range typed {
			field, declared := shape.Properties[key]
			if !declared && shape.AdditionalProperties != nil && shape.AdditionalProperties.Structural != nil {
				field = *shape.AdditionalProperties.Structural
			}
			// A default is itself filled in with the defaults of its fields.
			usual := runtime.DeepCopyJSONValue(field.Default.Object)
			if defaulting.Default(usual, &field); declared && usual != nil && reflect.DeepEqual(usual, child) {
				delete(typed, key)
			} else {
				dropDefaults(child, &field)
			}
		}
	}
}
