// Package operatorgroup keeps OperatorGroups' targets, namespace labels, claims and roles.
package operatorgroup

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/tenancy"
)

type group = operatorsv1.OperatorGroup

// invalidTargets is the type of the condition that says why a group's spec cannot be acted on.
const invalidTargets = "InvalidTargets"

type controller struct {
	*kube.Cluster
	// groups is keyed by the groups' namespace, and labels by the namespace that is labelled.
	groups, labels *kube.Loop
}

// Register adds the controller's loops and handlers to a cluster.
func Register(cluster *kube.Cluster) {
	c := &controller{Cluster: cluster}
	c.groups, c.labels = c.Manage("operatorgroup", 4, c.reconcile), c.Manage("namespace-labels", 4, c.label)
	c.watch()
}

func (c *controller) watch() {
	wake := func(namespace string) { c.groups.Wake(kube.Key{Namespace: namespace}) }
	c.Groups.OnChange(func(before, after *group) {
		retargeted := before == nil || after == nil || before.UID != after.UID || !slices.Equal(before.Status.Namespaces, after.Status.Namespaces)
		if retargeted || before.Generation != after.Generation {
			wake(cmp.Or(after, before).Namespace)
			c.labels.Wake(kube.Key{Name: cmp.Or(after, before).Namespace})
		} else {
			c.wakeForRoles(after.Namespace)
		}
		for _, g := range []*group{before, after} {
			if g == nil || !retargeted {
				continue
			}
			for _, target := range g.Status.Namespaces {
				c.labels.Wake(kube.Key{Name: target})
			}
		}
	})
	c.Namespaces.OnChange(func(before, after *corev1.Namespace) {
		if before != nil && after != nil && maps.Equal(before.Labels, after.Labels) {
			return
		}
		if after != nil {
			c.labels.WakeFor(after)
		}
		for _, g := range c.Groups.By(kube.BySelecting, kube.Selecting) {
			selected, _ := tenancy.Select(g, func() []*corev1.Namespace { return []*corev1.Namespace{cmp.Or(after, before)} })
			if name := cmp.Or(after, before).Name; len(selected) > 0 || slices.Contains(g.Status.Namespaces, name) {
				wake(g.Namespace)
			}
		}
	})
	c.CSVs.OnChange(func(before, after *kube.CSV) {
		if before != nil && (after == nil || before.Generation != after.Generation) {
			wake(before.Namespace)
		} else if before == nil {
			c.wakeForRoles(after.Namespace)
		}
	})
	c.APIServices.Untyped().OnChange(func(before, after client.Object) {
		if after != nil && naming.OwnerOf(after).Namespace != "" && (before == nil || naming.OwnerOf(before) != naming.OwnerOf(after)) {
			c.wakeForRoles(naming.OwnerOf(after).Namespace)
		}
	})
	c.ServiceAccounts.OnEach(func(account *corev1.ServiceAccount) {
		if c.InstallsAs(client.ObjectKeyFromObject(account)) {
			wake(account.Namespace)
		}
	})
	c.ClusterRoles.OnEach(func(role *rbacv1.ClusterRole) {
		if owner := naming.OwnerOf(role); owner.Kind == naming.GroupKind || kube.Revenant(role) {
			c.wakeForRoles(owner.Namespace)
		}
	})
}

// pausePerAPI keeps the work on a group's roles from growing with the square of its operators, when many come at once.
// Each write holds all of its APIs, and makes Kubernetes aggregate them all again.
const pausePerAPI, maxPause = 25 * time.Millisecond, 10 * time.Second

func (c *controller) wakeForRoles(namespace string) {
	var apis int
	for _, g := range c.Groups.In(namespace) {
		apis += strings.Count(g.Annotations[operatorsv1.OperatorGroupProvidedAPIsAnnotationKey], ",")
	}
	c.groups.WakeAfter(kube.Key{Namespace: namespace}, min(time.Duration(apis)*pausePerAPI, maxPause))
}

func (c *controller) reconcile(ctx context.Context, key kube.Key) error {
	groups := c.Groups.In(key.Namespace)
	provided := tenancy.APIs{}
	for _, csv := range c.Originals(key.Namespace) {
		maps.Copy(provided, tenancy.Provided(csv))
	}
	var roles []client.Object
	for _, g := range groups {
		g, err := c.report(ctx, g, len(groups))
		if err != nil {
			return err
		}
		if claimed := tenancy.Claimed(g); !g.Spec.StaticProvidedAPIs && !provided.IsSuperset(claimed) {
			if g, err = kube.Change(ctx, c.Cluster, kube.Davit, g, func(g *group) { tenancy.SetClaimed(g, claimed.Intersection(provided)) }); err != nil {
				return err
			}
		}
		for _, role := range render.GroupRoles(g, provided.Union(tenancy.Claimed(g)).Difference(c.withheld(g))) {
			if err := c.writeRole(ctx, role); err != nil {
				return err
			}
			roles = append(roles, role)
		}
	}
	return apply.Keep(ctx, c.Cluster, kube.Davit, c.ClusterRoles.Untyped().By(kube.ByGroupNamespace, key.Namespace), roles)
}

