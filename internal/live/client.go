// Package live reads and changes a cluster for the command line, with the user's own rights and no cache.
package live

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// Client lasts for one command, whose context it holds.
type Client struct {
	Ctx  context.Context
	API  client.Client
	Core typedcorev1.CoreV1Interface
	// Timeout bounds each Poll. With zero it looks once.
	Timeout time.Duration
}

// Create posts an object and fills it in with the result.
func (c *Client) Create(object client.Object) error { return c.API.Create(c.Ctx, object) }

// Edit rereads an object and writes what edit does to it, if anything, provided that nothing else has changed it in between.
func (c *Client) Edit(object client.Object, edit func() error) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		if err := c.Reread(object); err != nil {
			return err
		}
		if cause := object.GetAnnotations()[naming.Unreadable]; cause != "" {
			return fmt.Errorf("%s cannot be read: %s", object.GetName(), cause)
		}
		before := object.DeepCopyObject().(client.Object)
		if err := edit(); err != nil || kube.Same(before, object) {
			return err
		}
		return c.API.Patch(c.Ctx, object, client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{}))
	})
}

// Remove deletes objects in order. Of one that was read it deletes that very one, and no later one of its name.
func (c *Client) Remove(objects ...client.Object) error {
	for _, object := range objects {
		options := client.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)}
		if uid := object.GetUID(); uid != "" {
			options.Preconditions = &metav1.Preconditions{UID: &uid}
		}
		if err := c.API.Delete(c.Ctx, object, &options); client.IgnoreNotFound(err) != nil && !apierrors.IsConflict(err) {
			return err
		}
	}
	return nil
}

// RemoveAndWait is Remove and then AwaitGone.
func (c *Client) RemoveAndWait(objects ...client.Object) error {
	if err := c.Remove(objects...); err != nil {
		return err
	}
	return c.AwaitGone(objects...)
}

// AwaitGone waits for the finalizers of deleted objects.
func (c *Client) AwaitGone(objects ...client.Object) error {
	var left client.Object
	err := c.Poll(func() (bool, error) {
		for ; len(objects) > 0; objects = objects[1:] {
			left = objects[0].DeepCopyObject().(client.Object)
			if err := c.Reread(left); !apierrors.IsNotFound(err) && (err != nil || objects[0].GetUID() == "" || left.GetUID() == objects[0].GetUID()) {
				return false, err
			}
		}
		return true, nil
	})
	if errors.Is(err, ErrTimeout) {
		return Timeout(fmt.Sprintf("%s still waits for its finalizers (%s) after %s", left.GetName(), strings.Join(left.GetFinalizers(), ", "), c.Timeout))
	}
	return err
}

// Timeout is the error of a wait that took too long.
type Timeout string

func (t Timeout) Error() string { return string(t) }

// ErrTimeout is that of Poll, for callers that cannot say more.
const ErrTimeout = Timeout("timed out")

const pollInterval = 200 * time.Millisecond

// Poll looks until done, through errors that may pass. Unlike a watch it needs no right to watch, and spans objects of several kinds.
func (c *Client) Poll(look func() (done bool, err error)) error {
	var last error
	if wait.PollUntilContextTimeout(c.Ctx, pollInterval, c.Timeout, true, func(context.Context) (done bool, _ error) {
		done, last = look()
		return done || last != nil && !kube.Passing(last), nil
	}) != nil {
		return cmp.Or[error](c.Ctx.Err(), last, ErrTimeout)
	}
	return last
}

const parallelRequests = 8

// Each makes requests for a few items at a time. It does all of them, and returns the first error.
func Each[T any](items []T, request func(int, T) error) error {
	var requests errgroup.Group
	requests.SetLimit(parallelRequests)
	for i, item := range items {
		requests.Go(func() error { return request(i, item) })
	}
	return requests.Wait()
}
