package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const (
	reconciles = 5
	repairs    = 6
	// rest is how long no run may be seen before the next timing, so that none includes the echo of the last.
	rest = time.Second
)

type figures struct {
	first, reconcile, repair, fleet, fleetAtRest time.Duration
	restMemory, peakMemory                       uint64
}

// trial is one runtime's turn, in two namespaces of its own.
type trial struct {
	cluster    client.WithWatch
	resource   *unstructured.Unstructured
	namespaces []string
	created    int

	mutex sync.Mutex
	// succeeded has each resource that has had a good run, and running those that are in one.
	succeeded, running map[string]bool
	changed            time.Time
}

func (t *trial) measure(ctx context.Context, program string) (f figures, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer func() {
		if err != nil {
			err = errors.Join(err, context.Cause(ctx))
		}
	}()
	t.succeeded, t.running = map[string]bool{}, map[string]bool{}
	for range 2 {
		namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "ansiblebench-"}}
		if err := t.cluster.Create(ctx, namespace); err != nil {
			return f, err
		}
		defer func() { err = errors.Join(err, t.remove(context.WithoutCancel(ctx), namespace)) }()
		if err := t.prepare(ctx, namespace.Name); err != nil {
			return f, err
		}
	}
	runtime, stop, err := start(ctx, program, t.namespaces, cancel)
	if err != nil {
		return f, err
	}
	defer stop()
	if f.first, err = timed(func() error { return t.create(ctx, 1) }); err != nil {
		return f, err
	}
	if f.reconcile, err = t.median(ctx, reconciles, func(int) error { return t.create(ctx, 1) }); err != nil {
		return f, err
	}
	if f.repair, err = t.median(ctx, repairs, func(i int) error { return t.repair(ctx, i) }); err != nil {
		return f, err
	}
	if err := t.settle(ctx); err != nil {
		return f, err
	}
	f.restMemory = runtime.memory.Load()
	began := time.Now()
	if f.fleet, err = timed(func() error { return t.create(ctx, *fleet) }); err != nil {
		return f, err
	}
	err = t.settle(ctx)
	f.fleetAtRest, f.peakMemory = time.Since(began)-rest, runtime.peak.Load()
	return f, err
}

// prepare keeps pods from taking the CPU, and follows the resources' conditions.
func (t *trial) prepare(ctx context.Context, namespace string) error {
	t.namespaces = append(t.namespaces, namespace)
	quota := &corev1.ResourceQuota{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "no-pods"}}
	quota.Spec.Hard = corev1.ResourceList{corev1.ResourcePods: resource.MustParse("0")}
	list := &unstructured.UnstructuredList{}
	list.SetGroupVersionKind(t.resource.GroupVersionKind())
	events, err := t.cluster.Watch(ctx, list, client.InNamespace(namespace))
	if err != nil {
		return err
	}
	go func() {
		for event := range events.ResultChan() {
			if object, ok := event.Object.(*unstructured.Unstructured); ok {
				t.observe(object)
			}
		}
	}()
	return t.cluster.Create(ctx, quota)
}

func (t *trial) observe(object *unstructured.Unstructured) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	t.changed = time.Now()
	delete(t.running, object.GetName())
	conditions, _, _ := unstructured.NestedSlice(object.Object, "status", "conditions")
	for _, item := range conditions {
		if condition, _ := item.(map[string]any); condition["type"] == "Running" && condition["reason"] == "Successful" {
			t.succeeded[object.GetName()] = true
			return
		}
	}
	t.running[object.GetName()] = true
}

// remove waits, so that the next trial does not pay for it.
func (t *trial) remove(ctx context.Context, namespace *corev1.Namespace) error {
	if err := t.cluster.Delete(ctx, namespace); err != nil {
		return err
	}
	return until(ctx, time.Second, func() bool { return t.cluster.Get(ctx, client.ObjectKeyFromObject(namespace), namespace) != nil })
}

func (t *trial) create(ctx context.Context, count int) error {
	for range count {
		object := t.resource.DeepCopy()
		object.SetName(fmt.Sprintf("r%d", t.created))
		object.SetNamespace(t.namespaces[t.created%2])
		t.created++
		if err := t.cluster.Create(ctx, object); err != nil {
			return err
		}
	}
	return t.await(ctx, func() bool { return len(t.succeeded) == t.created })
}

// repair deletes a Deployment or a Service, in either namespace in turn, and waits for its return.
func (t *trial) repair(ctx context.Context, round int) error {
	list := []client.ObjectList{&appsv1.DeploymentList{}, &corev1.ServiceList{}}[round%2]
	listErr := t.cluster.List(ctx, list, client.InNamespace(t.namespaces[round/2%2]))
	items, err := meta.ExtractList(list)
	if len(items) == 0 {
		return errors.Join(fmt.Errorf("the operator has made nothing for a %T", list), listErr, err)
	}
	object := items[0].(client.Object)
	deleted := object.GetUID()
	if err := t.cluster.Delete(ctx, object); err != nil {
		return err
	}
	return until(ctx, 20*time.Millisecond, func() bool {
		return t.cluster.Get(ctx, client.ObjectKeyFromObject(object), object) == nil && object.GetUID() != deleted
	})
}

func (t *trial) settle(ctx context.Context) error {
	return t.await(ctx, func() bool { return len(t.running) == 0 && time.Since(t.changed) > rest })
}

func (t *trial) await(ctx context.Context, done func() bool) error {
	return until(ctx, 5*time.Millisecond, func() bool {
		t.mutex.Lock()
		defer t.mutex.Unlock()
		return done()
	})
}

func (t *trial) median(ctx context.Context, rounds int, work func(round int) error) (time.Duration, error) {
	times := make([]time.Duration, rounds)
	for i := range times {
		err := t.settle(ctx)
		if err == nil {
			times[i], err = timed(func() error { return work(i) })
		}
		if err != nil {
			return 0, err
		}
	}
	slices.Sort(times)
	return (times[(rounds-1)/2] + times[rounds/2]) / 2, nil
}

func timed(work func() error) (time.Duration, error) {
	began := time.Now()
	err := work()
	return time.Since(began), err
}

func until(ctx context.Context, interval time.Duration, done func() bool) error {
	return wait.PollUntilContextTimeout(ctx, interval, 20*time.Minute, true, func(context.Context) (bool, error) { return done(), nil })
}
