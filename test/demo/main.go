// Command demo shows Davit installing and upgrading the sample operator, on a cluster that it starts.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/go-logr/logr"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"sigs.k8s.io/controller-runtime/pkg/client"
	runtimelog "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"davit.dev/davit/internal/naming"
	"davit.dev/davit/test/controlplane"
	"davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

const (
	namespace    = "demo"
	catalogImage = "registry.example/samples/catalog:latest"
)

func main() {
	keep := flag.Bool("keep", false, "leave the cluster up until Ctrl-C")
	flag.Parse()
	log.SetFlags(0)
	runtimelog.SetLogger(logr.Discard())
	if err := run(signals.SetupSignalHandler(), *keep); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, keep bool) (err error) {
	fmt.Println("Starting a real etcd, API server, controller manager, scheduler and registry.")
	fmt.Println("kwok stands in for the node: pods are reported as running, but no container starts.")
	plane, err := controlplane.Start(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, plane.Stop()) }()
	if err := startNodeAndDavit(ctx, plane); err != nil {
		return err
	}
	if err := show(ctx, plane); err != nil {
		text, _ := os.ReadFile(filepath.Join(plane.Dir, "davit.log"))
		return fmt.Errorf("%w; Davit's log:\n%s", err, text)
	}
	if keep {
		fmt.Printf("\nThe cluster stays up until Ctrl-C. Try:\n  KUBECONFIG=%s kubectl get subscriptions,installplans,csv -n %s\n", plane.Kubeconfig, namespace)
		<-ctx.Done()
	} else {
		fmt.Println("\nCleaning up. To look around instead, run: make demo KEEP=1")
	}
	return nil
}

func show(ctx context.Context, plane *controlplane.ControlPlane) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	bundles, err := publish.Samples("phrasebook/1.0.0", "greeter/1.0.0", "greeter/1.1.0")
	if err != nil {
		return err
	}
	csvs, err := plane.Client.Watch(ctx, &v1alpha1.ClusterServiceVersionList{}, client.InNamespace(namespace))
	if err != nil {
		return err
	}
	defer csvs.Stop()

	fmt.Println("\nApplying a CatalogSource, an OperatorGroup and a Subscription to greeter, which needs phrasebook:")
	meta := metav1.ObjectMeta{Namespace: namespace, Name: "samples"}
	err = errors.Join(
		plane.Registry.Catalog(ctx, catalogImage, bundles[:2]...),
		plane.Client.Create(ctx, &corev1.Namespace{ObjectMeta: harness.Named(namespace)}),
		plane.Client.Create(ctx, harness.NewSource(meta, catalogImage)),
		plane.Client.Create(ctx, &operatorsv1.OperatorGroup{ObjectMeta: meta, Spec: operatorsv1.OperatorGroupSpec{TargetNamespaces: []string{namespace}}}),
		plane.Client.Create(ctx, &v1alpha1.Subscription{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "greeter"}, Spec: &v1alpha1.SubscriptionSpec{
			CatalogSource: meta.Name, CatalogSourceNamespace: namespace, Package: "greeter", Channel: publish.Channel,
		}}),
	)
	if err != nil {
		return err
	}
	states := map[string]string{}
	if err := follow(csvs, states, map[string]string{"greeter.v1.0.0": "Succeeded", "phrasebook.v1.0.0": "Succeeded"}); err != nil {
		return err
	}
	fmt.Println("\nPublishing greeter 1.1.0 to the catalog:")
	if err := plane.Registry.Catalog(ctx, catalogImage, bundles...); err != nil {
		return err
	}
	return follow(csvs, states, map[string]string{"greeter.v1.1.0": "Succeeded", "greeter.v1.0.0": "removed"})
}

// follow prints each change of a CSV's state until the goal is reached.
func follow(csvs watch.Interface, states, goal map[string]string) error {
	began := time.Now()
	for event := range csvs.ResultChan() {
		csv, ok := event.Object.(*v1alpha1.ClusterServiceVersion)
		if !ok {
			break
		}
		state := string(csv.Status.Phase)
		if event.Type == watch.Deleted {
			state = "removed"
		}
		if state != states[csv.Name] {
			states[csv.Name] = state
			fmt.Printf("  %5.1f s  %-18s %s\n", time.Since(began).Seconds(), csv.Name, state)
		}
		if naming.Contains(states, goal) {
			return nil
		}
	}
	return fmt.Errorf("gave up waiting for %v", goal)
}
