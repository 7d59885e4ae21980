package main

import (
	"context"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/test/bench/figures"
	"davit.dev/davit/test/harness"
)

const copiedOperators = 10

// needCopied sees to it that at least so many operators run for all namespaces.
func (b *bench) needCopied(ctx context.Context, count int) error {
	if len(b.copied) >= count {
		return nil
	}
	orders, err := b.orders(ctx, count-len(b.copied), allNamespaces)
	if err != nil {
		return err
	}
	for _, order := range orders {
		b.copied = append(b.copied, order.wanted.csvName())
	}
	_, err = b.subscribe(ctx, orders...)
	sleep(ctx, 4*pause) // For the copies in the namespaces that exist.
	return err
}

// addTenants times new namespaces until each has a copy of each operator, and tells seen of each copy as it comes or changes.
// It watches metadata, so as to cost the API server little.
func (b *bench) addTenants(ctx context.Context, namespaces []string, seen func(kube.Key)) (figures.Timing, error) {
	list := &metav1.PartialObjectMetadataList{}
	list.SetGroupVersionKind(kube.CSVKind.GroupVersion().WithKind(kube.CSVKind.Kind + "List"))
	copies := goal[client.Object]{list: list, filter: []client.ListOption{client.HasLabels{naming.CopiedFrom}}, reached: func(copied client.Object) bool {
		seen(client.ObjectKeyFromObject(copied))
		return true
	}}
	for _, namespace := range namespaces {
		for _, csv := range b.copied {
			copies.keys = append(copies.keys, kube.Key{Namespace: namespace, Name: csv})
		}
	}
	taken, err := copies.time(ctx, b, func() error {
		return each(len(namespaces), 1, func(i int) error { return b.createNamespace(ctx, namespaces[i]) })
	})
	return figures.Time("copied", taken).Of(len(copies.keys), 0), err
}

// tenants is the same workload whether the manager is set to slim its copies or not. It refuses to take the one for the other.
func tenants(slim bool) preparation {
	return func(b *bench, ctx context.Context, count int) (measured, error) {
		return func() (timings, error) {
			namespaces := b.namespaceNames(count)
			timing, err := b.addTenants(ctx, namespaces, func(kube.Key) {})
			if err != nil {
				return nil, err
			}
			var copied harness.CSV
			if err := b.Get(ctx, kube.Key{Namespace: namespaces[0], Name: b.copied[0]}, &copied); err != nil {
				return nil, err
			}
			if slim != (copied.Spec.Icon == nil) {
				return nil, fmt.Errorf("a copy has %d icons; time slim copies with the workload slim, and whole ones with tenants", len(copied.Spec.Icon))
			}
			return timings{timing.Of(timing.Items, len(naming.JSON(copied)))}, nil
		}, b.needCopied(ctx, copiedOperators)
	}
}
