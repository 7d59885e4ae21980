package controller

import (
	"context"
	"reflect"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// conflicts are usual: the playbook has written the status, or someone has edited the resource during the run.
var conflicts = wait.Backoff{Steps: 10, Duration: time.Millisecond, Factor: 2, Jitter: 0.5}

func (c *Controller) client(namespace string) dynamic.ResourceInterface {
	return c.Cache.Client.Resource(c.resource.GroupVersionResource).Namespace(namespace)
}

// update edits a resource and writes it, if that changed it. It leaves the result in place.
// A resource that has gone or was replaced by a namesake, and a kind without the subresource, need no write.
func (c *Controller) update(ctx context.Context, resource *unstructured.Unstructured, edit func(), subresource ...string) error {
	api := c.client(resource.GetNamespace())
	return client.IgnoreNotFound(retry.RetryOnConflict(conflicts, func() error {
		before := resource.DeepCopy()
		if edit(); reflect.DeepEqual(before, resource) {
			return nil
		}
		latest, writeErr := api.Update(ctx, resource, metav1.UpdateOptions{}, subresource...)
		*resource = *before
		if apierrors.IsConflict(writeErr) {
			var err error
			if latest, err = api.Get(ctx, resource.GetName(), metav1.GetOptions{}); err != nil || latest.GetUID() != resource.GetUID() {
				return err
			}
		}
		if latest != nil {
			*resource = *latest
		}
		return writeErr
	}))
}

func (c *Controller) updateConditions(ctx context.Context, resource *unstructured.Unstructured, edit func(*conditions)) error {
	return c.update(ctx, resource, func() {
		status, _ := resource.Object["status"].(map[string]any)
		before, _ := status["conditions"].([]any)
		all := conditions{list: before, now: time.Now().UTC()}
		if edit(&all); len(all.list) == 0 {
			return
		}
		if status == nil {
			status = map[string]any{}
			resource.Object["status"] = status
		}
		status["conditions"] = all.list
	}, "status")
}
