package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// connection is to the cluster that kubectl's flags name.
type connection struct {
	loading   *clientcmd.ClientConfigLoadingRules
	overrides clientcmd.ConfigOverrides
	client    client.Client
	clientset kubernetes.Interface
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
	c.clientset, faults[1] = kubernetes.NewForConfig(config)
	c.client, faults[2] = client.New(config, client.Options{Scheme: kube.Scheme, FieldOwner: "davit-cli"})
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

// onOperator completes a command whose first argument is an installed operator, with or without @RANGE.
func (c *command) onOperator(run func(o *explain.Operator, args []string) error) *cobra.Command {
	c.completes(func() (names []string, err error) {
		if err := c.connect(); err != nil {
			return nil, err
		}
		cluster, err := c.read(c.namespace)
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
		o, err := c.find(name)
		if err != nil {
			return err
		}
		return run(o, args)
	})
}

// onSubscription is onOperator for what works through the Subscription.
func (c *command) onSubscription(run func(o *explain.Operator, args []string) error) *cobra.Command {
	return c.onOperator(func(o *explain.Operator, args []string) error {
		if o.Subscription == nil {
			return fmt.Errorf("%s has no Subscription; this gives it one: %s", o, o.Command("install"))
		}
		return run(o, args)
	})
}

// narrowed is the namespace if the flag names one, and otherwise all.
func (c *command) narrowed() string { return c.overrides.Context.Namespace }

func (c *command) get(namespace, name string, into client.Object) error {
	return c.client.Get(c.ctx, client.ObjectKey{Namespace: namespace, Name: name}, into)
}

// read returns as much as it could even with an error. The empty namespace is all.
func (c *command) read(namespace string) (*explain.Cluster, error) {
	var subscriptions v1alpha1.SubscriptionList
	var csvs v1alpha1.ClusterServiceVersionList
	var plans v1alpha1.InstallPlanList
	var groups operatorsv1.OperatorGroupList
	var requests errgroup.Group
	for list, selector := range map[client.ObjectList]string{&subscriptions: "", &csvs: "!" + naming.CopiedFrom, &plans: "", &groups: ""} {
		requests.Go(func() error {
			return c.client.List(c.ctx, list, client.InNamespace(namespace), kube.Selector(selector))
		})
	}
	err := requests.Wait()
	return &explain.Cluster{Subscriptions: subscriptions.Items, CSVs: csvs.Items, Plans: plans.Items, Groups: groups.Items}, err
}

func (c *command) listMetadata(kind schema.GroupVersionKind, options ...client.ListOption) ([]metav1.PartialObjectMetadata, error) {
	list := &metav1.PartialObjectMetadataList{}
	list.SetGroupVersionKind(kind.GroupVersion().WithKind(kind.Kind + "List"))
	err := c.client.List(c.ctx, list, options...)
	for i := range list.Items {
		list.Items[i].SetGroupVersionKind(kind)
	}
	return list.Items, err
}

func (c *command) find(name string) (*explain.Operator, error) {
	cluster, err := c.read(c.namespace)
	if err != nil {
		return nil, err
	}
	switch found := explain.Named(cluster.Operators(), name); {
	case len(found) == 1:
		return found[0], nil
	case len(found) > 1:
		return nil, fmt.Errorf("namespace %s has %s more than once; name its Subscription or its ClusterServiceVersion", c.namespace, name)
	}
	hint := ""
	everywhere, _ := c.read(metav1.NamespaceAll) // Someone who may not look goes without the hint.
	if found := explain.Named(everywhere.Operators(), name); len(found) > 0 {
		hint = "; namespace " + found[0].Namespace + " has it"
	}
	return nil, exitf(exitNo, "%s is not installed in namespace %s%s", name, c.namespace, hint)
}

// everyOperator reads those of all namespaces. Someone who may not gets those of their own, and the refusal.
func (c *command) everyOperator() (operators []*explain.Operator, refusal, err error) {
	cluster, err := c.read(metav1.NamespaceAll)
	if apierrors.IsForbidden(err) {
		refusal = errors.New("you may not look at other namespaces' operators")
		cluster, err = c.read(c.namespace)
	}
	return cluster.Operators(), refusal, err
}

// among is everyOperator with o in the place of its twin.
func (c *command) among(o *explain.Operator) (operators []*explain.Operator, refusal, err error) {
	operators, refusal, err = c.everyOperator()
	operators = slices.DeleteFunc(operators, func(other *explain.Operator) bool {
		return other.CSV != nil && o.CSV != nil && other.CSV.UID == o.CSV.UID
	})
	return append(operators, o), refusal, err
}

const parallelRequests = 8

// maxPods bounds the pods of a Deployment whose events and logs are fetched.
const maxPods = 5

// workloads reads an operator's Deployments down to the logs of the containers that crash.
func (c *command) workloads(o *explain.Operator) []explain.Workload {
	if o.CSV == nil {
		return nil
	}
	var workloads []explain.Workload
	for _, entry := range o.CSV.Spec.InstallStrategy.StrategySpec.DeploymentSpecs {
		w := explain.Workload{Deployment: &appsv1.Deployment{}}
		if w.Unread = c.get(o.Namespace, entry.Name, w.Deployment); w.Unread == nil {
			w.Pods, w.Unread = c.troubledPods(w.Deployment)
		}
		if !apierrors.IsNotFound(w.Unread) { // The CSV says so, if that is a fault.
			workloads = append(workloads, w)
		}
	}
	return workloads
}

func (c *command) troubledPods(deployment *appsv1.Deployment) (troubled []explain.Pod, _ error) {
	pods, err := c.clientset.CoreV1().Pods(deployment.Namespace).List(c.ctx, metav1.ListOptions{LabelSelector: metav1.FormatLabelSelector(deployment.Spec.Selector)})
	if err != nil {
		return nil, err
	}
	for i := range pods.Items {
		// Operators often share a selector, such as control-plane=controller-manager.
		pod := explain.Pod{Pod: &pods.Items[i], Logs: map[string]string{}}
		owner := cmp.Or(metav1.GetControllerOf(pod), &metav1.OwnerReference{})
		if !explain.Troubled(pod.Pod) || owner.Name != deployment.Name+"-"+pod.Labels[appsv1.DefaultDeploymentUniqueLabelKey] || len(troubled) == maxPods {
			continue
		}
		// Events only add to what the pod's status says.
		if events, err := c.clientset.CoreV1().Events(pod.Namespace).List(c.ctx, metav1.ListOptions{FieldSelector: "type=Warning,involvedObject.uid=" + string(pod.UID)}); err == nil {
			pod.Warnings = events.Items
		}
		for _, container := range explain.Containers(pod.Pod) {
			if end, previous := explain.Crash(container); end != nil && end.Message == "" {
				options := &corev1.PodLogOptions{Container: container.Name, Previous: previous, TailLines: new(int64(10)), LimitBytes: new(int64(16 << 10))}
				text, err := c.clientset.CoreV1().Pods(pod.Namespace).GetLogs(pod.Name, options).DoRaw(c.ctx)
				if pod.Logs[container.Name] = string(text); err != nil {
					pod.Logs[container.Name] = "its log cannot be read: " + err.Error()
				}
			}
		}
		troubled = append(troubled, pod)
	}
	return troubled, nil
}
