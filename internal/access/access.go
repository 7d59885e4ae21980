// Package access works out from the watched RBAC objects what a service account may do.
package access

import (
	"errors"
	"slices"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/component-helpers/auth/rbac/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
)

// Rights are the rules that hold for an account in some scope.
type Rights []rbacv1.PolicyRule

// Of gathers an account's rights in a namespace or, with none, across the cluster. Bindings that ignore accepts do not count.
func Of(c *kube.Cluster, account kube.Key, namespace string, ignore func(binding client.Object) bool) Rights {
	user := serviceaccount.MakeUsername(account.Namespace, account.Name)
	var rights Rights
	for _, binding := range slices.Concat(c.ClusterRoleBindings.Untyped().By(kube.BySubject, user), c.RoleBindings.Untyped().By(kube.BySubject, user)) {
		if in := binding.GetNamespace(); in != "" && in != namespace || ignore != nil && ignore(binding) {
			continue
		}
		if ref, _ := kube.Binding(binding); ref.Kind == "Role" {
			if role := c.Roles.Get(namespace, ref.Name); role != nil {
				rights = append(rights, role.Rules...)
			}
		} else if role := c.ClusterRoles.Get("", ref.Name); role != nil {
			rights = append(rights, role.Rules...)
		}
	}
	return rights
}

// Allow reports whether the rights include all of the rules.
func (r Rights) Allow(rules ...rbacv1.PolicyRule) bool {
	covered, _ := validation.Covers(r, rules)
	return covered
}

// Check refuses a rule that RBAC could never grant.
func Check(rule rbacv1.PolicyRule) error {
	switch {
	case len(rule.Verbs) == 0:
		return errors.New("a policy rule has no verbs")
	case len(rule.NonResourceURLs) > 0 && len(rule.Resources) > 0:
		return errors.New("a policy rule mixes resources with nonResourceURLs")
	}
	return nil
}

// OnChange reports each service account whose rights, or whose existence, may have changed.
func OnChange(c *kube.Cluster, changed func(account kube.Key)) {
	bound := func(binding client.Object) {
		for _, user := range kube.BoundAccounts(binding) {
			if namespace, name, err := serviceaccount.SplitUsername(user); err == nil {
				changed(kube.Key{Namespace: namespace, Name: name})
			}
		}
	}
	granted := func(role client.Object) {
		key := kube.RoleKey(role.GetNamespace(), role.GetName())
		for _, binding := range slices.Concat(c.RoleBindings.Untyped().By(kube.ByRole, key), c.ClusterRoleBindings.Untyped().By(kube.ByRole, key)) {
			bound(binding)
		}
	}
	c.RoleBindings.Untyped().OnEach(bound)
	c.ClusterRoleBindings.Untyped().OnEach(bound)
	c.Roles.Untyped().OnEach(granted)
	c.ClusterRoles.Untyped().OnEach(granted)
	c.ServiceAccounts.Untyped().OnEach(func(account client.Object) { changed(client.ObjectKeyFromObject(account)) })
}
