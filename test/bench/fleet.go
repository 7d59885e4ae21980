package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/test/harness"
)

// Each workload has packages of its own: those of install, that of upgrade, the fleet's, and those that are copied.
const (
	fleetSize, copiedOperators, tenantNamespaces = 30, 10, 300
	firstOfFleet                                 = repeats + 1
	firstCopied                                  = firstOfFleet + fleetSize
	installedPackages                            = firstCopied + copiedOperators
)

// together subscribes to packages at once, each in its own namespace, and times the slowest.
func (b *bench) together(ctx context.Context, first, count int, allNamespaces bool) (time.Duration, error) {
	var subscriptions []func() (time.Duration, error)
	for pkg := first; pkg < first+count; pkg++ {
		subscribe, err := b.prepare(ctx, pkg, "", allNamespaces)
		if err != nil {
			return 0, err
		}
		subscriptions = append(subscriptions, subscribe)
	}
	var group errgroup.Group
	began := time.Now()
	for _, subscribe := range subscriptions {
		group.Go(func() error { _, err := subscribe(); return err })
	}
	err := group.Wait()
	return time.Since(began), err
}

func (b *bench) fleet(ctx context.Context) (string, error) {
	taken, err := b.together(ctx, firstOfFleet, fleetSize, false)
	return fmt.Sprintf("%.2f s", taken.Seconds()), err
}

func (b *bench) installCopied(ctx context.Context) error {
	_, err := b.together(ctx, firstCopied, copiedOperators, true)
	time.Sleep(4 * pause) // For the copies in the namespaces that exist.
	return err
}

// tenants times new namespaces until each has a copy of each operator. It watches metadata, so as to cost the API server little.
func (b *bench) tenants(ctx context.Context) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	list := &metav1.PartialObjectMetadataList{}
	list.SetGroupVersionKind(kube.CSVKind.GroupVersion().WithKind(kube.CSVKind.Kind + "List"))
	changes, err := b.Watch(ctx, list, client.HasLabels{naming.CopiedFrom})
	if err != nil {
		return "", err
	}
	defer changes.Stop()
	missing := sets.New[kube.Key]()
	var namespaces []client.Object
	for i := range tenantNamespaces {
		namespaces = append(namespaces, &corev1.Namespace{ObjectMeta: harness.Named(fmt.Sprint(b.run, "-tenant", i))})
		for pkg := firstCopied; pkg < installedPackages; pkg++ {
			missing.Insert(kube.Key{Namespace: namespaces[i].GetName(), Name: b.csvName(pkg, versions-1)})
		}
	}
	began := time.Now()
	var creation errgroup.Group
	creation.Go(func() (err error) {
		for _, namespace := range namespaces {
			if err = b.create(ctx, namespace); err != nil {
				cancel()
				break
			}
		}
		return err
	})
	for change := range changes.ResultChan() {
		if copied, ok := change.Object.(client.Object); ok && missing.Delete(client.ObjectKeyFromObject(copied)).Len() == 0 {
			return fmt.Sprintf("%.2f s", time.Since(began).Seconds()), creation.Wait()
		}
	}
	return "", fmt.Errorf("the watch ended with %d copies missing: %w", missing.Len(), errors.Join(ctx.Err(), creation.Wait()))
}

func (b *bench) settle(context.Context) error {
	time.Sleep(time.Minute)
	return nil
}

func (b *bench) idle(context.Context) (string, error) {
	time.Sleep(b.rest)
	return b.rest.String(), nil
}
