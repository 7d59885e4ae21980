package render

import (
	"maps"
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
)

// Promoted annotates a cluster-wide role or binding that was made from a namespaced one.
const Promoted = "davit.dev/promoted"

// Grant is a Role in an operator's namespace with the bindings to it.
type Grant struct {
	Role     *rbacv1.Role          `json:"role"`
	Bindings []*rbacv1.RoleBinding `json:"bindings"`
}

// Grants pairs roles with their bindings. A binding to any other role is left out.
func Grants(roles []*rbacv1.Role, bindings []*rbacv1.RoleBinding) []Grant {
	grants := make([]Grant, len(roles))
	for i, role := range roles {
		grants[i].Role = role
		for _, binding := range bindings {
			if binding.RoleRef.Kind == "Role" && binding.RoleRef.Name == role.Name {
				grants[i].Bindings = append(grants[i].Bindings, binding)
			}
		}
	}
	return grants
}

// Promote makes a grant hold in all namespaces. The role comes first.
func (g Grant) Promote(csv metav1.Object) []client.Object {
	meta := func(source metav1.Object) metav1.ObjectMeta {
		meta := labelled(csv, "", source.GetName())
		meta.Labels, meta.Annotations = naming.Merge(source.GetLabels(), meta.Labels), map[string]string{Promoted: "true"}
		return meta
	}
	readNamespaces := rbacv1.PolicyRule{Verbs: []string{"get", "list", "watch"}, APIGroups: []string{""}, Resources: []string{"namespaces"}}
	objects := []client.Object{&rbacv1.ClusterRole{ObjectMeta: meta(g.Role), Rules: append(slices.Clone(g.Role.Rules), readNamespaces)}}
	for _, binding := range g.Bindings {
		objects = append(objects, &rbacv1.ClusterRoleBinding{
			ObjectMeta: meta(binding), RoleRef: roleRef("ClusterRole", g.Role.Name), Subjects: qualified(binding.Subjects, csv.GetNamespace()),
		})
	}
	return objects
}

// Project makes a grant hold in the namespace of a copied CSV, and go with that copy. The role comes first.
func (g Grant) Project(origin string, copied metav1.Object) []client.Object {
	meta := func(source metav1.Object) metav1.ObjectMeta {
		meta := owned(copied, source.GetName())
		meta.Labels = naming.Merge(withoutComponentLabels(source.GetLabels()), meta.Labels, map[string]string{naming.CopiedFrom: origin})
		return meta
	}
	objects := []client.Object{&rbacv1.Role{ObjectMeta: meta(g.Role), Rules: g.Role.Rules}}
	for _, binding := range g.Bindings {
		objects = append(objects, &rbacv1.RoleBinding{ObjectMeta: meta(binding), RoleRef: roleRef("Role", g.Role.Name), Subjects: qualified(binding.Subjects, origin)})
	}
	return objects
}

// qualified names the namespace of service accounts that leave it to their binding's.
func qualified(subjects []rbacv1.Subject, namespace string) []rbacv1.Subject {
	subjects = slices.Clone(subjects)
	for i, subject := range subjects {
		if subject.Kind == rbacv1.ServiceAccountKind && subject.Namespace == "" {
			subjects[i].Namespace = namespace
		}
	}
	return subjects
}

func withoutComponentLabels(labels map[string]string) map[string]string {
	labels = maps.Clone(labels)
	maps.DeleteFunc(labels, func(key, _ string) bool { return strings.HasPrefix(key, naming.ComponentPrefix) })
	return labels
}

// Copy is a CSV as one of its target namespaces sees it. A slim one lacks what only consoles show.
// It shares its spec and status with the original.
func Copy(original *v1alpha1.ClusterServiceVersion, namespace string, slim bool) *v1alpha1.ClusterServiceVersion {
	copied := *original
	copied.ObjectMeta = metav1.ObjectMeta{
		Name: original.Name, Namespace: namespace, Annotations: maps.Clone(original.Annotations),
		Labels: naming.Merge(withoutComponentLabels(original.Labels), map[string]string{naming.CopiedFrom: original.Namespace}),
	}
	delete(copied.Annotations, operatorsv1.OperatorGroupTargetsAnnotationKey)
	delete(copied.Annotations, corev1.LastAppliedConfigAnnotation)
	if slim {
		copied.Spec.Icon, copied.Spec.Description = nil, ""
		delete(copied.Annotations, "alm-examples")
	}
	copied.Status.Reason = v1alpha1.CSVReasonCopied
	copied.Status.Message = "The operator is running in " + original.Namespace + " but is managing this namespace"
	return &copied
}
