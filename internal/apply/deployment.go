package apply

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// declaredKeys annotates a Deployment with the labels and annotations that Davit set, to tell them from others'.
const declaredKeys = "davit.dev/declared-keys"

// Deployment writes a Deployment's whole spec, as OLM does: an apply would keep hand edits for ever.
// Other writers' labels and annotations stay. The guard is asked about a Deployment that exists, and its error prevents the write.
func Deployment(ctx context.Context, c *kube.Cluster, actor kube.Actor, desired *appsv1.Deployment, guard func(live *appsv1.Deployment) error) error {
	desired = desired.DeepCopy()
	keys := slices.Concat(slices.Sorted(maps.Keys(desired.Labels)), slices.Sorted(maps.Keys(desired.Annotations)))
	keys = slices.DeleteFunc(keys, func(key string) bool { return strings.HasPrefix(key, naming.ComponentPrefix) })
	desired.Annotations = naming.Merge(desired.Annotations, map[string]string{declaredKeys: strings.Join(keys, ",")})
	if err := writeDeployment(ctx, c, actor, desired, guard); err != nil {
		return fmt.Errorf("writing Deployment %s: %w", desired.Name, err)
	}
	return nil
}

func writeDeployment(ctx context.Context, c *kube.Cluster, actor kube.Actor, desired *appsv1.Deployment, guard func(*appsv1.Deployment) error) error {
	live := c.Deployments.Get(desired.Namespace, desired.Name)
	if live == nil {
		err := c.Create(ctx, actor, desired.DeepCopy())
		if !apierrors.IsAlreadyExists(err) {
			return err
		}
		live = &appsv1.Deployment{}
		if err := c.Reader.Get(ctx, client.ObjectKeyFromObject(desired), live); err != nil {
			return err
		}
	}
	if err := guard(live); err != nil {
		return err
	}
	labels, annotations := maps.Clone(live.Labels), maps.Clone(live.Annotations)
	for key := range strings.SplitSeq(live.Annotations[declaredKeys], ",") {
		delete(labels, key)
		delete(annotations, key)
	}
	others := slices.DeleteFunc(slices.Clone(live.OwnerReferences), func(ref metav1.OwnerReference) bool { return ref.Kind == naming.CSVKind })
	desired.Labels, desired.Annotations = naming.Merge(labels, desired.Labels), naming.Merge(annotations, desired.Annotations)
	desired.OwnerReferences, desired.Finalizers = JoinReferences(others, desired.OwnerReferences), live.Finalizers
	// No resourceVersion: status moves all through a rollout, and the spec is replaced whatever it was.
	desired.UID = live.UID
	err := c.Update(ctx, actor, desired.DeepCopy())
	if immutable(err) {
		return replace(ctx, c, actor, live, desired)
	}
	return err
}
