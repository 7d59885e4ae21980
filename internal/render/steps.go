// Package render turns bundles and CSVs into the objects that they stand for. It changes none of its inputs.
package render

import (
	"fmt"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/naming"
)

// Install says where and as what a bundle is installed.
type Install struct {
	Namespace string
	Replaces  string
	// Properties is the value of the CSV's properties annotation.
	Properties string
}

// Bundle lists what installing a bundle creates: its CSV, its other manifests, then service accounts and RBAC.
// References to the CSV have no UID yet.
func Bundle(content *bundle.Bundle, install Install) ([]*unstructured.Unstructured, error) {
	csv := content.CSV.DeepCopy()
	csv.ObjectMeta = metav1.ObjectMeta{
		Name: csv.Name, Namespace: install.Namespace, Labels: csv.Labels,
		Annotations: naming.Merge(csv.Annotations, map[string]string{naming.Properties: install.Properties}),
	}
	// A CSV that was saved from a cluster must not pass for a copy.
	delete(csv.Labels, naming.CopiedFrom)
	csv.APIVersion, csv.Spec.Replaces = v1alpha1.ClusterServiceVersionAPIVersion, install.Replaces
	first, err := Unstructured(csv)
	if err != nil {
		return nil, err
	}
	objects := []*unstructured.Unstructured{first}
	for _, shipped := range content.Objects {
		objects = append(objects, shipped.DeepCopy())
	}
	for _, typed := range permissions(csv) {
		generated, err := Unstructured(typed)
		if err != nil {
			return nil, err
		}
		at := slices.IndexFunc(objects, func(o *unstructured.Unstructured) bool {
			return o.GetKind() == generated.GetKind() && o.GetName() == generated.GetName()
		})
		if at < 0 {
			objects = append(objects, generated)
		} else if generated.GetKind() == rbacv1.ServiceAccountKind {
			objects[at].SetOwnerReferences(generated.GetOwnerReferences())
		}
	}
	return objects, nil
}

// Unstructured converts an object, leaving out its status.
func Unstructured(object any) (*unstructured.Unstructured, error) {
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(object)
	if err != nil {
		return nil, fmt.Errorf("converting %T: %w", object, err)
	}
	delete(fields, "status")
	return &unstructured.Unstructured{Object: fields}, nil
}

// ServiceAccounts names those of clusterPermissions, then those of permissions, with repeats.
func ServiceAccounts(csv *v1alpha1.ClusterServiceVersion) []string {
	var names []string
	strategy := csv.Spec.InstallStrategy.StrategySpec
	for _, permission := range slices.Concat(strategy.ClusterPermissions, strategy.Permissions) {
		names = append(names, permission.ServiceAccountName)
	}
	return names
}

func permissions(csv *v1alpha1.ClusterServiceVersion) []any {
	var objects []any
	references := []metav1.OwnerReference{naming.CSVReference(csv)}
	for _, name := range ServiceAccounts(csv) {
		if name != "default" {
			objects = append(objects, &corev1.ServiceAccount{
				TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: rbacv1.ServiceAccountKind},
				ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: csv.Namespace, OwnerReferences: references},
			})
		}
	}
	strategy := csv.Spec.InstallStrategy.StrategySpec
	for _, item := range strategy.Permissions {
		hash := naming.HashJSON(map[string]any{"name": csv.Name, "permission": item})
		meta := metav1.ObjectMeta{Name: naming.Hashed(csv.Name+"-"+item.ServiceAccountName, hash), Namespace: csv.Namespace, OwnerReferences: references}
		objects = append(objects, grant("Role", meta, csv, item)...)
	}
	for _, item := range strategy.ClusterPermissions {
		hash := naming.HashJSON(map[string]any{"name": csv.Name, "namespace": csv.Namespace, "permission": item})
		objects = append(objects, grant("ClusterRole", metav1.ObjectMeta{Name: naming.Hashed(csv.Name, hash)}, csv, item)...)
	}
	return objects
}

// grant makes a role of that kind and its binding. The cluster-wide types have the fields of the namespaced ones.
func grant(kind string, meta metav1.ObjectMeta, csv *v1alpha1.ClusterServiceVersion, item v1alpha1.StrategyDeploymentPermissions) []any {
	hashed := func(content any) metav1.ObjectMeta {
		meta.Labels = naming.Merge(naming.CSVOwner(csv).Labels(), map[string]string{naming.PermissionsHash: naming.Hash(naming.JSON(content))})
		return meta
	}
	version := rbacv1.SchemeGroupVersion.String()
	ref, subjects := roleRef(kind, meta.Name), serviceAccountSubjects(csv.Namespace, item.ServiceAccountName)
	return []any{
		&rbacv1.Role{TypeMeta: metav1.TypeMeta{APIVersion: version, Kind: kind}, ObjectMeta: hashed(item.Rules), Rules: item.Rules},
		&rbacv1.RoleBinding{
			TypeMeta:   metav1.TypeMeta{APIVersion: version, Kind: kind + "Binding"},
			ObjectMeta: hashed(map[string]any{"RoleRef": ref, "Subjects": subjects}), RoleRef: ref, Subjects: subjects,
		},
	}
}

func roleRef(kind, name string) rbacv1.RoleRef {
	return rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: kind, Name: name}
}

func serviceAccountSubjects(namespace string, names ...string) []rbacv1.Subject {
	var subjects []rbacv1.Subject
	for _, name := range names {
		subjects = append(subjects, rbacv1.Subject{Kind: rbacv1.ServiceAccountKind, Name: name, Namespace: namespace})
	}
	return subjects
}
