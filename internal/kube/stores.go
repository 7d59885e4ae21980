package kube

import (
	"context"
	"fmt"
	"sync"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	operatorsv2 "github.com/operator-framework/api/pkg/operators/v2"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/tools/cache"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	"k8s.io/utils/lru"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
)

const managedOnly = naming.Managed + "=true"

// watchForServing prepares the stores that every replica needs: for catalogs, metrics and the election.
func (c *Cluster) watchForServing() {
	c.Catalogs = newStore(c, &v1alpha1.CatalogSource{}, selection{})
	c.Subscriptions = newStore(c, &v1alpha1.Subscription{}, selection{indexes: subscriptionIndexes})
	c.Plans = newStore(c, &v1alpha1.InstallPlan{}, selection{indexes: planIndexes})
	c.CSVs = newStore(c, &v1alpha1.ClusterServiceVersion{}, selection{labels: "!" + naming.CopiedFrom, indexes: csvIndexes})
	c.ClusterRoles = newStore(c, &rbacv1.ClusterRole{}, selection{indexes: clusterRoleIndexes})
	c.ClusterRoleBindings = newStore(c, &rbacv1.ClusterRoleBinding{}, selection{indexes: bindingIndexes})
	c.APIServices = newStore(c, &registrationv1.APIService{}, selection{})
	c.Deployments = newStore(c, &appsv1.Deployment{}, selection{labels: managedOnly})
	c.Services = newStore(c, &corev1.Service{}, selection{labels: managedOnly})
	c.Certificates = newStore(c, &corev1.Secret{}, selection{labels: managedOnly, fields: "type=" + string(corev1.SecretTypeTLS), matches: isCertificate})
	c.Leases = newStore(c, &coordinationv1.Lease{}, selection{namespace: c.Namespace, fields: "metadata.name=" + LeaseName})
	related := selection{keep: func(o client.Object) bool {
		return len(naming.ComponentLabels(o))+len(naming.OwnersOf(o)) > 0 || o.GetNamespace() == c.Namespace && o.GetLabels()[RecordLabel] != ""
	}}
	c.Secrets = newStore(c, metadataOf(corev1.SchemeGroupVersion.WithKind("Secret")), related)
	c.ConfigMaps = newStore(c, metadataOf(corev1.SchemeGroupVersion.WithKind("ConfigMap")), related)
	// Nothing is written to these, and the lookups by kind must not find them.
	c.OLMDeployments = buildStore(c, &appsv1.Deployment{}, selection{labels: naming.OLMControllers})
	c.OLMPods = buildStore(c, &corev1.Pod{}, selection{labels: naming.OLMControllers})
	c.FrontProxy = buildStore(c, &corev1.ConfigMap{}, selection{namespace: metav1.NamespaceSystem, fields: "metadata.name=extension-apiserver-authentication"})
	c.all = append(c.all, c.OLMDeployments.Untyped(), c.OLMPods.Untyped(), c.FrontProxy.Untyped())
	c.serving = len(c.all)
}

// watchForManaging prepares the stores that stay empty until this replica first manages the cluster.
func (c *Cluster) watchForManaging() {
	c.Copies = newStore(c, metadataOf(CSVKind), selection{labels: naming.CopiedFrom, indexes: copyIndexes, trim: trimCopy})
	c.Groups = newStore(c, &operatorsv1.OperatorGroup{}, selection{indexes: groupIndexes})
	c.Operators = newStore(c, &operatorsv1.Operator{}, selection{indexes: operatorIndexes})
	c.Configs = newStore(c, &operatorsv1.OLMConfig{}, selection{})
	c.Conditions = newStore(c, &operatorsv2.OperatorCondition{}, selection{})
	c.Namespaces = newStore(c, &corev1.Namespace{}, selection{})
	c.ServiceAccounts = newStore(c, &corev1.ServiceAccount{}, selection{})
	c.Roles = newStore(c, &rbacv1.Role{}, selection{})
	c.RoleBindings = newStore(c, &rbacv1.RoleBinding{}, selection{indexes: bindingIndexes})
	c.Validating = newStore(c, &admissionv1.ValidatingWebhookConfiguration{}, selection{labels: managedOnly})
	c.Mutating = newStore(c, &admissionv1.MutatingWebhookConfiguration{}, selection{labels: managedOnly})
	c.Records = newStore(c, &corev1.ConfigMap{}, selection{namespace: c.Namespace, labels: RecordLabel})
	c.OwnEndpoints = newStore(c, &discoveryv1.EndpointSlice{}, selection{namespace: c.Namespace, labels: discoveryv1.LabelServiceName + "=" + OwnService})
	c.CatalogEndpoints = newStore(c, &discoveryv1.EndpointSlice{}, selection{labels: discoveryv1.LabelManagedBy + "=davit.dev"})
	c.CRDs = newStore(c, metadataOf(CRDKind), selection{})
	c.CRDs.OnChange(func(before, after *Metadata) {
		if after == nil {
			c.crds.Delete(before.Name)
		}
	})
}

// origins holds the maps that an operator's copies share.
var origins = lru.New(1024)

// trimCopy keeps only where a copied CSV comes from, since there is one for each operator in each namespace.
func trimCopy(copied client.Object) {
	only := func(key string, all map[string]string) map[string]string {
		shared, known := origins.Get([2]string{key, all[key]})
		if !known {
			shared = map[string]string{key: all[key]}
			origins.Add([2]string{key, all[key]}, shared)
		}
		return shared.(map[string]string)
	}
	copied.SetLabels(only(naming.CopiedFrom, copied.GetLabels()))
	copied.SetAnnotations(only(operatorsv1.OperatorGroupNamespaceAnnotationKey, copied.GetAnnotations()))
}

func isCertificate(object client.Object) bool {
	switch secret := object.(type) {
	case *corev1.Secret:
		return secret.Type == corev1.SecretTypeTLS
	case *unstructured.Unstructured:
		return secret.Object["type"] == string(corev1.SecretTypeTLS)
	}
	return false
}

// Run starts the watches, which last as long as the context, and returns once the stores of every replica are full.
func (c *Cluster) Run(ctx context.Context) error {
	c.life = ctx
	c.filled = sync.OnceValue(func() error { return fill(ctx, c.all[c.serving:]) })
	return fill(ctx, c.all[:c.serving])
}

func fill(ctx context.Context, stores []AnyStore) error {
	var synced []cache.DoneChecker
	for _, store := range stores {
		go store.informer.RunWithContext(ctx)
		synced = append(synced, store.informer.HasSyncedChecker())
	}
	if !cache.WaitFor(ctx, "", synced...) {
		return fmt.Errorf("reading the cluster: %w", ctx.Err())
	}
	return nil
}

// replay reports every object as new, once all the stores are full.
func (c *Cluster) replay() {
	if c.filled() != nil {
		return
	}
	for _, store := range c.all {
		for _, object := range store.All() {
			store.report(nil, object)
		}
	}
}
