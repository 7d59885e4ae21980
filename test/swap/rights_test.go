//go:build e2e

package swap_test

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/component-helpers/auth/rbac/validation"

	. "davit.dev/davit/test/harness"
)

// everywhere stands for the namespace of a right that a ClusterRoleBinding gives.
const everywhere = ""

// holder is a subject in one namespace where it has rights.
type holder struct {
	subject, namespace string
}

// rights holds the rules that RBAC gives each service account, user and group, whichever roles they come from.
type rights map[holder][]rbacv1.PolicyRule

func account(namespace, name string) string {
	return rbacv1.ServiceAccountKind + " " + namespace + "/" + name
}

func readRights(t *T) rights {
	type role struct{ kind, namespace, name string }
	rules := map[role][]rbacv1.PolicyRule{}
	for _, item := range List(t, &rbacv1.RoleList{}).Items {
		rules[role{"Role", item.Namespace, item.Name}] = item.Rules
	}
	for _, item := range List(t, &rbacv1.ClusterRoleList{}).Items {
		rules[role{"ClusterRole", everywhere, item.Name}] = item.Rules
	}
	bindings := List(t, &rbacv1.RoleBindingList{}).Items
	for _, binding := range List(t, &rbacv1.ClusterRoleBindingList{}).Items {
		bindings = append(bindings, rbacv1.RoleBinding{RoleRef: binding.RoleRef, Subjects: binding.Subjects})
	}
	all := rights{}
	for _, binding := range bindings {
		bound := role{binding.RoleRef.Kind, everywhere, binding.RoleRef.Name}
		if bound.kind == "Role" {
			bound.namespace = binding.Namespace
		}
		for _, subject := range binding.Subjects {
			key := holder{subject.Kind + " " + subject.Name, binding.Namespace}
			if subject.Kind == rbacv1.ServiceAccountKind {
				key.subject = account(cmp.Or(subject.Namespace, binding.Namespace), subject.Name)
			}
			all[key] = append(all[key], rules[bound]...)
		}
	}
	return all
}

// changesTo describes each right that was lost or gained. One that only moved to another role is neither.
func (r rights) changesTo(after rights) []string {
	return slices.Concat(r.beyond(after, "lost"), after.beyond(r, "gained"))
}

// beyond describes the rights that the others lack, with a line for each holder and resource.
func (r rights) beyond(others rights, change string) []string {
	verbs := map[string][]string{}
	for key, rules := range r {
		held := slices.Concat(others[key], others[holder{key.subject, everywhere}])
		_, lacking := validation.Covers(held, rules)
		for _, rule := range lacking {
			where := cmp.Or(key.namespace, "all namespaces")
			line := fmt.Sprintf("%s %s, in %s, on %s", key.subject, change, where, target(rule))
			verbs[line] = append(verbs[line], rule.Verbs...)
		}
	}
	var lines []string
	for line, list := range verbs {
		lines = append(lines, line+": "+strings.Join(sets.List(sets.New(list...)), ", "))
	}
	slices.Sort(lines)
	return lines
}

// target names what a rule with a single resource or URL is about, such as "apps/deployments/web".
func target(rule rbacv1.PolicyRule) string {
	parts := slices.Concat(rule.APIGroups, rule.Resources, rule.ResourceNames, rule.NonResourceURLs)
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), "/")
}
