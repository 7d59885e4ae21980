package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/test/harness"
	"davit.dev/davit/test/publish"
)

const (
	pause    = 5 * time.Second
	patience = 10 * time.Minute
)

// timed creates an object and returns how long it takes for something in its namespace to pass done.
func timed[T client.Object](ctx context.Context, b *bench, object client.Object, list client.ObjectList, done func(T) bool) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	changes, err := b.Watch(ctx, list, client.InNamespace(object.GetNamespace()))
	if err != nil {
		return 0, err
	}
	defer changes.Stop()
	began := time.Now()
	if err := b.Create(ctx, object); err != nil {
		return 0, err
	}
	for change := range changes.ResultChan() {
		if changed, ok := change.Object.(T); ok && done(changed) {
			return time.Since(began), nil
		}
	}
	return 0, errors.New("the watch ended first")
}

// median runs something several times, and gives the median with the range.
func median(apart time.Duration, run func(i int) (time.Duration, error)) (string, error) {
	var times []float64
	for i := range repeats {
		// The kubelet looks at its pods once a second, so the runs are spread over that second.
		time.Sleep(apart + min(apart, time.Duration(i)*time.Second/repeats))
		taken, err := run(i)
		if err != nil {
			return "", err
		}
		times = append(times, taken.Seconds())
	}
	slices.Sort(times)
	return fmt.Sprintf("%.2f s (%.2f to %.2f)", times[repeats/2], times[0], times[repeats-1]), nil
}

// floor is the part of an install that no manager can shorten. A first, untimed pod pulls the image.
func (b *bench) floor(ctx context.Context) (string, error) {
	namespace, err := b.namespace(ctx, "floor")
	deploy := func(i int) (time.Duration, error) {
		name := fmt.Sprint("app", i)
		deployment := &appsv1.Deployment{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: harness.DeploymentSpec(name)}
		return timed(ctx, b, deployment, &appsv1.DeploymentList{}, func(d *appsv1.Deployment) bool { return d.Name == name && d.Status.AvailableReplicas > 0 })
	}
	if err == nil {
		_, err = deploy(repeats)
	}
	if err != nil {
		return "", err
	}
	return median(pause, deploy)
}

func (b *bench) catalog(ctx context.Context) (string, error) {
	source := harness.NewSource(metav1.ObjectMeta{Namespace: b.globalNamespace, Name: b.run}, b.catalogImage())
	source.Spec.UpdateStrategy = nil
	b.created = append(b.created, source)
	ready, err := timed(ctx, b, source, &v1alpha1.CatalogSourceList{}, func(s *v1alpha1.CatalogSource) bool {
		return s.Name == b.run && s.Status.GRPCConnectionState != nil && s.Status.GRPCConnectionState.LastObservedState == "READY"
	})
	if err != nil {
		return "", err
	}
	list := func(ctx context.Context) (bool, error) {
		manifests := &unstructured.UnstructuredList{Object: map[string]any{"apiVersion": "packages.operators.coreos.com/v1", "kind": "PackageManifestList"}}
		err := b.List(ctx, manifests, client.InNamespace(b.globalNamespace), client.MatchingLabels{"catalog": b.run})
		return len(manifests.Items) == b.packages, err
	}
	began := time.Now()
	if err := wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, patience, true, list); err != nil {
		return "", err
	}
	listed := time.Since(began)
	each, err := median(0, func(int) (time.Duration, error) {
		began := time.Now()
		_, err := list(ctx)
		return time.Since(began), err
	})
	return fmt.Sprintf("%.2f s to READY; listed %.2f s later; %s a list", ready.Seconds(), listed.Seconds(), each), err
}

func (b *bench) install(ctx context.Context) (string, error) {
	return median(pause, func(i int) (time.Duration, error) { return b.subscribe(ctx, i, "") })
}

func (b *bench) upgrade(ctx context.Context) (string, error) {
	taken, err := b.subscribe(ctx, repeats, b.csvName(repeats, versions-1-upgradeHops))
	return fmt.Sprintf("%.2f s", taken.Seconds()), err
}

// subscribe times a package, in a namespace of its own, until its head has succeeded.
func (b *bench) subscribe(ctx context.Context, pkg int, startingCSV string) (time.Duration, error) {
	run, err := b.prepare(ctx, pkg, startingCSV, false)
	if err != nil {
		return 0, err
	}
	return run()
}

// prepare makes a package's namespace and group, and returns the part that is timed.
func (b *bench) prepare(ctx context.Context, pkg int, startingCSV string, allNamespaces bool) (func() (time.Duration, error), error) {
	namespace, err := b.namespace(ctx, fmt.Sprint(pkg))
	if err != nil {
		return nil, err
	}
	meta := metav1.ObjectMeta{Namespace: namespace, Name: "bench"}
	group := &operatorsv1.OperatorGroup{ObjectMeta: meta}
	if !allNamespaces {
		group.Spec.TargetNamespaces = []string{namespace}
	}
	if _, err := timed(ctx, b, group, &operatorsv1.OperatorGroupList{}, func(g *operatorsv1.OperatorGroup) bool { return len(g.Status.Namespaces) > 0 }); err != nil {
		return nil, err
	}
	subscription := &v1alpha1.Subscription{ObjectMeta: meta, Spec: &v1alpha1.SubscriptionSpec{
		CatalogSource: b.run, CatalogSourceNamespace: b.globalNamespace, Package: b.packageName(pkg), Channel: publish.Channel, StartingCSV: startingCSV,
	}}
	b.created = append(b.created, harness.NewCRD(b.packageName(pkg)+".example.com", nil))
	return func() (time.Duration, error) {
		return timed(ctx, b, subscription, &v1alpha1.ClusterServiceVersionList{}, func(csv *v1alpha1.ClusterServiceVersion) bool {
			return csv.Name == b.csvName(pkg, versions-1) && csv.Status.Phase == v1alpha1.CSVPhaseSucceeded
		})
	}, nil
}
