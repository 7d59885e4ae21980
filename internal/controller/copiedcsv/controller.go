// Package copiedcsv shows each operator in its target namespaces, and gives it its rights there.
package copiedcsv

import (
	"context"
	"slices"
	"sync"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/projection"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/tenancy"
)

type controller struct {
	*kube.Cluster
	// protected namespaces keep their copies when copying is disabled.
	protected []string
	slim      bool
	// copies is keyed by the copy, and config has one key.
	copies, config *kube.Loop
	// written maps a copy's key to its last known content, and digests an original's UID to its current content.
	written, digests sync.Map
	// warned holds the CSVs that have the Event about disabled copying. It is nil until the Events have been listed.
	warned sets.Set[types.UID]
}

// Register adds the controller's loops and handlers to a cluster.
func Register(cluster *kube.Cluster, protected []string, slim bool) {
	c := &controller{Cluster: cluster, protected: protected, slim: slim}
	c.copies, c.config = c.Manage("copiedcsv", 6, c.reconcile), c.Manage("olmconfig", 1, c.reportConfig)
	c.watch()
}

func (c *controller) reconcile(ctx context.Context, key kube.Key) error {
	if c.Original(key.Namespace, key.Name) != nil {
		return nil
	}
	live := c.Copies.Untyped().Get(key.Namespace, key.Name)
	if live == nil {
		live = c.CSVs.Untyped().Get(key.Namespace, key.Name) // A copy that has lost its label.
	}
	var origin string
	if live != nil {
		origin = live.GetAnnotations()[operatorsv1.OperatorGroupNamespaceAnnotationKey]
	}
	original := c.Original(origin, key.Name)
	if live != nil && (original == nil || !c.belongsIn(original, key.Namespace)) {
		return c.Delete(ctx, kube.Davit, live)
	}
	if live != nil && original.Annotations[naming.Unreadable] != "" {
		return nil
	}
	if live == nil {
		c.written.Delete(key)
		candidates := kube.WithoutCopies(c.CSVs.By(kube.ByName, key.Name))
		at := slices.IndexFunc(candidates, func(csv *kube.CSV) bool { return copiable(csv) && c.belongsIn(csv, key.Namespace) })
		if namespace := c.Namespaces.Get("", key.Namespace); at < 0 || namespace == nil || namespace.DeletionTimestamp != nil {
			return nil
		}
		original = candidates[at]
	}
	copied, err := c.write(ctx, original, key, live)
	if err != nil {
		return err
	}
	return c.project(ctx, original, copied)
}

func copiable(csv *kube.CSV) bool {
	return csv.Status.Phase != "" && !tenancy.Refused(csv.Status.Reason) && csv.DeletionTimestamp == nil && csv.Annotations[naming.Unreadable] == ""
}

func (c *controller) groupOf(csv *kube.CSV) *operatorsv1.OperatorGroup {
	return c.Groups.Get(csv.Namespace, csv.Annotations[operatorsv1.OperatorGroupAnnotationKey])
}

func (c *controller) targetsOf(csv *kube.CSV) tenancy.Targets {
	if group := c.groupOf(csv); group != nil {
		return group.Status.Namespaces
	}
	return nil
}

func (c *controller) belongsIn(csv *kube.CSV, namespace string) bool {
	targets := c.targetsOf(csv)
	hidden := targets.All() && !c.Config().CopiedCSVsAreEnabled() && !slices.Contains(c.protected, namespace)
	return namespace != csv.Namespace && targets.Has(namespace) && !hidden && !tenancy.LostClaim(csv.Status.Reason)
}

// project gives the operator its rights beside a copy. One that targets all namespaces has cluster roles instead.
func (c *controller) project(ctx context.Context, original *kube.CSV, copied client.Object) (err error) {
	group := c.groupOf(original)
	if group == nil || !copiable(original) {
		return nil
	}
	var wanted []client.Object
	if !tenancy.Targets(group.Status.Namespaces).All() {
		wanted, err = projection.Ensure(ctx, c.Cluster, original, group, copied.GetNamespace(), func(grant render.Grant) []client.Object {
			return grant.Project(original.Namespace, copied)
		})
	}
	if err != nil {
		if !kube.Passing(err) {
			c.Eventf(original, corev1.EventTypeWarning, "ProjectionFailed", "granting rights in namespace %s: %v", copied.GetNamespace(), err)
		}
		return err
	}
	owner := naming.CSVOwner(copied)
	live := slices.Concat(c.RoleBindings.Untyped().OwnedBy(owner), c.Roles.Untyped().OwnedBy(owner))
	live = slices.DeleteFunc(live, func(object client.Object) bool { return object.GetLabels()[naming.CopiedFrom] == "" })
	return apply.Keep(ctx, c.Cluster, kube.Davit, live, wanted)
}
