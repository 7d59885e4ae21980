package apply

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
)

// immutable reports whether a write was refused for changing a field that cannot change.
func immutable(err error) bool {
	phrases := []string{"immutable", "cannot change", "may not change", "may not be changed"}
	says := func(phrase string) bool { return strings.Contains(err.Error(), phrase) }
	return apierrors.IsInvalid(err) && slices.ContainsFunc(phrases, says)
}

func holdsData(kind string) bool {
	return kind == "ConfigMap" || kind == "Secret" || kind == kube.CRDKind.Kind
}

// replace deletes an object and creates its new form, having checked that the new form is valid and allowed.
func replace(ctx context.Context, c *kube.Cluster, actor kube.Actor, live, desired client.Object) error {
	desired.SetResourceVersion("")
	desired.SetUID("")
	desired.SetFinalizers(slices.DeleteFunc(slices.Clone(desired.GetFinalizers()), func(name string) bool {
		return name == metav1.FinalizerOrphanDependents
	}))
	err := c.Create(kube.Rehearse(ctx), actor, desired.DeepCopyObject().(client.Object))
	if client.IgnoreAlreadyExists(err) != nil {
		return err
	}
	if err := c.Delete(kube.Rehearse(ctx), actor, live); err != nil || kube.Rehearsing(ctx) {
		return err
	}
	if err := DeleteAlone(ctx, c, actor, live); err != nil {
		return err
	}
	if err := awaitController(ctx, live, func(ctx context.Context) (bool, error) {
		err := c.Reader.Get(ctx, client.ObjectKeyFromObject(live), c.Reference(live))
		return apierrors.IsNotFound(err), client.IgnoreNotFound(err)
	}); err != nil {
		return err
	}
	return c.Create(ctx, actor, desired)
}

// DeleteAlone deletes an object and leaves the things that it owns. A Deployment's own pods go with it.
func DeleteAlone(ctx context.Context, c *kube.Cluster, actor kube.Actor, object client.Object) error {
	if deployment, is := object.(*appsv1.Deployment); is && deployment.DeletionTimestamp == nil {
		if err := deleteReplicaSets(ctx, c, deployment); err != nil {
			return client.IgnoreNotFound(err)
		}
	}
	return c.DeleteAlone(ctx, actor, object)
}

// deleteReplicaSets comes before the Deployment's deletion, after which nothing would say whose they were.
// It does the garbage collector's work, so it is Davit's own write.
func deleteReplicaSets(ctx context.Context, c *kube.Cluster, deployment *appsv1.Deployment) error {
	// A paused Deployment makes no new ReplicaSet.
	paused, err := c.Patch(ctx, kube.Davit, deployment, types.MergePatchType, []byte(`{"spec": {"paused": true}}`))
	if err != nil {
		return err
	}
	if err := awaitController(ctx, deployment, func(ctx context.Context) (bool, error) {
		live := &appsv1.Deployment{}
		err := c.Reader.Get(ctx, client.ObjectKeyFromObject(deployment), live)
		return live.Status.ObservedGeneration >= paused.Generation, err
	}); err != nil {
		return err
	}
	sets := &metav1.PartialObjectMetadataList{}
	sets.SetGroupVersionKind(appsv1.SchemeGroupVersion.WithKind("ReplicaSetList"))
	if err := c.Reader.List(ctx, sets, client.InNamespace(deployment.Namespace)); err != nil {
		return err
	}
	for _, set := range sets.Items {
		if !metav1.IsControlledBy(&set, deployment) {
			continue
		}
		if err := c.Delete(ctx, kube.Davit, &appsv1.ReplicaSet{ObjectMeta: set.ObjectMeta}); err != nil {
			return err
		}
	}
	return nil
}

// awaitController waits for one of Kubernetes' controllers to act. If that takes long, the pass is tried again later.
func awaitController(ctx context.Context, object client.Object, done wait.ConditionWithContextFunc) error {
	const interval, patience = 50 * time.Millisecond, 5 * time.Second
	err := wait.PollUntilContextTimeout(ctx, interval, patience, true, done)
	if wait.Interrupted(err) {
		cause := errors.New("the controller manager has yet to act on it")
		return apierrors.NewConflict(schema.GroupResource{}, object.GetName(), cause)
	}
	return err
}
