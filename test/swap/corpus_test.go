//go:build e2e

package swap_test

import (
	"flag"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/deploy"
	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
	. "davit.dev/davit/test/swap"
)

var realBundles = flag.Int("real-bundles", 0, "compare rights across a takeover of this many bundles of the corpus")

// quiet is how long rights must stay the same to count as settled. Neither manager says when it has written them all.
const quiet = 15 * time.Second

// The test leaves the cluster with Davit, so run it by itself.
func TestATakeoverOfRealBundlesChangesNobodysRights(test *testing.T) {
	if *realBundles == 0 {
		test.Skip("this needs -real-bundles, and OLM on a fresh cluster of its own")
	}
	t := begin(test)
	bundles := chooseBundles(t, *realBundles)
	bindUserRoles(t)
	installRealBundles(t, bundles)
	t.SetDefaultEventuallyTimeout(3 * time.Minute)
	for _, installed := range bundles {
		if kind := installed.shape(); kind == covered || kind == empty {
			provokePromotion(t.In(installed.Namespace), installed)
		}
		t.Logf("%s has %s; promoted: %t", installed.Package, installed.shape(), promoted(t, installed))
	}
	image := publishDavit(t)
	before := settledRights(t)

	_, code := Davit(t, takeover(t, image)...)
	t.Expect(code).To(BeZero())
	changes := sets.New(before.changesTo(othersRights(t))...)
	// A Deployment that comes back shows that Davit has reconciled its CSV.
	for _, installed := range bundles {
		name := installed.csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs[0].Name
		t.Returns(&appsv1.Deployment{ObjectMeta: t.In(installed.Namespace).Meta(name)})
	}
	changes.Insert(before.changesTo(settledRights(t))...)
	t.Logf("compared the rights of %d pairs of subject and namespace", len(before))
	if len(changes) > 0 {
		t.Errorf("the takeover changed rights:\n%s", strings.Join(sets.List(changes), "\n"))
	}

	// What OLM granted lasts no longer than its CSV.
	for _, installed := range bundles {
		in := t.In(installed.Namespace)
		t.Delete(&olm.Subscription{ObjectMeta: in.Meta(installed.Package)})
		t.Delete(&CSV{ObjectMeta: in.Meta(installed.csv.Name)})
	}
	for _, installed := range bundles {
		t.Eventually(func() []string { return clusterBindings(t, installed) }).Should(BeEmpty(), installed.Package)
	}
}

// bindUserRoles gives three accounts the roles that an operator's APIs are aggregated to, so that those are compared.
func bindUserRoles(t *T) {
	for _, role := range []string{"admin", "edit", "view"} {
		t.Create(&rbacv1.RoleBinding{
			ObjectMeta: t.Meta(role),
			RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: role},
			Subjects:   []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: t.NS, Name: role}},
		})
	}
}

// installRealBundles has OLM install each bundle for all namespaces, from a namespace of its own.
func installRealBundles(t *T, bundles []realBundle) {
	createRequiredCRDs(t, bundles)
	source := Source(First)
	source.Name, source.Spec.Image = "corpus", "registry.example/corpus/catalog:1"
	publishCatalog(t, source.Spec.Image, bundles)
	t.Create(source)
	// OLM backs off from a Subscription whose catalog does not answer yet.
	t.Until(source, func(g Gomega) {
		g.Expect(source.Status.GRPCConnectionState).To(HaveField("LastObservedState", "READY"))
	})
	for _, chosen := range bundles {
		t.Create(&corev1.Namespace{ObjectMeta: Named(chosen.Namespace)})
		t.In(chosen.Namespace).Group()
		subscription := Subscription(chosen.Package)
		subscription.Namespace, subscription.Spec.CatalogSource = chosen.Namespace, source.Name
		t.Create(subscription)
	}
	for _, chosen := range bundles {
		in := t.In(chosen.Namespace)
		in.Plan(&olm.Subscription{ObjectMeta: in.Meta(chosen.Package)}, olm.InstallPlanPhaseComplete)
		// The pods' images are absent, so an install gets no further.
		t.Reaches(&CSV{ObjectMeta: in.Meta(chosen.csv.Name)}, olm.CSVPhaseInstalling)
	}
}

// createRequiredCRDs stands in for the monitoring stack, and for the operators that the bundles depend on.
func createRequiredCRDs(t *T, bundles []realBundle) {
	for _, kind := range []string{"ServiceMonitor", "PrometheusRule", "PodMonitor"} {
		t.Create(OpenCRD("monitoring.coreos.com", kind, strings.ToLower(kind)+"s", extensionsv1.NamespaceScoped))
	}
	for _, chosen := range bundles {
		if chosen.Phase != olm.CSVPhasePending {
			continue
		}
		for _, required := range chosen.csv.Spec.CustomResourceDefinitions.Required {
			plural, group, _ := strings.Cut(required.Name, ".")
			crd := OpenCRD(group, required.Kind, plural, extensionsv1.NamespaceScoped)
			crd.Spec.Versions[0].Name = required.Version
			t.Create(crd)
		}
	}
}

// othersRights are everyone's but Davit's, whose account a takeover makes.
func othersRights(t *T) rights {
	all := readRights(t)
	maps.DeleteFunc(all, func(key holder, _ []rbacv1.PolicyRule) bool {
		return key.subject == account("olm", deploy.Name)
	})
	return all
}

func settledRights(t *T) rights {
	last, since := othersRights(t), time.Now()
	t.Eventually(func() time.Duration {
		now := othersRights(t)
		if len(last.changesTo(now)) > 0 {
			last, since = now, time.Now()
		}
		return time.Since(since)
	}).WithPolling(3*time.Second).Should(BeNumerically(">", quiet), "rights keep changing")
	return last
}

// provokePromotion has OLM promote roles that do not need it. OLM does so whenever it sees a CSV without the plan's
// ClusterRoleBindings. During an install that is a race, so this takes them away until OLM has looked.
func provokePromotion(t *T, installed realBundle) {
	if promoted(t, installed) {
		return
	}
	plan := t.Plan(&olm.Subscription{ObjectMeta: t.Meta(installed.Package)}, olm.InstallPlanPhaseComplete)
	var removed []client.Object
	for _, step := range plan.Status.Plan {
		if step.Resource.Kind != "ClusterRoleBinding" {
			continue
		}
		binding := Get(t, &rbacv1.ClusterRoleBinding{ObjectMeta: Named(step.Resource.Name)})
		t.Delete(binding)
		binding.UID, binding.ResourceVersion = "", ""
		removed = append(removed, binding)
	}
	t.Eventually(func() bool { return promoted(t, installed) }).Should(BeTrue(), installed.Package)
	t.Create(removed...)
	t.Reaches(&CSV{ObjectMeta: t.Meta(installed.csv.Name)}, olm.CSVPhaseInstalling)
}

// promoted reports whether one of the CSV's RoleBindings has a ClusterRoleBinding of the same name.
func promoted(t *T, installed realBundle) bool {
	local := t.Names(&rbacv1.RoleBindingList{}, client.InNamespace(installed.Namespace))
	return slices.ContainsFunc(clusterBindings(t, installed), sets.New(local...).Has)
}

// clusterBindings names the ClusterRoleBindings that are labelled as the CSV's.
func clusterBindings(t *T, installed realBundle) []string {
	return t.Names(&rbacv1.ClusterRoleBindingList{}, client.MatchingLabels{naming.OwnerName: installed.csv.Name})
}
