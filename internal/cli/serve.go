package cli

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"davit.dev/davit/deploy"
	"davit.dev/davit/internal/serve"
)

// serveFlags are the flags that "manifests" passes on to "serve".
func serveFlags(options *serve.Options) *pflag.FlagSet {
	flags := pflag.NewFlagSet("settings", pflag.ContinueOnError)
	flags.StringVar(&options.GlobalCatalogNamespace, "global-catalog-namespace", "", "the namespace whose catalogs every namespace sees (default: Davit's own)")
	registryFlags(flags, &options.Registries)
	flags.StringSliceVar(&options.ProtectedNamespaces, "protectedCopiedCSVNamespaces", nil, "namespaces that keep their copied CSVs when OLMConfig disables copying")
	flags.BoolVar(&options.SlimCopies, "slim-copies", false, "leave icons, descriptions and examples out of copied CSVs")
	flags.StringSliceVar(&options.Registries.Allowed, "allowed-registries", nil, "the only registries, or repository prefixes, that catalogs and bundles may come from")
	flags.BoolVar(&options.NodeRouteOnly, "node-route-only", false, "pull every image through a pod, so that admission and the nodes' policy apply")
	flags.Int64Var(&options.CacheMiB, "cache-size", 1024, "MiB of image layers to keep on disk")
	return flags
}

func serveCommand() *cobra.Command {
	var options serve.Options
	command := &cobra.Command{
		Use: "serve", Short: "Manage a cluster's operators", Args: cobra.NoArgs,
		Example: "  davit serve --mirror quay.io=mirror.example.com",
		RunE: func(command *cobra.Command, _ []string) error {
			logger := logr.FromSlogHandler(slog.NewTextHandler(command.ErrOrStderr(), nil))
			log.SetLogger(logger)
			klog.SetLogger(logger)
			if options.Kubeconfig == "" && os.Getenv("KUBERNETES_SERVICE_HOST") == "" {
				options.Kubeconfig = clientcmd.NewDefaultClientConfigLoadingRules().GetDefaultFilename()
			}
			if options.GlobalCatalogNamespace == "" {
				options.GlobalCatalogNamespace = options.Namespace
			}
			if options.TLSCert != "" && !command.Flags().Changed("metrics-address") {
				options.MetricsAddress = ":8443"
			}
			return serve.Run(command.Context(), options)
		},
	}
	flags := command.Flags()
	flags.AddFlagSet(serveFlags(&options))
	flags.StringVar(&options.Kubeconfig, "kubeconfig", "", "the cluster to manage (default: the pod's own, else kubectl's)")
	flags.StringVar(&options.Namespace, "namespace", deploy.DefaultNamespace, "Davit's own namespace")
	flags.StringVar(&options.MetricsAddress, "metrics-address", ":8080", "where /metrics and /healthz are served; :8443 with --tls-cert")
	flags.StringVar(&options.PackagesAddress, "packages-address", ":5443", "where the PackageManifest API is served")
	flags.StringVar(&options.RegistryHost, "registry-host", "", "the address on which catalogs are served over gRPC (default: all)")
	flags.StringVar(&options.Image, "image", "", "Davit's own image, without which no image can be pulled through a node")
	flags.StringVar(&options.CacheDir, "cache-dir", filepath.Join(os.TempDir(), "davit-layers"), "where image layers are kept")
	flags.StringVar(&options.TLSCert, "tls-cert", "", "serve metrics over TLS with this certificate, to authorized clients only")
	flags.StringVar(&options.TLSKey, "tls-key", "", "the key of --tls-cert")
	command.MarkFlagsRequiredTogether("tls-cert", "tls-key")
	return command
}

func manifestsCommand() *cobra.Command {
	var values deploy.Values
	var chart string
	passed := serveFlags(&serve.Options{})
	command := &cobra.Command{
		Use: "manifests", Short: "Print everything that a cluster needs to run Davit", Args: cobra.NoArgs,
		Example: "  davit manifests --crds | kubectl apply --server-side -f -\n" +
			"  davit manifests --image registry.example.com/davit:1 | kubectl apply --server-side -f -",
		RunE: func(command *cobra.Command, _ []string) error {
			values.Args = changedFlags(passed)
			values.GlobalCatalogNamespace, _ = passed.GetString("global-catalog-namespace")
			if chart != "" {
				return deploy.WriteChart(chart, values.Image)
			}
			return deploy.Write(command.OutOrStdout(), values)
		},
	}
	flags := command.Flags()
	flags.AddFlagSet(passed)
	flags.StringVar(&values.Namespace, "namespace", deploy.DefaultNamespace, "the namespace to run Davit in")
	flags.StringVar(&values.Image, "image", deploy.DefaultImage, "Davit's image")
	flags.BoolVar(&values.CRDsOnly, "crds", false, "print the CRDs alone, which must be established before the rest is applied")
	flags.StringVar(&chart, "chart", "", "write the Helm chart of --image into this new directory instead; its values take the place of the other flags")
	return command
}

// changedFlags are the arguments that set flags as they have been set.
func changedFlags(flags *pflag.FlagSet) (args []string) {
	flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed {
			// Lists and maps print in brackets, around the form that they parse.
			value := flag.Value.String()
			if kind := flag.Value.Type(); kind != "string" && strings.HasPrefix(kind, "string") {
				value = value[1 : len(value)-1]
			}
			args = append(args, "--"+flag.Name+"="+value)
		}
	})
	return args
}
