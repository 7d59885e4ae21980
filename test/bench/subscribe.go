package main

import (
	"context"
	"time"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

// scope is what an OperatorGroup targets.
type scope bool

const ownNamespace, allNamespaces scope = false, true

// groups makes namespaces, each with an OperatorGroup that the manager has seen.
func (b *bench) groups(ctx context.Context, count int, targets scope) ([]string, error) {
	namespaces, err := b.namespaces(ctx, count)
	if err != nil {
		return nil, err
	}
	seen := goal[*operatorsv1.OperatorGroup]{
		list: &operatorsv1.OperatorGroupList{}, reached: func(g *operatorsv1.OperatorGroup) bool { return len(g.Status.Namespaces) > 0 },
	}
	for _, namespace := range namespaces {
		seen.keys = append(seen.keys, kube.Key{Namespace: namespace, Name: b.name})
	}
	_, err = seen.time(ctx, b, func() error {
		return each(count, writers, func(i int) error {
			group := &operatorsv1.OperatorGroup{ObjectMeta: metav1.ObjectMeta{Namespace: namespaces[i], Name: b.name}}
			if targets == ownNamespace {
				group.Spec.TargetNamespaces = namespaces[i : i+1]
			}
			return b.Create(ctx, group)
		})
	})
	return namespaces, err
}

// order is a Subscription, and the release that it is to end at.
type order struct {
	*v1alpha1.Subscription
	wanted release
}

func (b *bench) order(catalog, namespace string, wanted release) order {
	return order{wanted: wanted, Subscription: &v1alpha1.Subscription{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: wanted.pkg},
		Spec:       &v1alpha1.SubscriptionSpec{CatalogSource: catalog, CatalogSourceNamespace: b.managerNamespace, Package: wanted.pkg, Channel: publish.Channel},
	}}
}

func (o order) csv() kube.Key { return kube.Key{Namespace: o.Namespace, Name: o.wanted.csvName()} }

// orders prepares installs from the generated catalog, each in a namespace of its own.
func (b *bench) orders(ctx context.Context, count int, targets scope, options ...harness.Option) (orders []order, err error) {
	heads, err := b.take(ctx, count, 0, options...)
	if err != nil {
		return nil, err
	}
	namespaces, err := b.groups(ctx, count, targets)
	for i, namespace := range namespaces {
		orders = append(orders, b.order(b.name, namespace, heads[i]))
	}
	return orders, err
}

func succeeded(csvs ...kube.Key) goal[*harness.CSV] {
	originals, _ := labels.Parse("!" + naming.CopiedFrom)
	return goal[*harness.CSV]{
		list: &v1alpha1.ClusterServiceVersionList{}, filter: []client.ListOption{client.MatchingLabelsSelector{Selector: originals}}, keys: csvs,
		reached: func(csv *harness.CSV) bool { return csv.Status.Phase == v1alpha1.CSVPhaseSucceeded },
	}
}

// subscribe creates Subscriptions at once, and times the slowest until its release has succeeded.
func (b *bench) subscribe(ctx context.Context, orders ...order) (time.Duration, error) {
	var csvs []kube.Key
	for _, order := range orders {
		csvs = append(csvs, order.csv())
	}
	return succeeded(csvs...).time(ctx, b, func() error {
		return each(len(orders), writers, func(i int) error { return b.Create(ctx, orders[i].Subscription) })
	})
}
