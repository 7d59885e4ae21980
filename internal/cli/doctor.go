package cli

import (
	"cmp"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/live"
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
	var checkup explain.Checkup
	if namespace == metav1.NamespaceAll {
		// The parts come first, so that one whose CSV is made meanwhile does not pass for an orphan.
		if err := cmp.Or(c.readParts(&checkup), c.cluster.List(&checkup.OLM, namespace, naming.OLMControllers)); err != nil {
			return nil, err
		}
	}
	cluster, err := c.cluster.Read(namespace)
	if err := cmp.Or(err, c.cluster.List(&checkup.Catalogs, namespace, "")); err != nil {
		return nil, err
	}
	if checkup.LeftBehind, err = c.leftBehind(namespace); err != nil {
		return nil, err
	}
	// The records come after the CSVs, for the same reason.
	if namespace == metav1.NamespaceAll {
		checkup.Recorded, err = c.recorded()
	}
	_ = live.Each(cluster.Operators(), func(_ int, o *explain.Operator) error {
		c.cluster.LookAtPods(o)
		return nil
	})
	if _, checkup.Silent = c.cluster.Offers(c.namespace, "-"); apierrors.IsForbidden(checkup.Silent) {
		checkup.Silent = nil
	}
	return cluster.Examine(checkup), err
}

// leftBehind lists the edited ConfigMaps and Secrets that no release ships any more, as far as the user may see them.
func (c *command) leftBehind(namespace string) (found []metav1.PartialObjectMetadata, _ error) {
	for _, kind := range []string{"ConfigMap", "Secret"} {
		list := &metav1.PartialObjectMetadataList{}
		list.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind(kind + "List"))
		if err := c.cluster.List(list, namespace, install.LeftBehind); err != nil && !apierrors.IsForbidden(err) {
			return nil, err
		}
		for _, object := range list.Items {
			object.Kind = kind
			found = append(found, object)
		}
	}
	return found, nil
}

func (c *command) recorded() (sets.Set[types.UID], error) {
	var stored corev1.ConfigMapList
	if err := c.cluster.List(&stored, metav1.NamespaceAll, kube.RecordLabel+"=install"); apierrors.IsForbidden(err) {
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

func (c *command) readParts(checkup *explain.Checkup) error {
	owned := naming.OwnerKind + "=" + naming.CSVKind
	type query struct {
		kind     schema.GroupVersionKind
		selector string
	}
	queries := []query{
		{admissionv1.SchemeGroupVersion.WithKind("ValidatingWebhookConfiguration"), owned},
		{admissionv1.SchemeGroupVersion.WithKind("MutatingWebhookConfiguration"), owned},
		{registrationv1.SchemeGroupVersion.WithKind("APIService"), owned},
		{rbacv1.SchemeGroupVersion.WithKind("ClusterRole"), owned},
		{rbacv1.SchemeGroupVersion.WithKind("ClusterRoleBinding"), owned},
		{kube.CRDKind, ""},
		{kube.CSVKind, naming.CopiedFrom},
	}
	found := make([][]metav1.PartialObjectMetadata, len(queries))
	err := live.Each(queries, func(i int, q query) (err error) {
		found[i], err = c.cluster.ListMetadata(q.kind, q.selector)
		return err
	})
	checkup.Parts = slices.Concat(found...)
	return err
}
