package api_test

import (
	"encoding/json"
	"fmt"
	"slices"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	rbacv1 "k8s.io/api/rbac/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/settings"
	. "davit.dev/davit/test/harness"
)

// This file reads what a user can see of a cluster, for the tests that follow it through long histories.

const mayDropAnnotation, handOverAnnotation = "davit.dev/may-drop", "davit.dev/hand-over-to"

// askedConsent is an annotation that a plan waits for.
type askedConsent struct{ APIVersion, Kind, Namespace, Name, Annotation, Value string }

func consentAskedBy(t *T, plan *olm.InstallPlan) (asked []askedConsent) {
	t.Helper()
	if text, found := plan.Annotations["davit.dev/awaits-consent"]; found {
		t.Must(json.Unmarshal([]byte(text), &asked))
	}
	return asked
}

func (a askedConsent) object() *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	object.SetAPIVersion(a.APIVersion)
	object.SetKind(a.Kind)
	object.SetNamespace(a.Namespace)
	object.SetName(a.Name)
	return object
}

func (a askedConsent) write(t *T) {
	t.Helper()
	patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: %q}}}`, a.Annotation, a.Value)
	t.Must(t.Client.Patch(t.Ctx, a.object(), client.RawPatch(types.MergePatchType, patch)))
}

// currentReadiness fails unless Ready describes the Subscription as it now stands.
func currentReadiness(g Gomega, subscription *olm.Subscription) olm.SubscriptionCondition {
	ready, current := settings.Readiness(subscription)
	g.Expect(current).To(BeTrue(), "Ready of %s is out of date: %s", subscription.Name, ready.Message)
	return ready
}

func storageVersionOf(crd *extensionsv1.CustomResourceDefinition) extensionsv1.CustomResourceDefinitionVersion {
	stored := func(version extensionsv1.CustomResourceDefinitionVersion) bool { return version.Storage }
	return crd.Spec.Versions[slices.IndexFunc(crd.Spec.Versions, stored)]
}

// heldRight is a rule that someone holds in a namespace, or everywhere if that is empty.
type heldRight struct {
	holder    rbacv1.Subject
	namespace string
	rule      rbacv1.PolicyRule
}

func (r heldRight) String() string {
	return fmt.Sprintf("%s %s/%s may %v %v %v of %q in namespace %q", r.holder.Kind, r.holder.Namespace, r.holder.Name,
		r.rule.Verbs, r.rule.Resources, r.rule.ResourceNames, r.rule.APIGroups, r.namespace)
}

// rightsHeldIn lists the rights that anyone is given in the namespaces, and those that their accounts have anywhere.
func rightsHeldIn(t *T, namespaces ...string) (rights []heldRight) {
	t.Helper()
	bindings := List(t, &rbacv1.RoleBindingList{}).Items
	for _, binding := range List(t, &rbacv1.ClusterRoleBindingList{}).Items {
		bindings = append(bindings, rbacv1.RoleBinding{RoleRef: binding.RoleRef, Subjects: binding.Subjects})
	}
	for _, binding := range bindings {
		for _, holder := range binding.Subjects {
			if holder.Kind == rbacv1.ServiceAccountKind && holder.Namespace == "" {
				holder.Namespace = binding.Namespace
			}
			if !slices.Contains(namespaces, holder.Namespace) && !slices.Contains(namespaces, binding.Namespace) {
				continue
			}
			for _, rule := range rulesBoundBy(t, binding) {
				rights = append(rights, heldRight{holder: holder, namespace: binding.Namespace, rule: rule})
			}
		}
	}
	return rights
}

func rulesBoundBy(t *T, binding rbacv1.RoleBinding) []rbacv1.PolicyRule {
	t.Helper()
	if binding.RoleRef.Kind == "Role" {
		role := &rbacv1.Role{ObjectMeta: t.In(binding.Namespace).Meta(binding.RoleRef.Name)}
		t.Must(client.IgnoreNotFound(t.Read(role)))
		return role.Rules
	}
	role := clusterRole(binding.RoleRef.Name)
	t.Must(client.IgnoreNotFound(t.Read(role)))
	return role.Rules
}
