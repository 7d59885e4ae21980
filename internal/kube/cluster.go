package kube

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	operatorsv2 "github.com/operator-framework/api/pkg/operators/v2"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/discovery"
	clientscheme "k8s.io/client-go/kubernetes/scheme"
	authorizationv1 "k8s.io/client-go/kubernetes/typed/authorization/v1"
	typedcoordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"davit.dev/davit/internal/naming"
)

// Scheme knows every type that Davit reads or writes.
var Scheme = runtime.NewScheme()

func init() {
	builder := runtime.NewSchemeBuilder(clientscheme.AddToScheme, extensionsv1.AddToScheme, registrationv1.AddToScheme,
		v1alpha1.AddToScheme, operatorsv1.AddToScheme, operatorsv2.AddToScheme)
	utilruntime.Must(builder.AddToScheme(Scheme))
}

// Kinds of which the metadata alone is watched, or that have no Go type here.
var (
	CRDKind   = extensionsv1.SchemeGroupVersion.WithKind("CustomResourceDefinition")
	CSVKind   = v1alpha1.SchemeGroupVersion.WithKind(naming.CSVKind)
	proxyKind = schema.GroupVersionKind{Group: "config.openshift.io", Version: "v1", Kind: "Proxy"}
)

// Objects in Davit's namespace: the Service of its pods, the Secret of their certificate, and their leader's lease.
const (
	OwnService     = "davit-packages"
	OwnCertificate = OwnService + "-cert"
	LeaseName      = "davit"
)

// RecordLabel marks the ConfigMaps and Secrets in Davit's namespace that record installs.
const RecordLabel = "davit.dev/record"

// Cluster holds the watched objects, and writes so that they are current when the write returns.
type Cluster struct {
	// Namespace is Davit's own.
	Namespace string
	// Reader reads from the API server, not from the stores.
	Reader  client.Reader
	Reviews authorizationv1.AuthorizationV1Interface
	*Discovery
	*Events
	// Leading is on while this replica holds the lease, and Managing too unless Davit is StandingBy for OLM.
	Leading, Managing Duty
	StandingBy        atomic.Bool

	Catalogs      *Store[*v1alpha1.CatalogSource]
	Subscriptions *Store[*v1alpha1.Subscription]
	Plans         *Store[*v1alpha1.InstallPlan]
	// CSVs holds those without the label of a copy. Originals and Original leave out other copies too.
	CSVs       *Store[*v1alpha1.ClusterServiceVersion]
	Copies     *Store[*Metadata]
	Groups     *Store[*operatorsv1.OperatorGroup]
	Operators  *Store[*operatorsv1.Operator]
	Configs    *Store[*operatorsv1.OLMConfig]
	Conditions *Store[*operatorsv2.OperatorCondition]

	Namespaces          *Store[*corev1.Namespace]
	ServiceAccounts     *Store[*corev1.ServiceAccount]
	Roles               *Store[*rbacv1.Role]
	RoleBindings        *Store[*rbacv1.RoleBinding]
	ClusterRoles        *Store[*rbacv1.ClusterRole]
	ClusterRoleBindings *Store[*rbacv1.ClusterRoleBinding]
	CRDs                *Store[*Metadata]
	APIServices         *Store[*registrationv1.APIService]
	// These hold only what is labelled olm.managed.
	Deployments  *Store[*appsv1.Deployment]
	Services     *Store[*corev1.Service]
	Certificates *Store[*corev1.Secret]
	Validating   *Store[*admissionv1.ValidatingWebhookConfiguration]
	Mutating     *Store[*admissionv1.MutatingWebhookConfiguration]
	// These hold only what is owned by a CSV, or is part of an Operator or of a record.
	Secrets, ConfigMaps *Store[*Metadata]
	Records             *Store[*corev1.ConfigMap]
	// OwnEndpoints are those of Davit's pods, and CatalogEndpoints lead catalogs' Services to them.
	OwnEndpoints, CatalogEndpoints *Store[*discoveryv1.EndpointSlice]
	Leases                         *Store[*coordinationv1.Lease]
	// FrontProxy holds the ConfigMap that says how the API server identifies itself to aggregated APIs.
	FrontProxy *Store[*corev1.ConfigMap]
	// These hold what has the labels of OLM's controllers.
	OLMDeployments *Store[*appsv1.Deployment]
	OLMPods        *Store[*corev1.Pod]
	// Proxies is nil on a cluster without OpenShift's Proxy API.
	Proxies *Store[*unstructured.Unstructured]

	config *rest.Config
	core   typedcorev1.CoreV1Interface
	client client.WithWatch
	writer rest.Interface
	// all begins with the serving stores, and filled starts and awaits the others.
	all     []AnyStore
	serving int
	filled  func() error
	stores  map[schema.GroupKind][]AnyStore
	loops   []*Loop
	turns   turns
	crds    sync.Map
	// life lasts as long as the watches.
	life context.Context
	// later maps a kind to its laterWatch.
	later sync.Map
	onAny []func(schema.GroupKind, client.Object)
}

