package main

import (
	"context"
	"fmt"
	"time"

	"davit.dev/davit/test/bench/figures"
)

// apart times several runs, with a pause before each.
func apart(ctx context.Context, name string, count int, run func(i int) (time.Duration, error)) (timings, error) {
	var samples []time.Duration
	for i := range count {
		// The kubelet looks at its pods once a second, so the runs are spread over that second.
		sleep(ctx, pause+time.Duration(i)*time.Second/time.Duration(count))
		taken, err := run(i)
		if err != nil {
			return nil, err
		}
		samples = append(samples, taken)
	}
	return timings{figures.Time(name, samples...)}, nil
}

// together times orders that are placed at once.
func (b *bench) together(ctx context.Context, orders ...order) measured {
	return func() (timings, error) {
		taken, err := b.subscribe(ctx, orders...)
		return timings{figures.Time("Succeeded", taken)}, err
	}
}

func (b *bench) install(ctx context.Context, count int) (measured, error) {
	orders, err := b.orders(ctx, count, ownNamespace)
	return func() (timings, error) {
		return apart(ctx, "Succeeded", count, func(i int) (time.Duration, error) { return b.subscribe(ctx, orders[i]) })
	}, err
}

func (b *bench) upgrade(ctx context.Context, hops int) (measured, error) {
	if hops > head {
		return nil, fmt.Errorf("a package has only %d upgrades", head)
	}
	heads, err := b.take(ctx, 1, hops)
	if err != nil {
		return nil, err
	}
	namespaces, err := b.groups(ctx, 1, ownNamespace)
	if err != nil {
		return nil, err
	}
	order := b.order(b.name, namespaces[0], heads[0])
	order.Spec.StartingCSV = release{heads[0].pkg, head - hops}.csvName()
	return b.together(ctx, order), nil
}

func (b *bench) fleet(ctx context.Context, count int) (measured, error) {
	orders, err := b.orders(ctx, count, ownNamespace)
	return b.together(ctx, orders...), err
}

func (b *bench) idle(ctx context.Context, _ int) (measured, error) {
	sleep(ctx, min(b.rest, time.Minute))
	return func() (timings, error) {
		sleep(ctx, b.rest)
		return timings{figures.Time("at rest", b.rest)}, ctx.Err()
	}, nil
}
