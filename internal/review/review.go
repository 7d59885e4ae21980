// Package review says what a set of objects asks for, and how it differs from the set that it replaces.
package review

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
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

// Compare takes objects that all name the operator's namespace, as for Rights.
func Compare(before, after []*Object) Diff {
	had, gets := grantsOf(before), grantsOf(after)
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
		if object.GetLabels()[naming.PermissionsHash] == "" {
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

// WithRunning adds what runs each CSV among the objects: Deployments, Services, webhooks and APIServices, all without their certificates.
func WithRunning(objects []*Object) ([]*Object, error) {
	all := slices.Clone(objects)
	for _, object := range objects {
		if object.GetKind() != naming.CSVKind {
			continue
		}
		csv := &v1alpha1.ClusterServiceVersion{}
		if err := runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, csv); err != nil {
			return nil, fmt.Errorf("%s: %w", Key(object), err)
		}
		more, err := running(csv)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", Key(object), err)
		}
		all = append(all, more...)
	}
	return all, nil
}

func running(csv *v1alpha1.ClusterServiceVersion) ([]*Object, error) {
	var typed []client.Object
	for _, entry := range csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs {
		typed = append(typed, render.Deployment(csv, entry, render.Settings{}))
		if len(render.Ports(csv, entry.Name)) > 0 {
			typed = append(typed, render.Service(csv, entry, nil))
		}
	}
	for _, webhook := range csv.Spec.WebhookDefinitions {
		if webhook.Type == v1alpha1.ConversionWebhook {
			continue
		}
		configuration, err := render.Admission(csv, webhook, &operatorsv1.OperatorGroup{}, nil)
		if err != nil {
			return nil, err
		}
		configuration.SetName(webhook.GenerateName) // The rest of the name comes from a UID that no CSV has yet.
		typed = append(typed, configuration)
	}
	for _, api := range csv.Spec.APIServiceDefinitions.Owned {
		typed = append(typed, render.APIService(csv, api, nil))
	}
	var objects []*Object
	for _, item := range typed {
		kind, err := apiutil.GVKForObject(item, kube.Scheme)
		if err != nil {
			return nil, err
		}
		item.GetObjectKind().SetGroupVersionKind(kind)
		object, err := render.Unstructured(item)
		if err != nil {
			return nil, err
		}
		objects = append(objects, object)
	}
	return objects, nil
}
