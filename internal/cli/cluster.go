package cli

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/live"
)

// connection is to the cluster that kubectl's flags name.
type connection struct {
	loading   *clientcmd.ClientConfigLoadingRules
	overrides clientcmd.ConfigOverrides
	cluster   live.Client
	namespace string
}

// connectionFlags come from client-go: those of k8s.io/cli-runtime would bring all of kustomize with them.
func (c *command) connectionFlags() {
	flags, names := pflag.NewFlagSet("", pflag.ContinueOnError), clientcmd.RecommendedConfigOverrideFlags("")
	names.ClusterOverrideFlags.APIServer.ShortName = "s"
	names.ContextOverrideFlags.Namespace.Description = "the namespace, in place of the context's"
	names.CurrentContext.Description = "the kubeconfig's context to use"
	clientcmd.BindOverrideFlags(&c.overrides, flags, names)
	flags.VisitAll(func(flag *pflag.Flag) { flag.Hidden = flag.Name != "namespace" && flag.Name != "context" })
	c.loading = clientcmd.NewDefaultClientConfigLoadingRules()
	flags.StringVar(&c.loading.ExplicitPath, "kubeconfig", "", "the kubeconfig file, in place of kubectl's")
	c.Flags().AddFlagSet(flags)
}

// requestTimeout keeps a server that has stopped answering from outlasting every --timeout.
const requestTimeout = time.Minute

func (c *command) connect() error {
	if c.cluster.API != nil {
		return nil
	}
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(c.loading, &c.overrides)
	config, err := loader.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return errors.New("no cluster is configured; set KUBECONFIG or pass --kubeconfig")
	} else if err != nil {
		return err
	}
	config.QPS, config.WarningHandler, config.Timeout = -1, c.progress, cmp.Or(config.Timeout, requestTimeout)
	var faults [3]error
	c.namespace, _, faults[0] = loader.Namespace()
	c.cluster.Core, faults[1] = typedcorev1.NewForConfig(config)
	// Without a logger, the library prints a stack trace once the program is 30 s old.
	c.cluster.API, faults[2] = client.New(config, client.Options{Scheme: kube.Scheme, FieldOwner: "davit-cli", Log: klog.Background()})
	return cmp.Or(faults[:]...)
}

// onCluster completes a command that always needs a cluster.
func (c *command) onCluster(run func(args []string) error) *cobra.Command {
	c.connectionFlags()
	return c.does(func(args []string) error {
		if err := c.connect(); err != nil {
			return err
		}
		err := run(args)
		if meta.IsNoMatchError(err) {
			return fmt.Errorf(`%w; if Davit is not installed, see "davit manifests --help"`, err)
		}
		return err
	})
}

// narrowed is the namespace if the flag names one, and otherwise all.
func (c *command) narrowed() string { return c.overrides.Context.Namespace }

// onOperator completes a command whose first argument is an installed operator, with or without @RANGE. It is looked for in what read returns.
func (c *command) onOperator(read func(namespace string) (*explain.Cluster, error), run func(*explain.Cluster, *explain.Operator, []string) error) *cobra.Command {
	c.completes(func() (names []string, err error) {
		if err := c.connect(); err != nil {
			return nil, err
		}
		cluster, err := c.cluster.Read(c.namespace)
		for _, o := range cluster.Operators() {
			names = append(names, o.Name)
		}
		return names, err
	})
	return c.onCluster(func(args []string) error {
		name := args[0]
		if strings.Contains(c.Use, "@") {
			name, _, _ = strings.Cut(name, "@")
		}
		cluster, err := read(c.namespace)
		switch found := cluster.Named(c.namespace, name); {
		case err != nil:
			return err
		case len(found) == 1:
			return run(cluster, found[0], args)
		case len(found) > 1:
			return fmt.Errorf("namespace %s has %s more than once; name its Subscription or its ClusterServiceVersion", c.namespace, name)
		}
		hint := ""
		everywhere, _ := c.cluster.Read(metav1.NamespaceAll) // Someone who may not look goes without the hint.
		if found := everywhere.Named(metav1.NamespaceAll, name); len(found) > 0 {
			hint = "; namespace " + found[0].Namespace + " has it"
		}
		return exitf(exitNo, "%s is not installed in namespace %s%s", name, c.namespace, hint)
	})
}

// onSubscription is onOperator for what works through the Subscription.
func (c *command) onSubscription(run func(o *explain.Operator, args []string) error) *cobra.Command {
	return c.onOperator(c.cluster.Read, func(_ *explain.Cluster, o *explain.Operator, args []string) error {
		if o.Subscription == nil {
			return fmt.Errorf("%s has no Subscription; this gives it one: %s", o, o.Command("install"))
		}
		return run(o, args)
	})
}
