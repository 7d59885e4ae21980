// Command ansiblebench times runtimes for Ansible operators, one after the other, on one project and the current cluster.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"text/tabwriter"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"
	"sigs.k8s.io/yaml"
)

var (
	project      = flag.String("project", "samples/ansible", "directory of the operator's watches.yaml; its CRD must be installed")
	resourceFile = flag.String("resource", "samples/ansible/site.yaml", "a resource for which the operator makes a Deployment and a Service")
	fleet        = flag.Int("fleet", 50, "how many resources to create at once")
)

func main() {
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: ansiblebench [flags] PROGRAM...")
		flag.PrintDefaults()
	}
	if flag.Parse(); flag.NArg() == 0 {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(signals.SetupSignalHandler()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	cluster, clusterErr := client.NewWithWatch(config.GetConfigOrDie(), client.Options{})
	text, readErr := os.ReadFile(*resourceFile)
	resource := &unstructured.Unstructured{}
	if err := errors.Join(clusterErr, readErr, yaml.Unmarshal(text, &resource.Object)); err != nil {
		return err
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "Runtime\tFirst\tOne reconcile\tRepair\t%d at once\tUntil at rest\tMemory at rest\tPeak memory\n", *fleet)
	for _, program := range flag.Args() {
		f, err := (&trial{cluster: cluster, resource: resource}).measure(ctx, program)
		if err != nil {
			return fmt.Errorf("%s: %w", program, err)
		}
		fmt.Fprintf(table, "%s\t%.2f s\t%.2f s\t%.2f s\t%.1f s\t%.1f s\t%d MiB\t%d MiB\n", filepath.Base(program),
			f.first.Seconds(), f.reconcile.Seconds(), f.repair.Seconds(), f.fleet.Seconds(), f.fleetAtRest.Seconds(), f.restMemory>>20, f.peakMemory>>20)
	}
	return table.Flush()
}
