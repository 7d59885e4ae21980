// Command bench times whichever operator manager runs on the current cluster, through the public API alone.
package main

import (
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"log"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	runtimelog "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/test/audit"
	"davit.dev/davit/test/harness"
	"davit.dev/davit/test/publish"
)

type bench struct {
	client.WithWatch
	registry publish.Registry
	// base is the image that the catalog's files are added to, and globalNamespace is where its CatalogSource goes.
	base, globalNamespace string
	packages              int
	catalogOnly           bool
	rest                  time.Duration
	// run makes this run's names its own.
	run string
	// created is deleted at the end.
	created []client.Object

	auditLog    string
	auditOffset int64
}

func main() {
	b := &bench{run: "bench-" + strings.ToLower(rand.Text()[:4])}
	flag.StringVar((*string)(&b.registry), "registry", "", "the cluster's plain-HTTP registry, as host:port")
	flag.StringVar(&b.base, "catalog-base", "", "an image that serves /configs over gRPC, for a manager that runs catalogs as pods")
	flag.StringVar(&b.globalNamespace, "catalog-namespace", "olm", "the manager's global catalog namespace")
	flag.StringVar(&b.auditLog, "audit-log", os.Getenv("AUDIT_LOG"), "the API server's audit log, to count requests in")
	flag.IntVar(&b.packages, "packages", 400, "the number of packages in the catalog")
	flag.BoolVar(&b.catalogOnly, "catalog-only", false, "time the catalog workload alone")
	flag.DurationVar(&b.rest, "rest", 6*time.Minute, "how long the manager is watched at rest")
	flag.Parse()
	log.SetFlags(0)
	runtimelog.SetLogger(logr.Discard())
	if err := b.measure(signals.SetupSignalHandler()); err != nil {
		log.Fatal(err)
	}
}

func (b *bench) measure(ctx context.Context) (err error) {
	if b.WithWatch, err = client.NewWithWatch(config.GetConfigOrDie(), client.Options{Scheme: kube.Scheme}); err != nil {
		return err
	}
	defer func() {
		for _, object := range b.created {
			if err := b.Delete(context.WithoutCancel(ctx), object); err != nil {
				log.Print(err)
			}
		}
	}()
	log.Print("Publishing the catalog and the pod's image")
	if _, err := b.registry.Program(ctx, harness.OperandImage, "davit.dev/davit/test/e2e/operand"); err != nil {
		return err
	}
	if err := b.publish(ctx, b.catalogImage()); err != nil {
		return err
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	defer table.Flush()
	fmt.Fprintln(table, "WORKLOAD\tTIME\tREQUESTS\tWRITES\tCPU\tRESIDENT\tANONYMOUS")
	for _, workload := range []struct {
		name string
		run  func(context.Context) (string, error)
		// before is not measured.
		before func(context.Context) error
	}{
		{"floor", b.floor, nil}, {"catalog", b.catalog, nil}, {"install", b.install, nil}, {"upgrade", b.upgrade, nil},
		{"fleet", b.fleet, nil}, {"tenants", b.tenants, b.installCopied}, {"idle", b.idle, b.settle},
	} {
		if b.catalogOnly && workload.name != "catalog" {
			continue
		}
		log.Print("Timing ", workload.name)
		if workload.before != nil {
			if err := workload.before(ctx); err != nil {
				return fmt.Errorf("before %s: %w", workload.name, err)
			}
		}
		time.Sleep(pause) // Lets the disk and the cluster come to rest.
		b.requests()
		cpuBefore, _, _ := usage()
		result, err := workload.run(ctx)
		if err != nil {
			return fmt.Errorf("%s: %w", workload.name, err)
		}
		time.Sleep(pause) // What a manager does after reporting success counts too.
		cpu, resident, anonymous := usage()
		fmt.Fprintf(table, "%s\t%s\t%s\t%.2f s\t%.0f MiB\t%.0f MiB\n", workload.name, result, b.requests(), (cpu - cpuBefore).Seconds(), resident, anonymous)
	}
	return nil
}

// requests counts those of service accounts outside kube-system since it was last called.
func (b *bench) requests() string {
	events, offset, err := audit.Read(b.auditLog, b.auditOffset)
	if err != nil {
		return "-\t-"
	}
	b.auditOffset = offset
	var requests, writes int
	for _, event := range events {
		if account, is := strings.CutPrefix(event.User.Username, "system:serviceaccount:"); is && !strings.HasPrefix(account, "kube-system:") {
			if requests++; audit.IsWrite(event) {
				writes++
			}
		}
	}
	return fmt.Sprintf("%d\t%d", requests, writes)
}

func (b *bench) catalogImage() string { return "registry.example/" + b.run + "/catalog:latest" }

func (b *bench) create(ctx context.Context, object client.Object) error {
	b.created = append(b.created, object)
	return b.Create(ctx, object)
}

func (b *bench) namespace(ctx context.Context, suffix string) (string, error) {
	namespace := &corev1.Namespace{ObjectMeta: harness.Named(b.run + "-" + suffix)}
	return namespace.Name, b.create(ctx, namespace)
}
