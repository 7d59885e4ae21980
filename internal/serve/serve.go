// Package serve puts Davit's controllers and servers together in one process.
package serve

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/certwatcher"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	runtimemetrics "sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/metrics/filters"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/controller/catalogsource"
	"davit.dev/davit/internal/controller/copiedcsv"
	"davit.dev/davit/internal/controller/csv"
	"davit.dev/davit/internal/controller/installplan"
	"davit.dev/davit/internal/controller/operator"
	"davit.dev/davit/internal/controller/operatorcondition"
	"davit.dev/davit/internal/controller/operatorgroup"
	"davit.dev/davit/internal/controller/subscription"
	"davit.dev/davit/internal/image"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/leadership"
	"davit.dev/davit/internal/metrics"
	"davit.dev/davit/internal/server/packagemanifest"
	"davit.dev/davit/internal/server/registry"
)

// Options are the settings of "davit serve".
type Options struct {
	// Kubeconfig is a file, or empty in a pod.
	Kubeconfig string
	// Namespace is Davit's own, and GlobalCatalogNamespace holds the catalogs that all namespaces see.
	Namespace, GlobalCatalogNamespace string
	Registries                        image.Registries
	// Image is Davit's own, for the route through a node, and NodeRouteOnly forbids any other route.
	Image         string
	NodeRouteOnly bool
	// CacheDir holds up to CacheMiB of image layers.
	CacheDir string
	CacheMiB int64
	// RegistryHost is the address on which catalogs are served. Empty means all.
	RegistryHost string
	// ProtectedNamespaces keep their copied CSVs when OLMConfig disables copying.
	ProtectedNamespaces []string
	// SlimCopies leaves icons, descriptions and examples out of copied CSVs.
	SlimCopies bool
	// MetricsAddress serves /metrics and /healthz, over TLS if a certificate is given.
	MetricsAddress, TLSCert, TLSKey string
	PackagesAddress                 string
}

const healthPath = "/healthz"

// Run works until the context ends.
func Run(ctx context.Context, options Options) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	config, err := clientcmd.BuildConfigFromFlags("", options.Kubeconfig)
	if err != nil {
		return err
	}
	cluster, err := kube.Connect(ctx, config, options.Namespace)
	if err != nil {
		return err
	}
	m := metrics.New(cluster)
	runtimemetrics.Registry.MustRegister(m)
	defer runtimemetrics.Registry.Unregister(m)
	// These fail only where the process has them already.
	_ = runtimemetrics.Registry.Register(collectors.NewGoCollector())
	_ = runtimemetrics.Registry.Register(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	puller := image.NewPuller(options.Registries, &image.Cache{Dir: options.CacheDir, MaxBytes: options.CacheMiB << 20})
	library := content.NewLibrary(cluster, content.Routes{Puller: puller, Helper: options.Image, NodeOnly: options.NodeRouteOnly}, m, options.GlobalCatalogNamespace)
	election := leadership.New(cluster)
	catalogsource.Register(cluster, library)
	subscription.Register(cluster, library, m)
	installplan.Register(cluster, library, m)
	csv.Register(cluster, m)
	operatorgroup.Register(cluster)
	copiedcsv.Register(cluster, options.ProtectedNamespaces, options.SlimCopies)
	operatorcondition.Register(cluster)
	operator.Register(cluster)
	registry.Register(cluster, library, options.RegistryHost)
	packages := packagemanifest.New(cluster, library)
	if err := cluster.Run(ctx); err != nil {
		return err
	}
	parts, ctx := errgroup.WithContext(ctx)
	parts.Go(func() error { return election.Start(ctx) })
	parts.Go(func() error { return packages.Serve(ctx, options.PackagesAddress) })
	parts.Go(func() error { return options.serveMetrics(ctx, config) })
	go releaseAtRest(ctx)
	cluster.Work(ctx)
	return parts.Wait()
}

func (o Options) serveMetrics(ctx context.Context, config *rest.Config) error {
	options, err := o.metricsServer(ctx)
	client, clientErr := rest.HTTPClientFor(config)
	if err := errors.Join(err, clientErr); err != nil {
		return err
	}
	server, err := metricsserver.NewServer(options, config, client)
	if server == nil {
		return err
	}
	return server.Start(ctx)
}

func (o Options) metricsServer(ctx context.Context) (metricsserver.Options, error) {
	options := metricsserver.Options{BindAddress: o.MetricsAddress, ExtraHandlers: map[string]http.Handler{healthPath: healthz.CheckHandler{Checker: healthz.Ping}}}
	if o.TLSCert == "" {
		return options, nil
	}
	certificate, err := certwatcher.New(o.TLSCert, o.TLSKey)
	if err != nil {
		return options, err
	}
	go func() { _ = certificate.Start(ctx) }() // If watching fails, the certificate that was read serves on.
	options.SecureServing, options.FilterProvider = true, guardMetrics
	options.TLSOpts = []func(*tls.Config){func(config *tls.Config) { config.GetCertificate = certificate.GetCertificate }}
	return options, nil
}

// guardMetrics demands Kubernetes authentication and authorization, but not of the kubelet's probe.
func guardMetrics(config *rest.Config, client *http.Client) (metricsserver.Filter, error) {
	guard, err := filters.WithAuthenticationAndAuthorization(config, client)
	return func(log logr.Logger, handler http.Handler) (http.Handler, error) {
		guarded, err := guard(log, handler)
		mux := http.NewServeMux()
		mux.Handle("/", guarded)
		mux.Handle(healthPath, handler)
		return mux, err
	}, err
}
