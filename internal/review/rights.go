package review

import (
	"cmp"
	"slices"
	"strings"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/component-helpers/auth/rbac/validation"
)

// Scopes of a right. What an operator may do in its own namespace it may also do in those that its group targets.
const (
	ClusterWide = "cluster"
	Namespaced  = "namespace"
)

// Right is what one subject may do to one resource, or a role that it is bound to and the bundle does not hold.
type Right struct {
	Subject  string   `json:"subject"`
	Scope    string   `json:"scope"`
	Resource string   `json:"resource"`
	Verbs    []string `json:"verbs,omitempty"`
}

type holder struct{ subject, scope string }

// grants are the rules of each holder, and the outside roles that each is bound to.
type grants struct {
	rules map[holder][]rbacv1.PolicyRule
	roles map[holder][]string
}

func grantsOf(namespace string, objects []*Object) grants {
	g := grants{rules: map[holder][]rbacv1.PolicyRule{}, roles: map[holder][]string{}}
	roles := map[string]*rbacv1.ClusterRole{}
	for _, object := range objects {
		role := &rbacv1.ClusterRole{}
		// An aggregated role's rules are whatever the cluster gathers into it, so it counts as an outside one.
		if isRole(object) && runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, role) == nil && role.AggregationRule == nil {
			roles[Key(object)] = role
		}
	}
	for _, object := range objects {
		var binding rbacv1.RoleBinding
		if !isBinding(object) || runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &binding) != nil {
			continue
		}
		for _, subject := range binding.Subjects {
			to := holder{subject.Name, Namespaced}
			if subject.Kind != rbacv1.ServiceAccountKind {
				to.subject = subject.Kind + " " + subject.Name
			} else if subject.Namespace != "" && subject.Namespace != namespace {
				to.subject = subject.Namespace + "/" + subject.Name
			}
			if object.GetKind() == "ClusterRoleBinding" {
				to.scope = ClusterWide
			}
			if name := binding.RoleRef.Kind + " " + binding.RoleRef.Name; roles[name] != nil {
				g.rules[to] = append(g.rules[to], roles[name].Rules...)
			} else {
				g.roles[to] = append(g.roles[to], name)
			}
		}
	}
	return g
}

func isRole(object *Object) bool {
	return object.GetKind() == "Role" || object.GetKind() == "ClusterRole"
}

func isBinding(object *Object) bool { return strings.HasSuffix(object.GetKind(), "RoleBinding") }

// Rights lists what the objects let their subjects do. Service accounts are those of the operator's namespace unless they say otherwise.
func Rights(namespace string, objects []*Object) []Right {
	return grantsOf(namespace, objects).beyond(grants{})
}

// maxCombinations bounds how far one rule is taken apart. A larger one is shown whole, and as new.
const maxCombinations = 100_000

// beyond lists the rights that the other grants do not cover.
func (g grants) beyond(other grants) []Right {
	type key struct {
		holder
		resource string
	}
	verbs := map[key]sets.Set[string]{}
	for to, rules := range g.rules {
		held := slices.Concat(other.rules[to], other.rules[holder{to.subject, ClusterWide}])
		for _, rule := range rules {
			uncovered := []rbacv1.PolicyRule{rule}
			if len(rule.Verbs)*(len(rule.APIGroups)*len(rule.Resources)*max(len(rule.ResourceNames), 1)+len(rule.NonResourceURLs)) <= maxCombinations {
				_, uncovered = validation.Covers(held, uncovered)
			}
			for _, part := range uncovered {
				at := key{to, resourceOf(part)}
				if verbs[at] == nil {
					verbs[at] = sets.New[string]()
				}
				verbs[at].Insert(part.Verbs...)
			}
		}
	}
	for to, roles := range g.roles {
		for _, role := range roles {
			if !slices.Contains(other.roles[to], role) {
				verbs[key{to, "all that " + role + " allows"}] = nil
			}
		}
	}
	rights := []Right{}
	for at := range verbs {
		rights = append(rights, Right{Subject: at.subject, Scope: at.scope, Resource: at.resource, Verbs: sets.List(verbs[at])})
	}
	slices.SortFunc(rights, func(a, b Right) int {
		return cmp.Or(cmp.Compare(a.Scope, b.Scope), cmp.Compare(a.Subject, b.Subject), cmp.Compare(a.Resource, b.Resource))
	})
	return rights
}

func resourceOf(rule rbacv1.PolicyRule) string {
	resource := strings.Join(slices.Concat(rule.Resources, rule.NonResourceURLs), ",")
	if group := strings.Join(rule.APIGroups, ","); group != "" {
		resource += " (" + group + ")"
	}
	if len(rule.ResourceNames) > 0 {
		resource += " named " + strings.Join(rule.ResourceNames, ",")
	}
	return resource
}
