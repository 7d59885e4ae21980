package main

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"davit.dev/davit/test/bench/figures"
)

// restart deletes the manager's pods while operators run. All times are from the deletion, and the requests include one install's.
func (b *bench) restart(ctx context.Context, operators int) (measured, error) {
	orders, err := b.orders(ctx, b.growTo("restart", operators)+1, ownNamespace, b.simulated)
	if err != nil {
		return nil, err
	}
	if len(orders) > 1 {
		if _, err := b.subscribe(ctx, orders[1:]...); err != nil {
			return nil, err
		}
	}
	old, err := b.managerPods(ctx)
	if err == nil && len(old) == 0 {
		err = errors.New("the manager has no pods in its namespace")
	}
	isOld := func(pod corev1.Pod) bool {
		return slices.ContainsFunc(old, func(other corev1.Pod) bool { return other.UID == pod.UID })
	}
	return func() (all timings, err error) {
		began := time.Now()
		if err := each(len(old), writers, func(i int) error { return b.Delete(ctx, &old[i]) }); err != nil {
			return nil, err
		}
		// A pod that is stopping may still answer.
		err = poll(ctx, func(ctx context.Context) (bool, error) {
			pods, err := b.managerPods(ctx)
			return !slices.ContainsFunc(pods, isOld), err
		})
		if all = append(all, figures.Time("old pods gone", time.Since(began))); err == nil {
			err = b.awaitListed(ctx)
		}
		if all = append(all, figures.Time("catalog listed", time.Since(began))); err == nil {
			_, err = b.subscribe(ctx, orders[0])
		}
		return append(all, figures.Time("a new install Succeeded", time.Since(began))), err
	}, err
}
