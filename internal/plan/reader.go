package plan

import (
	"slices"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	k8sjson "k8s.io/apimachinery/pkg/util/json"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/render"
)

// Reader finds the objects of a plan's steps, alike for those who review it and for Davit, which carries it out.
type Reader struct {
	Namespace string
	Lookups   []v1alpha1.BundleLookup
	// Fetch is called once for each bundle.
	Fetch func(step *v1alpha1.Step, reference *Reference) (*bundle.Bundle, error)

	rendered map[string][]*unstructured.Unstructured
}

// Image is that of a step's bundle, if it has one.
func (r *Reader) Image(step *v1alpha1.Step) string {
	reference := ReferenceIn(step)
	if reference == nil {
		return ""
	}
	for _, lookup := range r.Lookups {
		if reference.Image == "" && lookup.Identifier == step.Resolving {
			return lookup.Path // OLM's plans pin nothing.
		}
	}
	return reference.Image
}

// Object returns a copy of a step's.
func (r *Reader) Object(step *v1alpha1.Step) (*unstructured.Unstructured, error) {
	reference, resource := ReferenceIn(step), step.Resource
	if reference == nil {
		return inline(step)
	}
	if r.rendered[step.Resolving] == nil {
		fetched, err := r.Fetch(step, reference)
		if err != nil {
			return nil, err
		}
		objects, err := render.Bundle(fetched, render.Install{Namespace: r.Namespace, Replaces: reference.Replaces, Properties: reference.Properties})
		if err != nil {
			return nil, Lasting(err)
		}
		if r.rendered == nil {
			r.rendered = map[string][]*unstructured.Unstructured{}
		}
		r.rendered[step.Resolving] = objects
	}
	at := slices.IndexFunc(r.rendered[step.Resolving], func(object *unstructured.Unstructured) bool {
		return StepKind(object) == resource.Kind && object.GetName() == resource.Name
	})
	if at < 0 {
		return nil, Invalidf("%s holds no %s %s", r.Image(step), resource.Kind, resource.Name)
	}
	return r.rendered[step.Resolving][at].DeepCopy(), nil
}

// KindOf is the kind of a step's object.
func KindOf(step *v1alpha1.Step) schema.GroupVersionKind {
	return schema.GroupVersionKind{Group: step.Resource.Group, Version: step.Resource.Version, Kind: strings.Replace(step.Resource.Kind, BundleSecretKind, "Secret", 1)}
}

func inline(step *v1alpha1.Step) (*unstructured.Unstructured, error) {
	object, kind := &unstructured.Unstructured{}, KindOf(step)
	documents, err := manifest.All(strings.NewReader(step.Resource.Manifest))
	if err != nil || len(documents) != 1 || k8sjson.Unmarshal(documents[0], &object.Object) != nil {
		return nil, Invalidf("the manifest of %s %s is not one object", step.Resource.Kind, step.Resource.Name)
	}
	if object.GetAPIVersion() == "" {
		object.SetAPIVersion(kind.GroupVersion().String())
	}
	if version := object.GetAPIVersion(); kind.Kind == bundle.CRDKind && !strings.Contains(version, "/") {
		object.SetAPIVersion(extensionsv1.GroupName + "/" + version)
	}
	// The step's kind is the one that is checked.
	object.SetKind(kind.Kind)
	return object, nil
}
