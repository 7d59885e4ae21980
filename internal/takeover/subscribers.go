package takeover

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/component-helpers/auth/rbac/validation"

	"davit.dev/davit/deploy"
	"davit.dev/davit/internal/live"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/tenancy"
)

// grant is a binding that bears on who may write Subscriptions. Its namespace is empty if it holds in all of them.
type grant struct {
	namespace string
	subjects  []rbacv1.Subject
	// writes is the right to write Subscriptions, and unscoped is the one that Davit's admission policy asks for.
	writes, unscoped bool
}

func readGrants(c *live.Client) ([]grant, error) {
	var roles rbacv1.RoleList
	var clusterRoles rbacv1.ClusterRoleList
	var bindings rbacv1.RoleBindingList
	var clusterBindings rbacv1.ClusterRoleBindingList
	err := errors.Join(
		c.List(&roles, metav1.NamespaceAll, ""), c.List(&clusterRoles, metav1.NamespaceAll, ""),
		c.List(&bindings, metav1.NamespaceAll, ""), c.List(&clusterBindings, metav1.NamespaceAll, ""),
	)
	if err != nil {
		return nil, err
	}
	// The role can be bound before the takeover has made it.
	rules := map[types.NamespacedName][]rbacv1.PolicyRule{{Name: deploy.SubscriberRole}: {unscopedRule}}
	for _, role := range roles.Items {
		rules[types.NamespacedName{Namespace: role.Namespace, Name: role.Name}] = role.Rules
	}
	for _, role := range clusterRoles.Items {
		rules[types.NamespacedName{Name: role.Name}] = role.Rules
	}
	var grants []grant
	add := func(namespace string, ref rbacv1.RoleRef, subjects []rbacv1.Subject) {
		role := types.NamespacedName{Name: ref.Name}
		if ref.Kind == "Role" {
			role.Namespace = namespace
		}
		writes := slices.ContainsFunc(rules[role], writesSubscriptions)
		unscoped := covers(rules[role], unscopedRule)
		if writes || unscoped {
			grants = append(grants, grant{namespace: namespace, subjects: subjects, writes: writes, unscoped: unscoped})
		}
	}
	for _, binding := range bindings.Items {
		add(binding.Namespace, binding.RoleRef, binding.Subjects)
	}
	for _, binding := range clusterBindings.Items {
		add(metav1.NamespaceAll, binding.RoleRef, binding.Subjects)
	}
	return grants, nil
}

var unscopedRule = olmRule("create", "subscriptions/unscoped")

func olmRule(verb, resource string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{
		APIGroups: []string{operatorsv1.GroupVersion.Group}, Resources: []string{resource}, Verbs: []string{verb},
	}
}

func covers(held []rbacv1.PolicyRule, wanted rbacv1.PolicyRule) bool {
	covered, _ := validation.Covers(held, []rbacv1.PolicyRule{wanted})
	return covered
}

func writesSubscriptions(rule rbacv1.PolicyRule) bool {
	rule.ResourceNames = nil // The right to change one Subscription counts too.
	return slices.ContainsFunc([]string{"create", "update", "patch"}, func(verb string) bool {
		return covers([]rbacv1.PolicyRule{rule}, olmRule(verb, "subscriptions"))
	})
}

func (g grant) isFor(account types.NamespacedName) bool {
	groups := append(serviceaccount.MakeGroupNames(account.Namespace), user.AllAuthenticated)
	return slices.ContainsFunc(g.subjects, func(subject rbacv1.Subject) bool {
		switch subject.Kind {
		case rbacv1.GroupKind:
			return slices.Contains(groups, subject.Name)
		case rbacv1.UserKind:
			return serviceaccount.MatchesUsername(account.Namespace, account.Name, subject.Name)
		default:
			return subject.Name == account.Name && cmp.Or(subject.Namespace, g.namespace) == account.Namespace
		}
	})
}

// scopedNamespaces are those that Davit gives the label naming.Scoped.
func scopedNamespaces(all []operatorsv1.OperatorGroup) sets.Set[string] {
	groups := map[string][]*operatorsv1.OperatorGroup{}
	for i, group := range all {
		groups[group.Namespace] = append(groups[group.Namespace], &all[i])
	}
	scoped := sets.New[string]()
	for namespace := range groups {
		if tenancy.IsScoped(groups[namespace]) {
			scoped.Insert(namespace)
		}
	}
	return scoped
}

// operatorAccounts are the service accounts that the CSVs run as, or ask rights for.
func (s *Survey) operatorAccounts() sets.Set[types.NamespacedName] {
	accounts := sets.New[types.NamespacedName]()
	for _, csv := range s.CSVs {
		strategy := csv.Spec.InstallStrategy.StrategySpec
		for _, permission := range slices.Concat(strategy.Permissions, strategy.ClusterPermissions) {
			accounts.Insert(types.NamespacedName{Namespace: csv.Namespace, Name: permission.ServiceAccountName})
		}
		for _, deployment := range strategy.DeploymentSpecs {
			pod := deployment.Spec.Template.Spec
			name := cmp.Or(pod.ServiceAccountName, pod.DeprecatedServiceAccount, "default")
			accounts.Insert(types.NamespacedName{Namespace: csv.Namespace, Name: name})
		}
	}
	return accounts
}

// refusedAccounts names the operators' accounts that can write Subscriptions where the policy will refuse them.
func (s *Survey) refusedAccounts() []string {
	scoped, refused := scopedNamespaces(s.Groups), sets.New[string]()
	for account := range s.operatorAccounts() {
		writesIn, allowedIn := sets.New[string](), sets.New[string]()
		for _, g := range s.grants {
			if g.writes && g.isFor(account) {
				writesIn.Insert(g.namespace)
			}
			if g.unscoped && g.isFor(account) {
				allowedIn.Insert(g.namespace)
			}
		}
		if !allowedIn.Has(metav1.NamespaceAll) && writesIn.Difference(scoped).Difference(allowedIn).Len() > 0 {
			refused.Insert(account.String())
		}
	}
	return sets.List(refused)
}

// subscriberNotes are the report's lines on who may no longer write Subscriptions.
func (s *Survey) subscriberNotes() []string {
	bind := "kubectl create clusterrolebinding NAME --clusterrole=" + deploy.SubscriberRole
	notes := []string{
		"without a scoped OperatorGroup, the roles edit and admin no longer suffice to create or change a " +
			"Subscription; for those whom you trust with the cluster, run: " + bind + " --user=USER",
	}
	if refused := s.refusedAccounts(); len(refused) > 0 {
		notes = append(notes, "these service accounts of operators can write Subscriptions, and will be refused "+
			"until you run \""+bind+" --serviceaccount=NAMESPACE:ACCOUNT\": "+
			strings.Join(naming.Abridge(refused, namesShown, "and "), ", "))
	}
	return notes
}
