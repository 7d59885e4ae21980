// Package operator keeps the Operator objects, each of which lists everything that is labelled as part of it.
package operator

import (
	"cmp"
	"context"
	"encoding/json"
	"reflect"
	"slices"
	"strings"
	"time"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

const (
	// madeByDavit annotates an Operator that goes when no component keeps it.
	madeByDavit = "davit.dev/generated"
	// listDelay lets the many writes of one install cost its Operator few.
	listDelay = time.Second
)

type controller struct {
	*kube.Cluster
	// lists is keyed by component label, and labels by CSV.
	lists, labels *kube.Loop
	// always are the kinds that are listed however they are labelled, and managed those that need olm.managed.
	always, managed []kube.AnyStore
}

// Register adds the controller's loops and handlers to a cluster.
func Register(cluster *kube.Cluster) {
	c := &controller{Cluster: cluster}
	c.lists, c.labels = c.Manage("operator", 2, c.list), c.Manage("component-labels", 2, c.spread)
	c.always = []kube.AnyStore{c.Namespaces.Untyped(), c.Secrets.Untyped(), c.Subscriptions.Untyped(), c.Plans.Untyped(), c.CSVs.Untyped(), c.Conditions.Untyped()}
	c.managed = []kube.AnyStore{
		c.Deployments.Untyped(), c.Services.Untyped(), c.ConfigMaps.Untyped(), c.ServiceAccounts.Untyped(), c.Roles.Untyped(), c.RoleBindings.Untyped(),
		c.ClusterRoles.Untyped(), c.ClusterRoleBindings.Untyped(), c.CRDs.Untyped(), c.APIServices.Untyped(),
	}
	for _, store := range slices.Concat(c.always, c.managed) {
		store.OnEach(func(object client.Object) {
			for label := range naming.ComponentLabels(object) {
				c.lists.WakeAfter(kube.Key{Name: label}, c.delayOf(label))
			}
			for _, owner := range naming.OwnersOf(object) {
				if csv := c.Owner(owner); csv != nil && !naming.Contains(object.GetLabels(), naming.ComponentLabels(csv)) {
					c.labels.WakeFor(csv)
				}
			}
		})
	}
	c.CSVs.Wakes(c.labels)
	c.CRDs.OnEach(func(crd *kube.Metadata) { kube.WakeAll(c.labels, c.CSVs.By(kube.ByCRD, crd.Name)) })
	c.Operators.OnEach(func(operator *operatorsv1.Operator) {
		label := naming.ComponentLabel(operator.Name)
		c.lists.WakeAfter(kube.Key{Name: label}, c.delayOf(label))
	})
}

// delayOf is zero for a user's own Operator, whose components are labelled one by one and by hand.
func (c *controller) delayOf(label string) time.Duration {
	if slices.ContainsFunc(c.Operators.By(kube.ByIdentity, label), func(o *operatorsv1.Operator) bool { return o.Annotations[madeByDavit] == "" }) {
		return 0
	}
	return listDelay
}

// spread passes a CSV's component labels to what it owns.
func (c *controller) spread(ctx context.Context, key kube.Key) error {
	csv := c.Original(key.Namespace, key.Name)
	if csv == nil || csv.DeletionTimestamp != nil {
		return nil
	}
	var owned []client.Object
	for _, store := range slices.Concat(c.always, c.managed) {
		owned = append(owned, store.OwnedBy(naming.CSVOwner(csv))...)
	}
	// The label would make a CRD the operator's, so listing one as owned is not enough.
	for _, described := range csv.Spec.CustomResourceDefinitions.Owned {
		if crd := c.CRDs.Get("", described.Name); crd != nil && install.Shipped(c.Cluster, csv, crd.Name) && !install.Predates(crd) {
			owned = append(owned, crd)
		}
	}
	for _, object := range owned {
		if err := c.SetLabels(ctx, kube.Davit, object, naming.ComponentLabels(csv)); err != nil {
			return err
		}
	}
	return nil
}

func (c *controller) list(ctx context.Context, key kube.Key) error {
	label := key.Name
	components := c.components(label)
	operators := c.Operators.By(kube.ByIdentity, label)
	if len(operators) == 0 {
		name := strings.TrimPrefix(label, naming.ComponentPrefix)
		wanted := slices.ContainsFunc(components, func(part client.Object) bool { return makesOperator(part, label) })
		if !wanted || len(validation.IsDNS1123Subdomain(name)) > 0 {
			return nil
		}
		made := &operatorsv1.Operator{ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{madeByDavit: "true"}}}
		if err := c.Create(ctx, kube.Davit, made); err != nil {
			return err
		}
		operators = append(operators, made)
	}
	refs, err := c.references(ctx, components)
	if err != nil {
		return err
	}
	kept := slices.ContainsFunc(components, func(part client.Object) bool { return keepsOperator(part, label) })
	status := operatorsv1.OperatorStatus{Components: &operatorsv1.Components{
		LabelSelector: &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: label, Operator: metav1.LabelSelectorOpExists}}},
		Refs:          refs,
	}}
	for _, operator := range operators {
		if !kube.Same(operator.Status, status) {
			_, err = c.SetStatus(ctx, operator, status)
		}
		if err == nil && !kept && operator.Annotations[madeByDavit] != "" {
			err = c.Delete(ctx, kube.Davit, operator)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *controller) components(label string) []client.Object {
	var objects []client.Object
	for _, store := range c.managed {
		objects = append(objects, store.By(kube.ByComponent, label)...)
	}
	objects = slices.DeleteFunc(objects, func(object client.Object) bool { return object.GetLabels()[naming.Managed] != "true" })
	for _, store := range c.always {
		objects = append(objects, store.By(kube.ByComponent, label)...)
	}
	return slices.DeleteFunc(objects, func(object client.Object) bool {
		csv, isCSV := object.(*kube.CSV)
		return isCSV && csv.IsCopied()
	})
}

func (c *controller) references(ctx context.Context, objects []client.Object) ([]operatorsv1.RichReference, error) {
	var refs []operatorsv1.RichReference
	for _, object := range objects {
		conditions, err := c.conditionsOf(ctx, object)
		if err != nil {
			return nil, err
		}
		ref := &corev1.ObjectReference{Namespace: object.GetNamespace(), Name: object.GetName()}
		ref.SetGroupVersionKind(c.KindOf(object))
		refs = append(refs, operatorsv1.RichReference{ObjectReference: ref, Conditions: conditions})
	}
	slices.SortFunc(refs, func(a, b operatorsv1.RichReference) int {
		return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.APIVersion, b.APIVersion), cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return refs, nil
}

func (c *controller) conditionsOf(ctx context.Context, object client.Object) ([]operatorsv1.Condition, error) {
	if csv, is := object.(*kube.CSV); is {
		return []operatorsv1.Condition{{
			Type: operatorsv1.ConditionType(csv.Status.Phase), Status: corev1.ConditionTrue, Reason: string(csv.Status.Reason), Message: csv.Status.Message,
			LastUpdateTime: csv.Status.LastUpdateTime, LastTransitionTime: csv.Status.LastTransitionTime,
		}}, nil
	}
	if c.KindOf(object) == kube.CRDKind {
		crd, err := c.CRD(ctx, object.GetName())
		if crd == nil {
			return nil, err
		}
		object = crd
	}
	// Each kind has its own type of condition. The rest of a status, such as a plan's steps, can be large.
	var conditions []operatorsv1.Condition
	if status := reflect.ValueOf(object).Elem().FieldByName("Status"); status.IsValid() && status.FieldByName("Conditions").IsValid() {
		if err := json.Unmarshal(naming.JSON(status.FieldByName("Conditions").Interface()), &conditions); err != nil {
			return nil, err
		}
	}
	return conditions, nil
}