// withheld are the APIs that the group's CSVs list as owned, and that people get no rights on for that.
func (c *controller) withheld(g *group) tenancy.APIs {
	rights, published, listed := install.RightsUnder(g), tenancy.APIs{}, tenancy.APIs{}
	for _, csv := range c.Originals(g.Namespace) {
		for _, described := range csv.Spec.CustomResourceDefinitions.Owned {
			key := bundle.CRDAPI(described).Key()
			listed.Insert(key)
			if rights.MayPublish(c.Cluster, csv, described.Name) {
				published.Insert(key)
			}
		}
		for _, described := range csv.Spec.APIServiceDefinitions.Owned {
			key := bundle.API{Group: described.Group, Version: described.Version, Kind: described.Kind}.Key()
			listed.Insert(key)
			service := c.APIServices.Get("", described.GetName())
			if !rights.Scoped() || service != nil && naming.OwnerOf(service).Namespace == g.Namespace {
				published.Insert(key)
			}
		}
	}
	return listed.Difference(published)
}

// writeRole needs one request where an apply would need three, and a group's roles change with each operator that it gains.
func (c *controller) writeRole(ctx context.Context, wanted *rbacv1.ClusterRole) error {
	live := c.ClusterRoles.Get("", wanted.Name)
	if live == nil {
		return c.Create(ctx, kube.Davit, wanted)
	}
	_, err := kube.Change(ctx, c.Cluster, kube.Davit, live, func(role *rbacv1.ClusterRole) {
		if role.Labels, role.AggregationRule = naming.Merge(role.Labels, wanted.Labels), wanted.AggregationRule; role.AggregationRule == nil {
			role.Rules = nil // Takes back what was gathered before.
		}
	})
	return err
}

// report writes a group's status, and returns the group with it.
func (c *controller) report(ctx context.Context, cached *group, groupsInNamespace int) (*group, error) {
	g := cached.DeepCopy()
	status := &g.Status
	condition := func(kind string, holds bool, reason, message string) {
		if holds {
			meta.SetStatusCondition(&status.Conditions, metav1.Condition{Type: kind, Status: metav1.ConditionTrue, Reason: reason, Message: message})
		} else {
			meta.RemoveStatusCondition(&status.Conditions, kind)
		}
	}
	condition(operatorsv1.MutlipleOperatorGroupCondition, groupsInNamespace > 1, operatorsv1.MultipleOperatorGroupsReason, "Multiple OperatorGroup found in the same namespace")

	account := c.ServiceAccounts.Get(g.Namespace, g.Spec.ServiceAccountName)
	accountMissing := g.Spec.ServiceAccountName != "" && account == nil
	condition(operatorsv1.OperatorGroupServiceAccountCondition, accountMissing, operatorsv1.OperatorGroupServiceAccountReason,
		"ServiceAccount "+g.Spec.ServiceAccountName+" not found")
	status.ServiceAccountRef = nil
	if account != nil {
		status.ServiceAccountRef = &corev1.ObjectReference{APIVersion: "v1", Kind: rbacv1.ServiceAccountKind, Namespace: account.Namespace, Name: account.Name, UID: account.UID}
		if err := c.SetLabels(ctx, kube.Davit, account, map[string]string{naming.Managed: "true"}); err != nil {
			return nil, err
		}
	}

	targets, err := tenancy.Select(g, c.Namespaces.All)
	condition(invalidTargets, err != nil, invalidTargets, fmt.Sprint(err))
	if err == nil && !accountMissing && !slices.Equal(targets, tenancy.TargetsOf(g)) {
		status.Namespaces = targets
	}
	if status.LastUpdated == nil || !slices.Equal(status.Namespaces, cached.Status.Namespaces) || !kube.Same(status.ServiceAccountRef, cached.Status.ServiceAccountRef) {
		status.LastUpdated = new(metav1.Now())
	}
	if kube.Same(status, cached.Status) {
		return cached, nil
	}
	written, err := c.SetStatus(ctx, cached, status)
	if err != nil {
		return nil, err
	}
	g.ResourceVersion = written.ResourceVersion
	return g, nil
}

// label marks a namespace with each group that names it as a target. Webhooks select on these labels.
// It also marks a namespace whose own group is scoped, which lets tenants write Subscriptions there.
func (c *controller) label(ctx context.Context, key kube.Key) error {
	namespace := c.Namespaces.Get("", key.Name)
	if namespace == nil {
		return nil
	}
	wanted := map[string]string{}
	for _, g := range c.Groups.By(kube.ByTarget, key.Name) {
		wanted[operatorsv1.OperatorGroupLabelPrefix+string(g.UID)] = ""
	}
	var stale []string
	if tenancy.IsScoped(c.Groups.In(key.Name)) {
		wanted[naming.Scoped] = "true"
	} else {
		stale = append(stale, naming.Scoped)
	}
	for label := range namespace.Labels {
		if _, keep := wanted[label]; !keep && strings.HasPrefix(label, operatorsv1.OperatorGroupLabelPrefix) {
			stale = append(stale, label)
		}
	}
	return c.SetLabels(ctx, kube.Davit, namespace, wanted, stale...)
}
