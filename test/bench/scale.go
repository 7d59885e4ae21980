package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/sets"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/test/bench/figures"
)

// growTo returns how much a workload must add to what it left at a smaller size, so that the cluster holds no more than the size says.
func (b *bench) growTo(workload string, size int) int {
	added := max(size-b.grown[workload], 0)
	b.grown[workload] += added
	return added
}

// scale grows the cluster to so many operators, each with a namespace of its own, and ten namespaces for each. Three more run for all.
func (b *bench) scale(ctx context.Context, operators int) (measured, error) {
	const tenantsEach, copied = 9, 3
	added := b.growTo("scale", operators)
	if added == 0 {
		return nil, errors.New("it has already run at this size or a larger one")
	}
	if err := b.needCopied(ctx, copied); err != nil {
		return nil, err
	}
	orders, err := b.orders(ctx, added+1, ownNamespace, b.simulated)
	return func() (timings, error) {
		installed, err := b.subscribe(ctx, orders[1:]...)
		if err != nil {
			return nil, err
		}
		copies, err := b.addTenants(ctx, b.namespaceNames(added*tenantsEach), func(kube.Key) {})
		if err != nil {
			return nil, err
		}
		sleep(ctx, pause)
		last, err := b.subscribe(ctx, orders[0])
		return timings{figures.Time("added operators Succeeded", installed).Of(added, 0), copies, figures.Time("one more install", last)}, err
	}, err
}

// contended times an install alone, and another that begins when a tenth of the copies for new namespaces have been written.
func (b *bench) contended(ctx context.Context, count int) (measured, error) {
	if err := b.needCopied(ctx, copiedOperators); err != nil {
		return nil, err
	}
	orders, err := b.orders(ctx, 2, ownNamespace, b.simulated)
	return func() (timings, error) {
		alone, err := b.subscribe(ctx, orders[0])
		if err != nil {
			return nil, err
		}
		sleep(ctx, pause)
		namespaces := b.namespaceNames(count)
		tenants, written, total := sets.New(namespaces...), sets.New[kube.Key](), count*len(b.copied)
		var (
			install errgroup.Group
			during  time.Duration
			done    = make(chan struct{})
			later   int
		)
		copies, err := b.addTenants(ctx, namespaces, func(copied kube.Key) {
			if !tenants.Has(copied.Namespace) || written.Has(copied) {
				return
			}
			if written.Insert(copied).Len() == total/10 {
				install.Go(func() (err error) {
					defer close(done)
					during, err = b.subscribe(ctx, orders[1])
					return err
				})
			}
			select {
			case <-done:
				later++
			default:
			}
		})
		err = errors.Join(err, install.Wait())
		return timings{figures.Time(fmt.Sprintf("an install that ended before the last %d copies", later), during), figures.Time("an install alone", alone), copies}, err
	}, err
}
