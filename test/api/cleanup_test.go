package api_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
)

// publishEverything offers an all-namespaces operator that has each sort of object outside its namespace.
func publishEverything(t *T) {
	t.Helper()
	t.Group()
	crd := t.CRD("v1", "v2")
	t.Catalog(t.Bundle(
		t.CSV("1.0.0", Owns(crd), Converts(crd), validates(t), Serves("api."+t.APIGroup(), "v1"), Permits(Rule("pods")), ClusterPermits(Rule("nodes"))),
		crd, clusterRole(t.NS), t.FromYAML(`{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: `+t.NS+`}, value: 1}`).Object))
}

// leftovers names the objects outside a namespace that mention it, but for CRDs' roles and, while it exists, its group's.
func leftovers(t *T) (found []string) {
	for _, list := range []client.ObjectList{
		List(t, &rbacv1.ClusterRoleList{}), List(t, &rbacv1.ClusterRoleBindingList{}), List(t, &schedulingv1.PriorityClassList{}),
		List(t, &admissionv1.ValidatingWebhookConfigurationList{}), List(t, &registrationv1.APIServiceList{}, client.HasLabels{naming.OwnerName}),
		List(t, &rbacv1.RoleBindingList{}, client.InNamespace("kube-system")), List(t, &corev1.ConfigMapList{}, client.InNamespace("olm")),
		List(t, &olm.ClusterServiceVersionList{}, client.MatchingLabels{naming.CopiedFrom: t.NS}),
	} {
		t.Must(meta.EachListItem(list, func(item runtime.Object) error {
			object := item.(client.Object)
			aggregated := slices.ContainsFunc([]string{"admin", "edit", "view", "gadgets-", "widgets."}, func(p string) bool { return strings.HasPrefix(object.GetName(), p) })
			ofLiveGroup := naming.OwnerOf(object).Kind == naming.GroupKind && (naming.OwnerOf(object).Namespace != t.NS || t.Exists(&corev1.Namespace{ObjectMeta: Named(t.NS)}))
			if !aggregated && !ofLiveGroup && strings.Contains(string(naming.JSON(object)), t.NS) && object.GetNamespace() != t.NS {
				found = append(found, fmt.Sprintf("%T %s", object, object.GetName()))
			}
			return nil
		}))
	}
	if crd := t.CRD(); t.Read(crd) == nil && crd.Spec.Conversion.Strategy != extensionsv1.NoneConverter {
		found = append(found, "conversion")
	}
	return found
}

// This runs before the parallel tests, whose namespaces would queue ahead of its own for deletion.
func TestDeletionAtAnyMomentOfAnInstallLeavesNothingBehind(test *testing.T) {
	for _, victim := range []string{"csv", "namespace"} {
		for _, moment := range []int{1, 4, 8, 13, 1000} {
			test.Run(fmt.Sprintf("%s after %d writes", victim, moment), func(test *testing.T) {
				t := begin(test)
				publishEverything(t)
				subscription, csv := t.Subscribe(t.NS), t.CSV("1.0.0")
				t.Eventually(func() bool {
					return len(writes(t)) >= moment+1 || t.Read(csv) == nil && csv.Status.Phase == olm.CSVPhaseSucceeded
				}).WithPolling(5 * time.Millisecond).Should(BeTrue())
				if victim == "csv" {
					t.Until(csv)
					t.Delete(csv, subscription)
					t.Gone(csv)
				} else {
					t.Delete(&corev1.Namespace{ObjectMeta: Named(t.NS)})
					t.Gone(&corev1.Namespace{ObjectMeta: Named(t.NS)})
				}
				t.Eventually(func() []string { return leftovers(t) }).Should(BeEmpty())
			})
		}
	}
}

// An operator that OLM installed, and whose bundle is nowhere to be had, may ship the same cluster-scoped objects as any other.
func TestAnAdoptedObjectGoesWithItsOperatorOnlyIfEveryOtherIsOnRecord(test *testing.T) {
	t := alone(test)
	asOLMLeftIt := func(t *T) *CSV {
		t.Group(t.NS)
		csv := t.CSV("1.0.0")
		csv.Annotations = map[string]string{naming.Properties: string(naming.JSON(bundle.PropertyList{Properties: bundle.CSVProperties(csv, t.NS)}))}
		t.Create(csv)
		return csv
	}
	uninstallLeaves := func(t *T) bool {
		role := clusterRole(t.NS)
		t.Catalog(t.Bundle(t.CSV("1.0.0"), role))
		role.Labels = map[string]string{naming.Managed: "true"}
		t.Create(role)
		csv, subscription := asOLMLeftIt(t), t.Subscribe(t.NS)
		t.Eventually(func() string {
			return string(naming.JSON(List(t, &corev1.ConfigMapList{}, client.InNamespace("olm"))))
		}).Should(ContainSubstring(string(csv.UID)))
		t.Delete(subscription, csv)
		t.Gone(csv)
		return t.Exists(role)
	}
	stranger := asOLMLeftIt(t)
	t.Succeeds(stranger.Name)
	t.Expect(uninstallLeaves(t.In(t.Namespace(nil)))).To(BeTrue())
	t.Delete(stranger)
	t.Gone(stranger)
	t.Expect(uninstallLeaves(t.In(t.Namespace(nil)))).To(BeFalse())
}

func TestWhatIsDeletedWhileDavitIsDownIsCleanedUpAndARestartWritesNothing(test *testing.T) {
	steady := alone(test)
	finalized, forced := steady.In(steady.Namespace(nil)), steady.In(steady.Namespace(nil))
	for _, t := range []*T{steady, finalized, forced} {
		publishEverything(t)
		t.Shows(t.Subscribe(t.NS), "Ready", "Running", "")
	}
	atRest(steady)
	stopDavit()
	own := func() []string {
		return slices.DeleteFunc(writes(steady), func(write string) bool {
			return strings.Contains(write, finalized.NS) || strings.Contains(write, forced.NS)
		})
	}
	before := own()
	func() {
		defer startDavit(plane.Davit)
		for _, t := range []*T{finalized, forced} {
			t.Delete(t.Subscription(t.NS), t.CSV("1.0.0"))
		}
		csv := forced.CSV("1.0.0")
		forced.Edit(csv, func() { csv.Finalizers = nil })
		// Only the finalizer knows which CRDs a CSV converted.
		forced.Delete(forced.CRD())
		forced.Must(forced.Client.Delete(forced.Ctx, &operatorsv1.OperatorGroup{ObjectMeta: forced.Meta("group")}))
	}()
	for _, t := range []*T{finalized, forced} {
		t.Eventually(func() []string { return leftovers(t) }).Should(BeEmpty())
	}
	forced.Eventually(groupRoles(forced)).Should(BeEmpty())
	steady.Eventually(scrape("/metrics")).Should(ContainSubstring(`csv_succeeded{name="` + name(steady, "1.0.0")))
	atRest(steady)
	steady.Expect(own()).To(Equal(before))
}