// Connect prepares the stores. Run fills them.
func Connect(ctx context.Context, config *rest.Config, namespace string) (*Cluster, error) {
	config = rest.CopyConfig(config)
	config.QPS = -1 // The API server's priority and fairness paces its clients.
	config.UserAgent = FieldManager
	config.WarningHandlerWithContext = warningCollector{}
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return impersonator{next} })
	direct, err := client.NewWithWatch(config, client.Options{Scheme: Scheme})
	if err != nil {
		return nil, err
	}
	// The configuration has proved sound. A whole clientset would link a client for every API group.
	core := typedcorev1.NewForConfigOrDie(config)
	writer, err := rest.UnversionedRESTClientFor(metadata.ConfigFor(config))
	if err != nil {
		return nil, err
	}
	c := &Cluster{
		Namespace: namespace, Reader: direct, Reviews: authorizationv1.NewForConfigOrDie(config), client: direct, config: config, core: core, writer: writer,
		stores: map[schema.GroupKind][]AnyStore{}, turns: turns{lines: map[string][]ticket{}},
		Discovery: &Discovery{client: discovery.NewDiscoveryClientForConfigOrDie(config)}, Events: newEvents(ctx, core),
	}
	if served, err := c.Serves(ctx, CSVKind); err != nil {
		return nil, fmt.Errorf("reaching the cluster: %w", err)
	} else if !served {
		return nil, errors.New("the cluster lacks Davit's CRDs; apply the output of 'davit manifests' first")
	}
	c.watchForServing()
	c.watchForManaging()
	c.Managing.OnBegin(c.replay)
	proxied, err := c.Serves(ctx, proxyKind)
	if proxied {
		c.Proxies = newStore(c, Empty(proxyKind), selection{})
	}
	return c, err
}

// Lock is the lease, for an elector.
func (c *Cluster) Lock(identity string) resourcelock.Interface {
	return &resourcelock.LeaseLock{
		LeaseMeta: metav1.ObjectMeta{Namespace: c.Namespace, Name: LeaseName}, Client: typedcoordinationv1.NewForConfigOrDie(c.config), LockConfig: resourcelock.ResourceLockConfig{Identity: identity},
	}
}

// KindOf returns the kind of an object whose type is in the Scheme, or that names its kind.
func (c *Cluster) KindOf(object runtime.Object) schema.GroupVersionKind {
	kind, err := apiutil.GVKForObject(object, Scheme)
	utilruntime.Must(err)
	return kind
}

// Cached returns the whole of an object if a store has it, else nil.
func (c *Cluster) Cached(like client.Object) client.Object {
	for _, store := range c.stores[c.KindOf(like).GroupKind()] {
		cached := store.Get(like.GetNamespace(), like.GetName())
		if _, partial := cached.(*Metadata); cached != nil && !partial {
			return cached
		}
	}
	return nil
}

// Namespaced reports whether objects of a kind have a namespace.
func (c *Cluster) Namespaced(object runtime.Object) (bool, error) {
	return c.client.IsObjectNamespaced(object)
}

// Closing reports whether a namespace is being deleted.
func (c *Cluster) Closing(namespace string) bool {
	found := c.Namespaces.Get("", namespace)
	return found != nil && found.DeletionTimestamp != nil
}

// MayExist is false for an object that a store would have if it existed.
func (c *Cluster) MayExist(like client.Object) bool {
	switch kind := c.KindOf(like); {
	case kind == CRDKind:
		return c.CRDs.Get("", like.GetName()) != nil
	case kind.Group == rbacv1.GroupName, kind.Kind == rbacv1.ServiceAccountKind, kind.Group == registrationv1.GroupName:
		return c.Cached(like) != nil
	}
	return true
}
