package cli

import (
	"slices"
	"strings"
	"sync"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/record"
)

func doctorCommand() *cobra.Command {
	c := newCommand("doctor", "List everything in the cluster that is stuck or orphaned, with its remedy", cobra.NoArgs, "davit doctor", "davit doctor -n team-a")
	return c.onCluster(func([]string) error {
		ailments, err := c.examine(c.narrowed())
		if err != nil {
			return err
		}
		stuck := 0
		for _, ailment := range ailments {
			if ailment.Kind == explain.Stuck {
				stuck++
			}
		}
		err = c.print(ailments, func() {
			for _, ailment := range ailments {
				c.out.linef("%s: %s", strings.ToUpper(ailment.Kind), ailment.Subject)
				c.out.findings(ailment.Findings...)
			}
			if len(ailments) == 0 {
				c.out.linef("Nothing is stuck or orphaned.")
			}
		})
		if stuck > 0 {
			return exitf(exitNo, "%d stuck, %d orphaned", stuck, len(ailments)-stuck)
		}
		return err
	})
}

func (c *command) examine(namespace string) ([]explain.Ailment, error) {
	checkup := explain.Checkup{Workloads: map[*explain.Operator][]explain.Workload{}}
	var err error
	// The parts come first, so that one whose CSV is made meanwhile does not pass for an orphan.
	if namespace == metav1.NamespaceAll {
		if checkup.Parts, err = c.parts(); err != nil {
			return nil, err
		}
	}
	cluster, err := c.read(namespace)
	if err != nil {
		return nil, err
	}
	var catalogs v1alpha1.CatalogSourceList
	var controllers appsv1.DeploymentList
	var requests errgroup.Group
	var mutex sync.Mutex
	requests.SetLimit(parallelRequests)
	requests.Go(func() error { return c.client.List(c.ctx, &catalogs, client.InNamespace(namespace)) })
	if namespace == metav1.NamespaceAll {
		requests.Go(func() error { return c.client.List(c.ctx, &controllers, kube.Selector(naming.OLMControllers)) })
		requests.Go(func() (err error) { checkup.Recorded, err = c.recorded(); return err })
	}
	operators := cluster.Operators()
	for _, o := range operators {
		requests.Go(func() error {
			workloads := c.workloads(o)
			mutex.Lock()
			defer mutex.Unlock()
			checkup.Workloads[o] = workloads
			return nil
		})
	}
	if _, checkup.Silent = c.offered(c.namespace, "-"); apierrors.IsForbidden(checkup.Silent) {
		checkup.Silent = nil
	}
	err = requests.Wait()
	checkup.Catalogs, checkup.OLM = catalogs.Items, controllers.Items
	return cluster.Examine(operators, checkup), err
}

func (c *command) recorded() (sets.Set[types.UID], error) {
	var stored corev1.ConfigMapList
	if err := c.client.List(c.ctx, &stored, kube.Selector(kube.RecordLabel+"=install")); apierrors.IsForbidden(err) {
		c.progress.linef("Warning: you may not read Davit's records, so they are not checked.")
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	recorded := sets.New[types.UID]()
	for i := range stored.Items {
		if r, err := record.Parse(&stored.Items[i]); err == nil { // A damaged one is as good as none.
			recorded.Insert(r.UID)
		}
	}
	return recorded, nil
}

func (c *command) parts() ([]metav1.PartialObjectMetadata, error) {
	owned := naming.OwnerKind + "=" + naming.CSVKind
	kinds := []struct {
		kind     schema.GroupVersionKind
		selector string
	}{
		{admissionv1.SchemeGroupVersion.WithKind("ValidatingWebhookConfiguration"), owned},
		{admissionv1.SchemeGroupVersion.WithKind("MutatingWebhookConfiguration"), owned},
		{registrationv1.SchemeGroupVersion.WithKind("APIService"), owned},
		{rbacv1.SchemeGroupVersion.WithKind("ClusterRole"), owned},
		{rbacv1.SchemeGroupVersion.WithKind("ClusterRoleBinding"), owned},
		{kube.CRDKind, ""},
		{kube.CSVKind, naming.CopiedFrom},
	}
	found := make([][]metav1.PartialObjectMetadata, len(kinds))
	var requests errgroup.Group
	for i, wanted := range kinds {
		requests.Go(func() (err error) {
			found[i], err = c.listMetadata(wanted.kind, kube.Selector(wanted.selector))
			return err
		})
	}
	err := requests.Wait()
	return slices.Concat(found...), err
}
