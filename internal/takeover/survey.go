// Package takeover swaps Davit in for OLM on a running cluster, and back.
package takeover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"github.com/spf13/pflag"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/deploy"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// Survey is a cluster as a takeover finds it.
type Survey struct {
	// Namespace is OLM's, and becomes Davit's.
	Namespace string
	// Controllers are OLM's Deployments by their programs.
	Controllers map[string]*appsv1.Deployment
	// PackageServer is nil once it has been removed.
	PackageServer *kube.CSV

	Subscriptions []v1alpha1.Subscription
	CSVs          []kube.CSV
	Plans         []v1alpha1.InstallPlan
	Catalogs      []v1alpha1.CatalogSource
	Groups        []operatorsv1.OperatorGroup

	// OutdatedCRDs are those of OLM's that lack a version which Davit uses.
	OutdatedCRDs []string
	// ImageRules name the mirrors and policies that a direct pull would pass by.
	ImageRules []string
	// ClusterVersions are OpenShift's.
	ClusterVersions []unstructured.Unstructured
}

// imageRules are kinds that redirect or restrict pulls, each with a field without which an object does not.
var imageRules = map[schema.GroupVersionKind]string{
	{Group: "config.openshift.io", Version: "v1", Kind: "ImageDigestMirrorSet"}:             "",
	{Group: "config.openshift.io", Version: "v1", Kind: "ImageTagMirrorSet"}:                "",
	{Group: "config.openshift.io", Version: "v1", Kind: "ClusterImagePolicy"}:               "",
	{Group: "config.openshift.io", Version: "v1", Kind: "ImagePolicy"}:                      "",
	{Group: "config.openshift.io", Version: "v1", Kind: "Image"}:                            "registrySources",
	{Group: "operator.openshift.io", Version: "v1alpha1", Kind: "ImageContentSourcePolicy"}: "",
	{Group: "policy.sigstore.dev", Version: "v1beta1", Kind: "ClusterImagePolicy"}:          "",
	{Group: "kyverno.io", Version: "v1", Kind: "ClusterPolicy"}:                             "verifyImages",
	{Group: "kyverno.io", Version: "v1", Kind: "Policy"}:                                    "verifyImages",
	{Group: "policies.kyverno.io", Version: "v1", Kind: "ImageValidatingPolicy"}:            "",
}

// Look reads the cluster, and writes nothing.
func Look(ctx context.Context, c client.Client) (*Survey, error) {
	s := &Survey{Controllers: map[string]*appsv1.Deployment{}}
	if err := s.findOLM(ctx, c); err != nil {
		return nil, err
	}
	if err := s.readOperators(ctx, c); err != nil {
		return nil, err
	}
	for _, wanted := range deploy.CRDs() {
		live := &extensionsv1.CustomResourceDefinition{}
		if err := c.Get(ctx, client.ObjectKeyFromObject(wanted), live); client.IgnoreNotFound(err) != nil {
			return nil, err
		}
		if stored, _ := apihelpers.GetCRDStorageVersion(wanted); !apihelpers.HasServedCRDVersion(live, stored) {
			s.OutdatedCRDs = append(s.OutdatedCRDs, wanted.Name)
		}
	}
	for kind, field := range imageRules {
		rules, err := listIfServed(ctx, c, kind)
		if err != nil {
			return nil, err
		}
		for _, rule := range rules {
			if field == "" || strings.Contains(string(naming.JSON(rule.Object["spec"])), `"`+field+`"`) {
				s.ImageRules = append(s.ImageRules, kind.Kind+" "+rule.GetName())
			}
		}
	}
	slices.Sort(s.ImageRules)
	var err error
	s.ClusterVersions, err = listIfServed(ctx, c, schema.GroupVersionKind{Group: "config.openshift.io", Version: "v1", Kind: "ClusterVersion"})
	return s, err
}

func listIfServed(ctx context.Context, c client.Client, kind schema.GroupVersionKind) ([]unstructured.Unstructured, error) {
	list := &unstructured.UnstructuredList{}
	list.SetGroupVersionKind(kind.GroupVersion().WithKind(kind.Kind + "List"))
	if err := c.List(ctx, list); !meta.IsNoMatchError(err) {
		return list.Items, client.IgnoreNotFound(err)
	}
	return nil, nil
}

