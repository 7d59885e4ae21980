package main

import (
	"context"
	"fmt"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/test/bench/figures"
	"davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

// crowd places many Subscriptions in one namespace at once, and then one more.
func (b *bench) crowd(ctx context.Context, count int) (measured, error) {
	heads, err := b.take(ctx, count+1, 0, b.simulated)
	if err != nil {
		return nil, err
	}
	namespaces, err := b.groups(ctx, 1, ownNamespace)
	return func() (timings, error) {
		var orders []order
		for _, head := range heads {
			orders = append(orders, b.order(b.name, namespaces[0], head))
		}
		all, err := b.subscribe(ctx, orders[:count]...)
		if err != nil {
			return nil, err
		}
		sleep(ctx, pause)
		last, err := b.subscribe(ctx, orders[count])
		return timings{figures.Time("all Succeeded", all), figures.Time("one more", last)}, err
	}, err
}

// chain subscribes to a package that needs the API of a second, which needs that of a third, and so on.
func (b *bench) chain(ctx context.Context, depth int) (measured, error) {
	namespaces, err := b.groups(ctx, 1, ownNamespace)
	if err != nil {
		return nil, err
	}
	catalog := fmt.Sprint(b.name, "-chain", depth)
	var (
		top     order
		csvs    []kube.Key
		bundles []publish.Files
	)
	options := []harness.Option{b.simulated}
	for i := range depth {
		link := release{pkg: fmt.Sprint(catalog, "-", i)}
		b.deleteAtEnd(link.crd())
		top = b.order(catalog, namespaces[0], link)
		csvs, bundles = append(csvs, top.csv()), append(bundles, link.bundle(options...))
		options = []harness.Option{b.simulated, harness.Requires(link.crd())}
	}
	return func() (timings, error) {
		taken, err := succeeded(csvs...).time(ctx, b, func() error { return b.Create(ctx, top.Subscription) })
		return timings{figures.Time("all Succeeded", taken)}, err
	}, b.offer(ctx, catalog, depth, func(i int) publish.Files { return bundles[i] }, bundles...)
}

// channel starts at the tail of a long channel, under manual approval so that it stays there, and installs the head in another namespace.
func (b *bench) channel(ctx context.Context, entries int) (measured, error) {
	pkg := fmt.Sprint(b.name, "-channel", entries)
	oldest, second, newest := release{pkg, 0}, release{pkg, 1}, release{pkg, entries - 1}
	b.deleteAtEnd(newest.crd())
	outline := func(version int) publish.Files { return release{pkg, version}.outline() }
	if err := b.offer(ctx, pkg, entries, outline, oldest.bundle(b.simulated), second.bundle(b.simulated), newest.bundle(b.simulated)); err != nil {
		return nil, err
	}
	namespaces, err := b.groups(ctx, 2, ownNamespace)
	return func() (timings, error) {
		tail := b.order(pkg, namespaces[0], oldest)
		tail.Spec.StartingCSV, tail.Spec.InstallPlanApproval = oldest.csvName(), v1alpha1.ApprovalManual
		plan := &v1alpha1.InstallPlan{}
		planned := func(wanted release) goal[*v1alpha1.Subscription] {
			return goal[*v1alpha1.Subscription]{list: &v1alpha1.SubscriptionList{}, keys: []kube.Key{client.ObjectKeyFromObject(tail)}, reached: func(s *v1alpha1.Subscription) bool {
				ref := s.Status.InstallPlanRef
				if s.Status.CurrentCSV != wanted.csvName() || ref == nil {
					return false
				}
				plan = &v1alpha1.InstallPlan{ObjectMeta: harness.Named(ref.Name)}
				plan.Namespace = ref.Namespace
				return true
			}}
		}
		first, err := planned(oldest).time(ctx, b, func() error { return b.Create(ctx, tail.DeepCopy()) })
		if err != nil {
			return nil, err
		}
		approved := plan
		next, err := planned(second).time(ctx, b, func() error {
			return b.Patch(ctx, approved, client.RawPatch(client.Merge.Type(), []byte(`{"spec": {"approved": true}}`)))
		})
		if err != nil {
			return nil, err
		}
		sleep(ctx, pause)
		head, err := b.subscribe(ctx, b.order(pkg, namespaces[1], newest))
		return timings{figures.Time("tail planned", first), figures.Time("from its approval, next planned", next), figures.Time("head Succeeded", head)}, err
	}, err
}
