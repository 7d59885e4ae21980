package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/test/bench/figures"
	"davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

func (b *bench) packageName(i int) string { return fmt.Sprintf("%s-%04d", b.name, i) }

// pushGenerated pushes the catalog that most workloads use. It has the run's name.
func (b *bench) pushGenerated(ctx context.Context) error {
	return b.pushListing(ctx, b.name, b.packages*versions, func(i int) publish.Files {
		return release{b.packageName(i / versions), i % versions}.outline()
	})
}

func (b *bench) source(catalog string) *v1alpha1.CatalogSource {
	source := harness.NewSource(metav1.ObjectMeta{Namespace: b.managerNamespace, Name: catalog}, b.catalogImage(catalog))
	source.Spec.UpdateStrategy = nil
	return source
}

// serve times a global CatalogSource of a pushed catalog to READY.
func (b *bench) serve(ctx context.Context, catalog string) (time.Duration, error) {
	source := b.source(catalog)
	return goal[*v1alpha1.CatalogSource]{
		list: &v1alpha1.CatalogSourceList{}, keys: []kube.Key{client.ObjectKeyFromObject(source)},
		reached: func(s *v1alpha1.CatalogSource) bool {
			return s.Status.GRPCConnectionState != nil && s.Status.GRPCConnectionState.LastObservedState == "READY"
		},
	}.time(ctx, b, func() error { return b.Create(ctx, b.deleteAtEnd(source)) })
}

// offer serves a workload's own catalog of count entries, and pushes the bundles that it installs.
func (b *bench) offer(ctx context.Context, catalog string, count int, entry func(i int) publish.Files, installed ...publish.Files) error {
	err := errors.Join(b.pushListing(ctx, catalog, count, entry), each(len(installed), 4, func(i int) error { return b.pushBundle(ctx, installed[i]) }))
	if err == nil {
		_, err = b.serve(ctx, catalog)
	}
	return err
}

func (b *bench) catalog(ctx context.Context, _ int) (measured, error) {
	return func() (timings, error) {
		ready, err := b.serve(ctx, b.name)
		if err != nil {
			return nil, err
		}
		b.catalogServed = true
		began := time.Now()
		err = b.awaitListed(ctx)
		return timings{figures.Time("READY", ready).Of(b.packages*versions, 0), figures.Time("then listed", time.Since(began))}, err
	}, b.pushGenerated(ctx)
}

// needCatalog does that workload's work if it has not run.
func (b *bench) needCatalog(ctx context.Context) error {
	if b.catalogServed {
		return nil
	}
	serve, err := b.catalog(ctx, 0)
	if err == nil {
		_, err = serve()
	}
	return err
}

// take returns the heads of packages that no workload has used, and pushes their bundles with those of some versions before.
func (b *bench) take(ctx context.Context, count, earlier int, options ...harness.Option) ([]release, error) {
	if b.used+count > b.packages {
		return nil, fmt.Errorf("these workloads need -packages %d or more", b.used+count)
	}
	var heads []release
	for ; len(heads) < count; b.used++ {
		heads = append(heads, release{b.packageName(b.used), head})
		b.deleteAtEnd(heads[len(heads)-1].crd())
	}
	if err := b.needCatalog(ctx); err != nil {
		return nil, err
	}
	return heads, each(count*(earlier+1), 4, func(i int) error {
		return b.pushBundle(ctx, release{heads[i%count].pkg, head - i/count}.bundle(options...))
	})
}
