// Command bench times whichever operator manager runs on the current cluster, through the public API alone.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	runtimelog "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/test/bench/figures"
	"davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

// pause lets the disk and the cluster come to rest.
const pause = 5 * time.Second

type options struct {
	registry publish.Registry
	// name begins the name of everything that the run makes, and seeds its input.
	name, managerNamespace string
	opm, auditLog, output  string
	catalogsDir            string
	packages               int
	rest, patience         time.Duration
	keep                   bool
}

type bench struct {
	options
	client.WithWatch
	config *rest.Config

	// catalogServed is set once the generated catalog is READY, and used counts its packages that workloads have taken.
	catalogServed bool
	used          int
	// copied are the CSVs that run for all namespaces.
	copied []string
	// serial numbers the namespaces.
	serial int
	// grown holds the sizes that workloads have reached which add to what they left.
	grown map[string]int
	kwok  *exec.Cmd

	// created is deleted at the end.
	created     []client.Object
	createdLock sync.Mutex
}

func main() {
	b := &bench{grown: map[string]int{}}
	chosen := flag.String("workloads", standard, "what to time, in order, each as NAME or NAME:SIZE, of: "+workloadNames())
	flag.StringVar((*string)(&b.registry), "registry", "", "the cluster's plain-HTTP registry, as host:port")
	flag.StringVar(&b.name, "name", "bench", "the prefix of all names, and the input's seed; a second run on one cluster needs another")
	flag.StringVar(&b.opm, "opm", "", "a static opm program, to lay catalog images out as published ones are; OLM needs that")
	flag.StringVar(&b.managerNamespace, "namespace", "olm", "the namespace of the manager's pods and global catalogs")
	flag.StringVar(&b.auditLog, "audit-log", os.Getenv("AUDIT_LOG"), "the API server's audit log, to count requests in")
	flag.StringVar(&b.output, "json", "", "a file to write the figures to, after each workload")
	flag.StringVar(&b.catalogsDir, "catalogs", "", "for the workload corpus, a directory with a file-based catalog in each subdirectory")
	flag.IntVar(&b.packages, "packages", 400, "the number of packages in the catalog")
	flag.DurationVar(&b.rest, "rest", 6*time.Minute, "how long the manager is watched at rest")
	flag.DurationVar(&b.patience, "patience", 20*time.Minute, "how long a workload may take")
	flag.BoolVar(&b.keep, "keep", false, "delete nothing at the end")
	flag.Parse()
	log.SetFlags(log.Ltime)
	runtimelog.SetLogger(logr.Discard())
	steps, err := choose(*chosen)
	if err == nil {
		err = b.run(signals.SetupSignalHandler(), steps)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func (b *bench) run(ctx context.Context, steps []step) (err error) {
	if b.config, err = config.GetConfig(); err != nil {
		return err
	}
	if b.WithWatch, err = client.NewWithWatch(b.config, client.Options{Scheme: kube.Scheme}); err != nil {
		return err
	}
	defer b.stopKwok()
	var run figures.Run
	defer func() { err = errors.Join(err, run.Print(os.Stdout), b.cleanUp(context.WithoutCancel(ctx))) }()
	if _, err := b.registry.Program(ctx, harness.OperandImage, "davit.dev/davit/test/e2e/operand"); err != nil {
		return err
	}
	for _, step := range steps {
		result, err := b.measure(ctx, step)
		if err != nil {
			return fmt.Errorf("%s: %w", step.name, err)
		}
		if run = append(run, result); b.output != "" {
			if err := run.Save(b.output); err != nil {
				return err
			}
		}
	}
	return nil
}

func (b *bench) measure(ctx context.Context, step step) (result figures.Result, err error) {
	ctx, cancel := context.WithTimeout(ctx, b.patience+b.rest)
	defer cancel()
	log.Print("Preparing ", step.name)
	timed, err := step.prepare(b, ctx, step.size)
	if err != nil {
		return result, fmt.Errorf("preparing: %w", err)
	}
	sleep(ctx, pause)
	log.Print("Timing ", step.name)
	result = figures.Result{Workload: step.name, Size: step.size}
	before, usageErr := b.usage(ctx)
	traffic, auditErr := countTraffic(b.auditLog)
	if err := errors.Join(usageErr, auditErr); err != nil {
		return result, err
	}
	if result.Timings, err = timed(); err != nil {
		return result, err
	}
	sleep(ctx, pause) // What a manager does after reporting success counts too.
	after, usageErr := b.usage(ctx)
	result.CPU, result.Before, result.After = after.cpuSince(before), before.Memory, after.Memory
	result.Traffic, auditErr = traffic()
	return result, errors.Join(usageErr, auditErr)
}
