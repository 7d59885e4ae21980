// Package controller runs a watch's play whenever one of its resources, or an object that the play made, changes.
package controller

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"davit.dev/davit/internal/ansible/cache"
	"davit.dev/davit/internal/ansible/metrics"
	"davit.dev/davit/internal/ansible/owner"
	"davit.dev/davit/internal/ansible/runner"
	"davit.dev/davit/internal/ansible/vars"
	"davit.dev/davit/internal/ansible/watches"
)

// Controller serves one watch.
type Controller struct {
	Watch  *watches.Watch
	Cache  *cache.Cache
	Runner *runner.Runner
	// Defaults hold where a resource has no annotation.
	Defaults Settings
	Workers  int
	Slots    Slots
	// FollowDependents is false if objects get no owner, or the watch does not want to hear of them.
	FollowDependents bool

	// started is closed once resource and queue are set.
	started  chan struct{}
	resource cache.Resource
	queue    priorityqueue.PriorityQueue[reconcile.Request]
	stopping <-chan struct{}
	// followed has, for each stream of dependents, a function that subscribes to it once.
	followed sync.Map
}

// Register adds the controller to a manager, which starts it on becoming the leader.
func (c *Controller) Register(mgr manager.Manager) error {
	c.started = make(chan struct{})
	loop, err := controller.New(strings.ToLower(c.Watch.Kind+"-"+c.Watch.Version+"-controller"), mgr, controller.Options{
		Reconciler: c, MaxConcurrentReconciles: c.Workers,
		SkipNameValidation: new(true), // Two groups may have a kind of one name.
	})
	if err != nil {
		return err
	}
	return loop.Watch(source.Func(c.start))
}

// Reconcile makes one run, and says when the next is due.
func (c *Controller) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	release, err := c.Slots.take(ctx)
	if err != nil {
		return reconcile.Result{}, nil // The operator is stopping.
	}
	defer release()
	id := strconv.FormatInt(rand.Int64(), 10)
	log := logr.FromContextOrDiscard(ctx).WithValues("job", id)
	// A run that has begun gets the manager's grace period to finish.
	after, err := c.reconcile(logr.NewContext(context.WithoutCancel(ctx), log), request, id)
	return reconcile.Result{RequeueAfter: after, Priority: new(priorityTimer)}, err
}

func (c *Controller) reconcile(ctx context.Context, request reconcile.Request, id string) (time.Duration, error) {
	resource, err := c.client(request.Namespace).Get(ctx, request.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) || err == nil && !c.selects(resource) {
		return 0, runner.Forget(c.Watch.GroupVersionKind, request.NamespacedName)
	}
	if err != nil {
		return 0, err
	}
	finalizer := c.Watch.Finalizer
	finalizing := resource.GetDeletionTimestamp() != nil
	if finalizing && (finalizer == nil || !controllerutil.ContainsFinalizer(resource, finalizer.Name)) {
		return 0, nil
	}
	settings, err := c.Defaults.override(ctx, resource.GetAnnotations())
	if err != nil {
		return 0, c.couldNotStart(ctx, resource, err)
	}
	if err := c.begin(ctx, resource); err != nil {
		return 0, err
	}
	if !finalizing && resource.GetDeletionTimestamp() != nil { // The deletion's own event brings the next pass.
		return 0, nil
	}
	outcome, err := c.run(ctx, resource, settings, id)
	switch {
	case err != nil:
		return 0, c.couldNotStart(ctx, resource, err)
	case outcome.RequeueAfter != nil:
		return cmp.Or(*outcome.RequeueAfter, settings.Period), nil
	}
	err = c.conclude(ctx, resource, outcome, finalizing)
	if outcome.Failure != "" {
		err = errors.Join(fmt.Errorf("the playbook failed: %s", outcome.Failure), err)
	}
	if err != nil || finalizing {
		return 0, err
	}
	return settings.Period, nil
}

func (c *Controller) selects(resource metav1.Object) bool {
	return c.Watch.Selector.Matches(labels.Set(resource.GetLabels()))
}

func (c *Controller) begin(ctx context.Context, resource *unstructured.Unstructured) error {
	if finalizer := c.Watch.Finalizer; finalizer != nil {
		err := c.update(ctx, resource, func() {
			if resource.GetDeletionTimestamp() == nil {
				controllerutil.AddFinalizer(resource, finalizer.Name)
			}
		})
		if err != nil {
			return err
		}
	}
	if c.Watch.ManageStatus {
		return c.updateConditions(ctx, resource, (*conditions).running)
	}
	return c.updateConditions(ctx, resource, (*conditions).started)
}

func (c *Controller) run(ctx context.Context, resource *unstructured.Unstructured, settings Settings, id string) (*runner.Outcome, error) {
	variables, withheld, err := vars.For(c.Watch, resource)
	if err != nil {
		return nil, err
	}
	if len(withheld) > 0 {
		logr.FromContextOrDiscard(ctx).Info("A spec cannot set Ansible's own variables", "ignored", withheld)
	}
	play := c.Watch.Play
	maps.Copy(variables, play.Vars)
	if resource.GetDeletionTimestamp() != nil {
		play = c.Watch.Finalizer.Play
		maps.Copy(variables, play.Vars)
	}
	play.Vars = variables
	c.Cache.Wrote(c.resource.GroupResource(), resource.GetNamespace(), resource.GetResourceVersion())
	began := time.Now()
	outcome, err := c.Runner.Run(ctx, runner.Job{
		ID: id, Play: play, MarkUnsafe: c.Watch.MarkUnsafe, Verbosity: settings.Verbosity, Verbose: settings.Verbose, Artifacts: settings.Artifacts,
		Owner: owner.Owner{APIVersion: resource.GetAPIVersion(), Kind: resource.GetKind(), Name: resource.GetName(), UID: resource.GetUID(), Namespace: resource.GetNamespace()},
	})
	metrics.CountRun(c.Watch.GroupVersionKind, time.Since(began), err == nil && outcome.Failure == "")
	return outcome, err
}

func (c *Controller) conclude(ctx context.Context, resource *unstructured.Unstructured, outcome *runner.Outcome, finalizing bool) error {
	if finalizing && outcome.Failure == "" {
		if err := c.update(ctx, resource, func() { controllerutil.RemoveFinalizer(resource, c.Watch.Finalizer.Name) }); err != nil {
			return err
		}
	}
	if !c.Watch.ManageStatus {
		return nil
	}
	return c.updateConditions(ctx, resource, func(all *conditions) { all.finished(outcome) })
}

func (c *Controller) couldNotStart(ctx context.Context, resource *unstructured.Unstructured, cause error) error {
	return errors.Join(cause, c.updateConditions(ctx, resource, func(all *conditions) { all.couldNotStart(cause) }))
}
