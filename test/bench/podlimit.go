package main

import (
	"context"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/test/bench/figures"
	"davit.dev/davit/test/harness"
)

// deploy times bare Deployments of the operators' pod, one in each namespace, until all are available.
func (b *bench) deploy(ctx context.Context, name string, namespaces ...string) (time.Duration, error) {
	available := goal[*appsv1.Deployment]{list: &appsv1.DeploymentList{}, reached: func(d *appsv1.Deployment) bool { return d.Status.AvailableReplicas > 0 }}
	for _, namespace := range namespaces {
		available.keys = append(available.keys, kube.Key{Namespace: namespace, Name: name})
	}
	return available.time(ctx, b, func() error {
		return each(len(namespaces), writers, func(i int) error {
			return b.Create(ctx, &appsv1.Deployment{ObjectMeta: metav1.ObjectMeta{Namespace: namespaces[i], Name: name}, Spec: harness.DeploymentSpec(name)})
		})
	})
}

// pulled makes namespaces, and runs a pod in the first so that the node has the image.
func (b *bench) pulled(ctx context.Context, count int) ([]string, error) {
	namespaces, err := b.namespaces(ctx, count)
	if err == nil {
		_, err = b.deploy(ctx, "pull", namespaces[0])
	}
	return namespaces, err
}

// floor is the part of an install that no manager can shorten.
func (b *bench) floor(ctx context.Context, count int) (measured, error) {
	namespaces, err := b.pulled(ctx, 1)
	return func() (timings, error) {
		return apart(ctx, "Available", count, func(i int) (time.Duration, error) { return b.deploy(ctx, b.packageName(i), namespaces[0]) })
	}, err
}

// fleetLimit is that part of the fleet.
func (b *bench) fleetLimit(ctx context.Context, count int) (measured, error) {
	namespaces, err := b.pulled(ctx, count)
	return func() (timings, error) {
		taken, err := b.deploy(ctx, "app", namespaces...)
		return timings{figures.Time("Available", taken)}, err
	}, err
}
