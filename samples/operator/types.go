package main

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Phrasebook is how one language, its name, says hello.
type Phrasebook struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Hello string `json:"hello"`
	} `json:"spec"`
	Status struct {
		Usable bool `json:"usable"`
	} `json:"status"`
}

// Greeting asks for someone to be greeted.
type Greeting struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Name     string `json:"name"`
		Language string `json:"language,omitempty"`
	} `json:"spec"`
	Status struct {
		Message string `json:"message,omitempty"`
		By      string `json:"by,omitempty"`
	} `json:"status"`
}

// DeepCopyObject implements runtime.Object.
func (p *Phrasebook) DeepCopyObject() runtime.Object {
	copied := *p
	p.DeepCopyInto(&copied.ObjectMeta)
	return &copied
}

// DeepCopyObject implements runtime.Object.
func (g *Greeting) DeepCopyObject() runtime.Object {
	copied := *g
	g.DeepCopyInto(&copied.ObjectMeta)
	return &copied
}

type list[T any, P interface {
	*T
	runtime.Object
}] struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []T `json:"items"`
}

func (l *list[T, P]) DeepCopyObject() runtime.Object {
	copied := &list[T, P]{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy()}
	for i := range l.Items {
		copied.Items = append(copied.Items, *P(&l.Items[i]).DeepCopyObject().(P))
	}
	return copied
}

type greetingList = list[Greeting, *Greeting]

func addTypes(scheme *runtime.Scheme) {
	version := schema.GroupVersion{Group: "samples.davit.dev", Version: "v1"}
	scheme.AddKnownTypes(version, &Phrasebook{}, &Greeting{})
	scheme.AddKnownTypeWithName(version.WithKind("PhrasebookList"), &list[Phrasebook, *Phrasebook]{})
	scheme.AddKnownTypeWithName(version.WithKind("GreetingList"), &greetingList{})
	metav1.AddToGroupVersion(scheme, version)
}
