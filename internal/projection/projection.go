// Package projection extends an operator's namespaced rights to its target namespaces.
package projection

import (
	"context"
	"slices"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/access"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/render"
)

// Ensure gives a CSV's accounts their rights in a namespace or, with none, in all, unless they hold them anyway.
// It returns the objects that do so.
func Ensure(ctx context.Context, c *kube.Cluster, csv *kube.CSV, group *operatorsv1.OperatorGroup, namespace string,
	project func(render.Grant) []client.Object,
) ([]client.Object, error) {
	planned, err := record.Of(c, csv)
	if err != nil {
		return nil, err
	}
	writer := install.NewWriter(c, csv, install.RightsUnder(group))
	byPlan, needless := planned != nil && !planned.Adopted, holdsAnyway(c, csv, namespace)
	var grants []render.Grant
	switch {
	case !byPlan:
		// Tenants can label roles, so nothing vouches for these.
		grants = labelledGrants(c, csv, namespace)
	case !needless:
		grants, writer.Vouched = planned.Grants, planned.IsVouched()
	}
	var projected []client.Object
	for _, grant := range grants {
		for _, object := range project(grant) {
			live := c.Cached(object)
			exists := live != nil && naming.OwnerOf(live) == naming.OwnerOf(object)
			if needless && !exists {
				continue
			}
			// What OLM granted stays, though it was needless, or a scoped group's account could not grant it.
			err := writer.Ensure(ctx, install.ExtendRights, []client.Object{object})
			if err != nil && (!exists || !apierrors.IsForbidden(err)) {
				return nil, err
			}
			projected = append(projected, object)
		}
	}
	return projected, nil
}

// holdsAnyway leaves out what any CSV's projection gives, since that goes with its CSV.
func holdsAnyway(c *kube.Cluster, csv *kube.CSV, namespace string) bool {
	projected := func(binding client.Object) bool {
		owner := naming.OwnerOf(binding)
		return owner.Kind == naming.CSVKind && (owner != naming.CSVOwner(csv) || Promoted(c, binding))
	}
	return !slices.ContainsFunc(csv.Spec.InstallStrategy.StrategySpec.Permissions, func(p v1alpha1.StrategyDeploymentPermissions) bool {
		return !access.Of(c, kube.Key{Namespace: csv.Namespace, Name: p.ServiceAccountName}, namespace, projected).Allow(p.Rules...)
	})
}

// labelledGrants are the Roles and RoleBindings beside a CSV that carry its owner labels.
func labelledGrants(c *kube.Cluster, csv *kube.CSV, target string) []render.Grant {
	owner := naming.CSVOwner(csv)
	unfit := func(object client.Object) bool {
		forCertificate := slices.ContainsFunc(csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs, func(d v1alpha1.StrategyDeploymentSpec) bool {
			return object.GetName() == render.SecretName(d.Name)
		})
		return forCertificate || object.GetNamespace() != csv.Namespace || naming.OwnerOf(object) != owner || target != "" && !naming.References(object, csv.UID)
	}
	return render.Grants(
		slices.DeleteFunc(c.Roles.OwnedBy(owner), func(role *rbacv1.Role) bool { return unfit(role) }),
		slices.DeleteFunc(c.RoleBindings.OwnedBy(owner), func(binding *rbacv1.RoleBinding) bool { return unfit(binding) }))
}

// Promoted reports whether a ClusterRole or ClusterRoleBinding was made from a namespaced one.
// OLM's have no mark but a namesake beside their CSV.
func Promoted(c *kube.Cluster, object client.Object) bool {
	if object.GetAnnotations()[render.Promoted] != "" {
		return true
	}
	owner := naming.OwnerOf(object)
	namesakes := []client.Object{c.Roles.Untyped().Get(owner.Namespace, object.GetName()), c.RoleBindings.Untyped().Get(owner.Namespace, object.GetName())}
	return object.GetLabels()[naming.PermissionsHash] != "" && slices.ContainsFunc(namesakes, func(namesake client.Object) bool {
		return namesake != nil && naming.OwnerOf(namesake) == owner && namesake.GetLabels()[naming.PermissionsHash] == object.GetLabels()[naming.PermissionsHash]
	})
}
