package kube

import (
	"reflect"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/naming"
)

// IsCustom reports whether the API server stores objects of a kind that its Go type may refuse. They are to be read with Typed.
func IsCustom(kind schema.GroupVersionKind) bool {
	return kind.Group == "operators.coreos.com" || kind.Group == proxyKind.Group
}

// Typed turns a custom resource into the example's type. If it does not fit, it is naming.Unreadable and lacks its spec, or its status too.
func Typed(raw *unstructured.Unstructured, example runtime.Object) (typed client.Object) {
	// The API module panics on an updateStrategy without registryPoll.
	if _, polls, _ := unstructured.NestedMap(raw.Object, "spec", "updateStrategy", "registryPoll"); !polls {
		unstructured.RemoveNestedField(raw.Object, "spec", "updateStrategy")
	}
	decode := func() error {
		typed = reflect.New(reflect.TypeOf(example).Elem()).Interface().(client.Object)
		return manifest.Decode(naming.JSON(raw.Object), typed)
	}
	err := decode()
	if err == nil {
		return typed
	}
	for _, part := range []string{"spec", "status"} {
		if delete(raw.Object, part); decode() == nil {
			break
		}
	}
	typed.SetAnnotations(naming.Merge(typed.GetAnnotations(), map[string]string{naming.Unreadable: err.Error()}))
	return typed
}
