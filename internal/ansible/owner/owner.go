// Package owner says how a resource is known to the proxy, and how the objects that it made point back to it.
package owner

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
)

// These stand in for an owner reference, which cannot leave its namespace.
const (
	NameAnnotation = "operator-sdk/primary-resource"
	KindAnnotation = "operator-sdk/primary-resource-type"
)

// Owner is the resource that a run is for.
type Owner struct {
	APIVersion string    `json:"apiVersion"`
	Kind       string    `json:"kind"`
	Name       string    `json:"name"`
	UID        types.UID `json:"uid"`
	Namespace  string
}

// User is the basic-auth name under which the owner's run calls the proxy.
func (o Owner) User() string {
	text, _ := json.Marshal(o) // Strings always encode.
	return base64.URLEncoding.EncodeToString(text)
}

// Parse reads what User wrote, in either alphabet of base64.
func Parse(user string) (Owner, error) {
	var o Owner
	text, err := base64.RawURLEncoding.DecodeString(strings.NewReplacer("+", "-", "/", "_", "=", "").Replace(user))
	if err == nil {
		err = json.Unmarshal(text, &o)
	}
	if err == nil && slices.Contains([]string{o.APIVersion, o.Kind, o.Name, string(o.UID)}, "") {
		err = errors.New("it needs apiVersion, kind, name and uid")
	}
	if err != nil {
		return o, fmt.Errorf("the user name is not an owner as JSON in base64: %w", err)
	}
	return o, nil
}

// GroupVersionKind is the owner's.
func (o Owner) GroupVersionKind() schema.GroupVersionKind {
	return schema.FromAPIVersionAndKind(o.APIVersion, o.Kind)
}

// Claim marks an object that lives in a namespace, or in none, as the owner's.
func (o Owner) Claim(object metav1.Object, namespace string) {
	if o.Namespace == "" || o.Namespace == namespace {
		refer(object, metav1.OwnerReference{APIVersion: o.APIVersion, Kind: o.Kind, Name: o.Name, UID: o.UID})
		return
	}
	annotate(object, o.Namespace+"/"+o.Name, o.GroupVersionKind().GroupKind().String())
}

// Keep copies the marks that owners of some kinds have left on an object to the content that is to replace it.
func Keep(from, to metav1.Object, kinds []schema.GroupKind) {
	for _, reference := range from.GetOwnerReferences() {
		if slices.Contains(kinds, kindOf(reference)) {
			refer(to, reference)
		}
	}
	if annotations := from.GetAnnotations(); slices.Contains(kinds, annotatedKind(from)) {
		annotate(to, annotations[NameAnnotation], annotations[KindAnnotation])
	}
}

// Of lists an object's owners of one kind.
func Of(object metav1.Object, kind schema.GroupKind, namespaced bool) []types.NamespacedName {
	var owners []types.NamespacedName
	for _, reference := range object.GetOwnerReferences() {
		if kindOf(reference) == kind {
			owners = append(owners, types.NamespacedName{Namespace: object.GetNamespace(), Name: reference.Name})
		}
	}
	if namespace, name, found := strings.Cut(object.GetAnnotations()[NameAnnotation], "/"); annotatedKind(object) == kind {
		if !found {
			namespace, name = "", namespace
		}
		owners = append(owners, types.NamespacedName{Namespace: namespace, Name: name})
	}
	if !namespaced {
		for i := range owners {
			owners[i].Namespace = ""
		}
	}
	return owners
}

func kindOf(reference metav1.OwnerReference) schema.GroupKind {
	return schema.FromAPIVersionAndKind(reference.APIVersion, reference.Kind).GroupKind()
}

func annotatedKind(object metav1.Object) schema.GroupKind {
	return schema.ParseGroupKind(object.GetAnnotations()[KindAnnotation])
}

func refer(object metav1.Object, reference metav1.OwnerReference) {
	references := object.GetOwnerReferences()
	if !slices.ContainsFunc(references, func(other metav1.OwnerReference) bool { return other.UID == reference.UID }) {
		object.SetOwnerReferences(append(references, reference))
	}
}

func annotate(object metav1.Object, name, kind string) {
	holder := metav1.ObjectMeta{Annotations: object.GetAnnotations()}
	metav1.SetMetaDataAnnotation(&holder, NameAnnotation, name)
	metav1.SetMetaDataAnnotation(&holder, KindAnnotation, kind)
	object.SetAnnotations(holder.Annotations)
}
