package review

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	k8sjson "k8s.io/apimachinery/pkg/util/json"
	k8syaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/render"
)

// Planned gets the object of each step, from the bundle's image where the step only refers to it.
func Planned(namespace string, status v1alpha1.InstallPlanStatus, pull func(image string) (*bundle.Bundle, error)) ([]*Object, error) {
	var objects []*Object
	rendered := map[string][]*Object{}
	for _, step := range status.Plan {
		if step == nil {
			return nil, errors.New("a step is empty")
		}
		reference := plan.ReferenceIn(step)
		if reference == nil {
			object := stepReference(step)
			document, err := k8syaml.ToJSON([]byte(step.Resource.Manifest))
			if err := cmp.Or(err, k8sjson.Unmarshal(document, &object.Object)); err != nil {
				return nil, fmt.Errorf("the manifest of %s: %w", Key(object), err)
			}
			objects = append(objects, object)
			continue
		}
		if rendered[step.Resolving] == nil {
			for _, lookup := range status.BundleLookups {
				if lookup.Identifier == step.Resolving {
					reference.Image = cmp.Or(reference.Image, lookup.Path) // OLM's plans pin nothing.
				}
			}
			if reference.Image == "" {
				return nil, fmt.Errorf("%s has no image, and its content is kept in Davit's own namespace", step.Resolving)
			}
			content, err := pull(reference.Image)
			if err == nil {
				rendered[step.Resolving], err = render.Bundle(content, render.Install{Namespace: namespace, Replaces: reference.Replaces, Properties: reference.Properties})
			}
			if err != nil {
				return nil, err
			}
		}
		key := Key(stepReference(step))
		at := slices.IndexFunc(rendered[step.Resolving], func(object *Object) bool { return Key(object) == key })
		if at < 0 {
			return nil, fmt.Errorf("the image of %s holds no %s", step.Resolving, key)
		}
		objects = append(objects, rendered[step.Resolving][at])
	}
	return objects, nil
}

// stepReference is an object with no more than the kind and the name of a step's.
func stepReference(step *v1alpha1.Step) *Object {
	resource := step.Resource
	object := kube.Empty(schema.GroupVersionKind{Group: resource.Group, Version: resource.Version, Kind: strings.Replace(resource.Kind, plan.BundleSecretKind, "Secret", 1)})
	object.SetName(resource.Name)
	return object
}

// MadeFor names what was made for a CSV, itself first. Complete is false if its plan has been collected, which alone knew the bundle's own objects.
func MadeFor(csv *kube.CSV, plans []v1alpha1.InstallPlan) (objects []*Object, complete bool, err error) {
	csv = csv.DeepCopy()
	csv.Kind = naming.CSVKind
	if objects, err = render.Bundle(&bundle.Bundle{CSV: csv}, render.Install{Namespace: csv.Namespace, Replaces: csv.Spec.Replaces}); err != nil {
		return nil, false, err
	}
	for i := range plans {
		if plans[i].Namespace != csv.Namespace || !plan.Created(&plans[i], csv.Name) {
			continue
		}
		complete = true
		for _, step := range plans[i].Status.Plan {
			if step != nil && step.Resolving == csv.Name && step.Resource.Kind != v1alpha1.SubscriptionKind && step.Resource.Kind != naming.CSVKind {
				objects = append(objects, stepReference(step))
			}
		}
	}
	return objects, complete, nil
}

// WithRunning adds what runs each CSV among the objects: Deployments, Services, webhooks and APIServices, all without their certificates.
func WithRunning(objects []*Object) ([]*Object, error) {
	all := slices.Clone(objects)
	for _, object := range objects {
		if object.GetKind() != naming.CSVKind {
			continue
		}
		more, err := running(object)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", Key(object), err)
		}
		all = append(all, more...)
	}
	return all, nil
}

func running(object *Object) ([]*Object, error) {
	csv := &kube.CSV{}
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, csv); err != nil {
		return nil, err
	}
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
	return Untyped(typed...)
}

// Untyped converts objects, each with its kind and without its status.
func Untyped(typed ...client.Object) (objects []*Object, _ error) {
	for _, item := range typed {
		kind, kindErr := apiutil.GVKForObject(item, kube.Scheme)
		object, err := render.Unstructured(item)
		if err := cmp.Or(kindErr, err); err != nil {
			return nil, err
		}
		object.SetGroupVersionKind(kind)
		objects = append(objects, object)
	}
	return objects, nil
}
