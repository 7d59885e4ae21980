// Package takeover swaps Davit in for OLM on a running cluster, and back.
package takeover

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"github.com/spf13/pflag"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/deploy"
	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/live"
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

	// Cluster leaves the package server out.
	*explain.Cluster
	Catalogs v1alpha1.CatalogSourceList

	// OutdatedCRDs are those of OLM's that lack a version which Davit uses.
	OutdatedCRDs []string
	// ImageRules name the mirrors and policies that a direct pull would pass by.
	ImageRules []string
	// ClusterVersions are OpenShift's.
	ClusterVersions []unstructured.Unstructured

	grants []grant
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
func Look(c *live.Client) (*Survey, error) {
	s := &Survey{Controllers: map[string]*appsv1.Deployment{}}
	if err := s.findOLM(c); err != nil {
		return nil, err
	}
	if err := s.readOperators(c); err != nil {
		return nil, err
	}
	for _, wanted := range deploy.CRDs() {
		served := &extensionsv1.CustomResourceDefinition{}
		if err := c.Get("", wanted.Name, served); client.IgnoreNotFound(err) != nil {
			return nil, err
		}
		if stored, _ := apihelpers.GetCRDStorageVersion(wanted); !apihelpers.HasServedCRDVersion(served, stored) {
			s.OutdatedCRDs = append(s.OutdatedCRDs, wanted.Name)
		}
	}
	for kind, field := range imageRules {
		rules, err := listIfServed(c, kind)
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
	if s.grants, err = readGrants(c); err != nil {
		return nil, err
	}
	s.ClusterVersions, err = listIfServed(c, schema.GroupVersionKind{Group: "config.openshift.io", Version: "v1", Kind: "ClusterVersion"})
	return s, err
}

func listIfServed(c *live.Client, kind schema.GroupVersionKind) ([]unstructured.Unstructured, error) {
	list := &unstructured.UnstructuredList{}
	list.SetGroupVersionKind(kind.GroupVersion().WithKind(kind.Kind + "List"))
	if err := c.List(list, metav1.NamespaceAll, ""); !meta.IsNoMatchError(err) {
		return list.Items, client.IgnoreNotFound(err)
	}
	return nil, nil
}

func (s *Survey) findOLM(c *live.Client) error {
	var deployments appsv1.DeploymentList
	if err := c.List(&deployments, metav1.NamespaceAll, naming.OLMControllers); err != nil {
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

func (s *Survey) readOperators(c *live.Client) (err error) {
	s.Cluster, err = c.Read(metav1.NamespaceAll)
	err = cmp.Or(err, s.Unreadable())
	s.PackageServer = nil
	if at := slices.IndexFunc(s.CSVs, func(csv kube.CSV) bool { return csv.Namespace == s.Namespace && csv.Name == naming.PackageServer }); at >= 0 {
		s.PackageServer, s.CSVs = s.CSVs[at].DeepCopy(), slices.Delete(s.CSVs, at, at+1)
	}
	s.Subscriptions = slices.DeleteFunc(s.Subscriptions, func(subscription v1alpha1.Subscription) bool { return subscription.Spec == nil })
	return cmp.Or(err, c.List(&s.Catalogs, metav1.NamespaceAll, ""))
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

// globalNamespace is that of OLM's global catalogs. The variable outranks the flag.
func (s *Survey) globalNamespace() string {
	for _, variable := range s.Controllers[naming.CatalogProgram].Spec.Template.Spec.Containers[0].Env {
		if variable.Name == "GLOBAL_CATALOG_NAMESPACE" && variable.Value != "" {
			return variable.Value
		}
	}
	return s.flag(naming.CatalogProgram, "namespace")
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
