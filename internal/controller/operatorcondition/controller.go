// Package operatorcondition gives each CSV an OperatorCondition that its operator can write, and mirrors what it writes.
package operatorcondition

import (
	"context"
	"errors"
	"slices"
	"strings"

	operatorsv2 "github.com/operator-framework/api/pkg/operators/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/lifecycle"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
)

type condition = operatorsv2.OperatorCondition

// mirroredTypes annotates an OperatorCondition with the status items that came from its spec,
// so that they go when the operator withdraws them while other status items stay.
const mirroredTypes = "davit.dev/mirrored"

type controller struct {
	*kube.Cluster
	loop *kube.Loop
}

// Register adds the controller's loops and handlers to a cluster.
func Register(cluster *kube.Cluster) {
	c := &controller{Cluster: cluster}
	c.loop = c.Manage("operatorcondition", 4, c.reconcile)
	c.CSVs.Wakes(c.loop)
	c.Conditions.Wakes(c.loop)
	namesake := func(object client.Object) {
		if c.Conditions.Get(object.GetNamespace(), object.GetName()) != nil {
			c.loop.WakeFor(object)
		}
	}
	c.Roles.Untyped().OnEach(namesake)
	c.RoleBindings.Untyped().OnEach(namesake)
}

func (c *controller) reconcile(ctx context.Context, key kube.Key) (err error) {
	live, csv := c.Conditions.Get(key.Namespace, key.Name), c.Original(key.Namespace, key.Name)
	switch {
	case c.Closing(key.Namespace), csv != nil && (csv.DeletionTimestamp != nil || csv.Annotations[naming.Unreadable] != ""):
		return nil
	case csv != nil && live == nil:
		live = &condition{ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name, Labels: naming.ComponentLabels(csv)}}
		if earlier := c.Conditions.Get(key.Namespace, csv.Spec.Replaces); earlier != nil && (len(earlier.Spec.Conditions) > 0 || earlier.Annotations[lifecycle.ExpectsReport] != "") {
			live.Annotations = map[string]string{lifecycle.ExpectsReport: "true"}
		}
		describe(live, csv)
		err = c.Create(ctx, kube.Davit, live)
	case csv != nil:
		live, err = kube.Change(ctx, c.Cluster, kube.Davit, live, func(live *condition) { describe(live, csv) })
	case live == nil || metav1.GetControllerOf(live) != nil: // Garbage collection is about to take it.
		return nil
	}
	if err != nil {
		return err
	}
	if err := c.mirror(ctx, live); err != nil {
		return err
	}
	writer := install.WriterNamed(c.Cluster, key, install.RightsUnder(c.Groups.In(key.Namespace)...))
	err = writer.Ensure(ctx, install.Publish, render.ConditionAccess(live))
	if errors.As(err, new(*install.ConsentNeeded)) {
		c.Event(live, corev1.EventTypeWarning, install.ObjectNotOwned, err.Error())
		return nil // A change to that object wakes this condition.
	}
	return err
}

func describe(live *condition, csv *kube.CSV) {
	owner := naming.CSVReference(csv)
	owner.Controller = new(true)
	live.OwnerReferences = append(slices.DeleteFunc(live.OwnerReferences, func(ref metav1.OwnerReference) bool { return ref.Kind == naming.CSVKind }), owner)
	live.Spec.Deployments = nil
	for _, entry := range csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs {
		live.Spec.Deployments = append(live.Spec.Deployments, entry.Name)
	}
	if live.Spec.ServiceAccounts = render.ServiceAccounts(csv); len(live.Spec.ServiceAccounts) == 0 {
		live.Spec.ServiceAccounts = []string{"default"}
	}
}

func (c *controller) mirror(ctx context.Context, live *condition) error {
	status := live.Status.DeepCopy()
	for kind := range strings.SplitSeq(live.Annotations[mirroredTypes], ",") {
		if meta.FindStatusCondition(live.Spec.Conditions, kind) == nil {
			meta.RemoveStatusCondition(&status.Conditions, kind)
		}
	}
	var kinds []string
	for _, reported := range live.Spec.Conditions {
		reported.ObservedGeneration = live.Generation
		meta.SetStatusCondition(&status.Conditions, reported)
		kinds = append(kinds, reported.Type)
	}
	if !kube.Same(status, live.Status) {
		_, err := c.SetStatus(ctx, live, status)
		return err // That write wakes the pass that notes the types.
	}
	_, err := kube.Change(ctx, c.Cluster, kube.Davit, live, func(live *condition) {
		if delete(live.Annotations, mirroredTypes); len(kinds) > 0 {
			metav1.SetMetaDataAnnotation(&live.ObjectMeta, mirroredTypes, strings.Join(kinds, ","))
		}
	})
	return err
}
