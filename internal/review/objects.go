package review

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/render"
)

// Planned gets the object of each step, from the bundle's image where the step only refers to it.
func Planned(namespace string, status v1alpha1.InstallPlanStatus, pull func(image string) (*bundle.Bundle, error)) ([]*Object, error) {
	steps := &plan.Reader{Namespace: namespace, Lookups: status.BundleLookups}
	steps.Fetch = func(step *v1alpha1.Step, _ *plan.Reference) (*bundle.Bundle, error) {
		if steps.Image(step) == "" {
			return nil, fmt.Errorf("%s has no image, and its content is kept in Davit's own namespace", step.Resolving)
		}
		return pull(steps.Image(step))
	}
	var objects []*Object
	for _, step := range status.Plan {
		if step == nil {
			return nil, errors.New("a step is empty")
		}
		object, err := steps.Object(step)
		if err != nil {
			return nil, err
		}
		objects = append(objects, object)
	}
	return objects, nil
}

// stepReference is an object with no more than the kind and the name of a step's.
func stepReference(step *v1alpha1.Step) *Object {
	object := kube.Empty(plan.KindOf(step))
	object.SetName(step.Resource.Name)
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
	if err := manifest.Decode(naming.JSON(object.Object), csv); err != nil {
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