func (s *Survey) findOLM(ctx context.Context, c client.Client) error {
	var deployments appsv1.DeploymentList
	if err := c.List(ctx, &deployments, kube.Selector(naming.OLMControllers)); err != nil {
		return err
	}
	for i, deployment := range deployments.Items {
		container := deployment.Spec.Template.Spec.Containers[0]
		if !naming.RunsOLM(container) {
			continue
		}
		// Davit's namespace must not be one that a tenant picked by imitating OLM.
		if s.Namespace = cmp.Or(s.Namespace, deployment.Namespace); s.Namespace != deployment.Namespace || s.Controllers[naming.Program(container)] != nil {
			return fmt.Errorf("there is more than one OLM, in namespaces %s and %s; remove all but one", s.Namespace, deployment.Namespace)
		}
		s.Controllers[naming.Program(container)] = &deployments.Items[i]
	}
	if len(s.Controllers) < 2 {
		return errors.New(`the Deployments olm-operator and catalog-operator are not both on this cluster; without OLM, see "davit manifests --help"`)
	}
	return nil
}

func (s *Survey) readOperators(ctx context.Context, c client.Client) error {
	var subscriptions v1alpha1.SubscriptionList
	var csvs v1alpha1.ClusterServiceVersionList
	var plans v1alpha1.InstallPlanList
	var catalogs v1alpha1.CatalogSourceList
	var groups operatorsv1.OperatorGroupList
	err := cmp.Or(c.List(ctx, &subscriptions), c.List(ctx, &csvs, kube.Selector("!"+naming.CopiedFrom)), c.List(ctx, &plans), c.List(ctx, &catalogs), c.List(ctx, &groups))
	s.Subscriptions = slices.DeleteFunc(subscriptions.Items, func(subscription v1alpha1.Subscription) bool { return subscription.Spec == nil })
	s.Plans, s.Catalogs, s.Groups, s.CSVs, s.PackageServer = plans.Items, catalogs.Items, groups.Items, nil, nil
	for i, csv := range csvs.Items {
		if csv.Namespace == s.Namespace && csv.Name == naming.PackageServer {
			s.PackageServer = &csvs.Items[i]
		} else {
			s.CSVs = append(s.CSVs, csv)
		}
	}
	return err
}

// flag reads an argument of one of OLM's controllers. Older releases take it with one dash.
func (s *Survey) flag(program, name string) string {
	container := s.Controllers[program].Spec.Template.Spec.Containers[0]
	var arguments []string
	for _, argument := range slices.Concat(container.Command[1:], container.Args) {
		if strings.HasPrefix(argument, "-") {
			argument = "--" + strings.TrimLeft(argument, "-")
		}
		arguments = append(arguments, argument)
	}
	flags := pflag.NewFlagSet(program, pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	value := flags.String(name, "", "")
	_ = flags.Parse(arguments) // OLM has accepted them.
	if strings.HasPrefix(*value, "$(") {
		return s.Namespace // The only variable that its manifests use.
	}
	return *value
}

// args make Davit behave as this OLM does.
func (s *Survey) args() (args []string) {
	if protected := s.flag(naming.OLMProgram, "protectedCopiedCSVNamespaces"); protected != "" {
		args = append(args, "--protectedCopiedCSVNamespaces="+protected)
	}
	if len(s.ImageRules) > 0 {
		args = append(args, "--node-route-only")
	}
	return args
}

// place puts Davit's pod where OLM's are, behind the same proxy.
func (s *Survey) place(pod *corev1.PodSpec) {
	theirs := s.Controllers[naming.CatalogProgram].Spec.Template.Spec
	pod.NodeSelector, pod.Tolerations, pod.PriorityClassName, pod.ImagePullSecrets = theirs.NodeSelector, theirs.Tolerations, theirs.PriorityClassName, theirs.ImagePullSecrets
	for _, variable := range theirs.Containers[0].Env {
		if strings.HasSuffix(strings.ToUpper(variable.Name), "_PROXY") {
			pod.Containers[0].Env = append(pod.Containers[0].Env, variable)
		}
	}
}
