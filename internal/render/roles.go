package render

import (
	"fmt"
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	operatorsv2 "github.com/operator-framework/api/pkg/operators/v2"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/naming"
)

var levels = []struct {
	name  string
	verbs []string
}{
	{"admin", []string{"*"}},
	{"edit", []string{"create", "update", "patch", "delete"}},
	{"view", []string{"get", "list", "watch"}},
}

func aggregationLabel(apiKey, level string) string {
	return fmt.Sprintf("olm.opgroup.permissions/aggregate-to-%s-%s", naming.FNV(apiKey), level)
}

// OwnedAPI is an API as the roles for its users see it.
type OwnedAPI struct {
	bundle.API
	// Name is that of the CSV's description, and Resource the plural.
	Name, Resource string
	// Definition is the CRD or APIService, which the roles go with.
	Definition metav1.OwnerReference
	// Aggregate says whether the cluster's admin, edit and view roles take them in.
	Aggregate bool
}

// UserRoles are the ClusterRoles that let people use an API.
func UserRoles(api OwnedAPI) []client.Object {
	role := func(suffix, level string, rule rbacv1.PolicyRule) client.Object {
		labels := map[string]string{naming.Managed: "true", aggregationLabel(api.Key(), level): "true"}
		if api.Aggregate {
			labels["rbac.authorization.k8s.io/aggregate-to-"+level] = "true"
		}
		return &rbacv1.ClusterRole{
			ObjectMeta: metav1.ObjectMeta{Name: api.Name + "-" + api.Version + "-" + suffix, Labels: labels, OwnerReferences: []metav1.OwnerReference{api.Definition}},
			Rules:      []rbacv1.PolicyRule{rule},
		}
	}
	var roles []client.Object
	for _, level := range levels {
		roles = append(roles, role(level.name, level.name, rbacv1.PolicyRule{Verbs: level.verbs, APIGroups: []string{api.Group}, Resources: []string{api.Resource}}))
	}
	if api.Definition.Kind == bundle.CRDKind {
		roles = append(roles, role("crdview", "view", rbacv1.PolicyRule{
			Verbs: []string{"get"}, APIGroups: []string{"apiextensions.k8s.io"}, Resources: []string{"customresourcedefinitions"}, ResourceNames: []string{api.Name},
		}))
	}
	return roles
}

// GroupRoles are a group's admin, edit and view roles, which gather the UserRoles of its APIs.
func GroupRoles(group *operatorsv1.OperatorGroup, apiKeys sets.Set[string]) (roles []*rbacv1.ClusterRole) {
	for _, level := range levels {
		suffix := fmt.Sprintf(".%s-%s", level.name, naming.Hash([]byte(group.Namespace+"/"+group.Name+"/"+level.name)))
		stem := "olm.og." + group.Name
		role := &rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{
			Name:   stem[:min(len(stem), validation.DNS1123SubdomainMaxLength-len(suffix))] + suffix,
			Labels: naming.NewOwner(naming.GroupKind, group.Namespace, group.Name).Labels(),
		}}
		labels := sets.New[string]()
		for key := range apiKeys {
			labels.Insert(aggregationLabel(key, level.name))
		}
		var selectors []metav1.LabelSelector
		for _, label := range sets.List(labels) {
			selectors = append(selectors, metav1.LabelSelector{MatchLabels: map[string]string{label: "true"}})
		}
		if len(selectors) > 0 {
			role.AggregationRule = &rbacv1.AggregationRule{ClusterRoleSelectors: selectors}
		}
		roles = append(roles, role)
	}
	return roles
}

// ConditionAccess lets an operator write its OperatorCondition.
func ConditionAccess(condition *operatorsv2.OperatorCondition) []client.Object {
	meta := metav1.ObjectMeta{
		Name: condition.Name, Namespace: condition.Namespace, Labels: map[string]string{naming.Managed: "true"},
		OwnerReferences: []metav1.OwnerReference{naming.Reference(operatorsv2.GroupVersion.String(), "OperatorCondition", condition)},
	}
	meta.OwnerReferences[0].Controller = new(true)
	accounts := slices.Compact(slices.Sorted(slices.Values(condition.Spec.ServiceAccounts)))
	accounts = slices.DeleteFunc(accounts, func(name string) bool { return strings.TrimSpace(name) == "" })
	return []client.Object{
		&rbacv1.Role{ObjectMeta: meta, Rules: []rbacv1.PolicyRule{{
			Verbs: []string{"get", "update", "patch"}, APIGroups: []string{operatorsv2.GroupVersion.Group},
			Resources: []string{"operatorconditions"}, ResourceNames: []string{condition.Name},
		}}},
		&rbacv1.RoleBinding{ObjectMeta: meta, RoleRef: roleRef("Role", condition.Name), Subjects: serviceAccountSubjects(condition.Namespace, accounts...)},
	}
}
