package api_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/image"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/settings"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

var (
	soakFor  = flag.Duration("soak", 6*time.Second, "how long the soak test goes on")
	soakSeed = flag.Uint64("soak-seed", 1, "the seed of the soak test's choices")
)

// tenant is one operator's namespace in the soak.
type tenant struct {
	*T
	releases   []publish.Files
	published  int
	headRuns   bool
	subscribed bool
	widgets    []*unstructured.Unstructured
}

// publishNext makes one release in five never run.
func (t *tenant) publishNext(random *rand.Rand) { t.publish(random.IntN(5) > 0) }

// publish keeps the last few releases, each of which covers all before it.
func (t *tenant) publish(runs bool) {
	t.published, t.headRuns = t.published+1, runs
	version := fmt.Sprintf("1.%d.0", t.published)
	options := []Option{Owns(t.CRD()), Permits(Rule("pods")), ClusterPermits(Rule("nodes")), Replaces(name(t.T, fmt.Sprintf("1.%d.0", t.published-1))), func(csv *CSV) {
		csv.Annotations = map[string]string{"olm.skipRange": "<" + version}
	}}
	if !runs {
		options = append(options, fails)
	}
	t.releases = append(t.releases[max(0, len(t.releases)-2):], t.Bundle(t.CSV(version, options...), t.CRD(), clusterRole(t.NS), configMap("shipped", nil)))
	t.Publish(t.releases...)
}

func (t *tenant) act(random *rand.Rand) {
	remove := func(object client.Object) { t.Must(client.IgnoreNotFound(t.Client.Delete(t.Ctx, object))) }
	switch choice := random.IntN(10); {
	case !t.subscribed && !t.Exists(t.Subscription(t.NS)):
		t.Subscribe(t.NS, settings.OnFailure, settings.Rollback, settings.OnDelete, settings.Uninstall)
		t.subscribed = true
	case choice < 4:
		t.publishNext(random)
	case choice < 6:
		// Its CRD may not be there yet.
		if widget := t.Widget("v1", fmt.Sprint("w", len(t.widgets)), "red"); t.Client.Create(t.Ctx, widget) == nil {
			t.widgets = append(t.widgets, widget)
		}
	case choice < 8:
		remove([]client.Object{app(t.T), clusterRole(t.NS), &corev1.ConfigMap{ObjectMeta: t.Meta("shipped")}}[random.IntN(3)])
	case choice < 9:
		t.Must(t.Client.DeleteAllOf(t.Ctx, []client.Object{&olm.InstallPlan{}, &CSV{}, &rbacv1.Role{}}[random.IntN(3)], client.InNamespace(t.NS)))
	default:
		remove(t.Subscription(t.NS))
		t.subscribed = false
	}
}

// settled checks that the operator runs, or that there is a cause that Davit cannot cure, and that nothing is there twice or left over.
func (t *tenant) settled(g Gomega) {
	csvs, subscription := originals(t.T), t.Subscription(t.NS)
	if t.subscribed {
		ready, current := settings.Readiness(Get(t.T, subscription))
		g.Expect(current).To(BeTrue())
		g.Expect(ready.Reason).To(BeElementOf(settings.Running, settings.OperatorNotRunning), ready.Message)
		if ready.Reason != settings.Running {
			g.Expect(ready.Message).To(ContainSubstring("progress deadline"))
			// Releases that all failed stay until one has run, since there is none to go back to.
			givenUp := t.Names(&olm.ClusterServiceVersionList{}, client.InNamespace(t.NS), client.HasLabels{naming.GivenUpFor})
			if len(givenUp) > 0 && !t.headRuns && subscription.Status.GetCondition(settings.RollbackAvailable).Status != corev1.ConditionTrue {
				t.publish(true)
			}
		}
		g.Expect(csvs).To(ConsistOf(subscription.Status.InstalledCSV), ready.Message)
	} else {
		g.Expect(t.Exists(subscription)).To(BeFalse())
		g.Expect(csvs).To(BeEmpty())
	}
	each := len(csvs)
	count := func(list client.ObjectList, options ...client.ListOption) int { return len(t.Names(list, options...)) }
	here, owned := client.InNamespace(t.NS), client.MatchingLabels{naming.OwnerKind: naming.CSVKind, naming.OwnerNamespace: t.NS}
	var records int
	for _, stored := range List(t.T, &corev1.ConfigMapList{}, client.InNamespace("olm")).Items {
		if strings.Contains(stored.Data["record.json"], t.NS) {
			records++
		}
	}
	g.Expect(map[string]int{
		"Deployments": count(&appsv1.DeploymentList{}, here), "ConfigMaps": count(&corev1.ConfigMapList{}, here), "records": records,
		"Roles": count(&rbacv1.RoleList{}, here, client.HasLabels{naming.PermissionsHash}), "ClusterRoles": count(&rbacv1.ClusterRoleList{}, owned),
		"ClusterRoleBindings": count(&rbacv1.ClusterRoleBindingList{}, owned), "shipped ClusterRoles": count(&rbacv1.ClusterRoleList{}, client.MatchingFields{"metadata.name": t.NS}),
	}).To(HaveEach(each), "in %s, with %s", t.NS, csvs)
	g.Expect(len(plans(t.T))).To(BeNumerically("<=", 5))
}

func usage() (heapMiB float64, goroutines int) {
	var memory runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&memory)
	return float64(memory.HeapAlloc) / (1 << 20), runtime.NumGoroutine()
}

func TestASoakOfChangesAndFaultsLosesAndLeavesNothing(test *testing.T) {
	t := alone(test)
	t.SetDefaultEventuallyTimeout(3 * time.Minute)
	random := rand.New(rand.NewPCG(*soakSeed, 0))
	var dead, registryHangs atomic.Bool
	var registryDownUntil atomic.Int64
	options := throughGateway(t, plane.Davit, func(*http.Request, []byte) bool { return !dead.Load() })
	registry := relay(t, "http://"+string(plane.Registry), nil, func(*http.Request, []byte) bool {
		left := time.Until(time.Unix(0, registryDownUntil.Load()))
		if left > 0 && registryHangs.Load() {
			time.Sleep(left)
		}
		return left <= 0
	}).Listener.Addr().String()
	options.Registries = image.Registries{Mirrors: map[string]string{"*": registry}, PlainHTTP: []string{registry}}
	restartDavit(t, options)

	var tenants []*tenant
	for range 5 {
		in := &tenant{T: t.In(t.Namespace(nil))}
		in.Group(in.NS)
		in.publishNext(random)
		in.Create(NewSource(in.Meta("catalog"), in.CatalogImage()))
		tenants = append(tenants, in)
	}
	breakRegistry := func(hangs bool) func() {
		return func() {
			registryHangs.Store(hangs)
			registryDownUntil.Store(time.Now().Add(min(*soakFor/4, 15*time.Second)).UnixNano())
		}
	}
	// Davit writes there meanwhile, and makes the directory only when it has something to keep.
	wipe := func() {
		if err := os.Rename(options.CacheDir, filepath.Join(t.TempDir(), "wiped")); !os.IsNotExist(err) {
			t.Must(err)
		}
	}
	faults := []func(){breakRegistry(false), breakRegistry(true), wipe, func() { t.Must(plane.RestartAPIServer()) }}
	// Cut off first, it can neither finish a write nor give up its lease.
	kill := func() {
		dead.Store(true)
		stopDavit()
		dead.Store(false)
		startDavit(options)
	}
	// Each half has each fault, and only the first has kills, so that a leak has time to show.
	var heap [2]float64
	var goroutines [2]int
	for half, faults := range [][]func(){append(faults, kill), faults} {
		gap := min(*soakFor/2/time.Duration(len(faults)), 20*time.Second)
		for round, end := 0, time.Now().Add(*soakFor/2); time.Now().Before(end) || round < len(faults) && half == 0; round++ {
			for next := time.Now().Add(gap); time.Now().Before(next); time.Sleep(time.Duration(random.Int64N(int64(gap / 10)))) {
				tenants[random.IntN(len(tenants))].act(random)
			}
			faults[round%len(faults)]()
		}
		for _, in := range tenants {
			t.Eventually(in.settled).WithPolling(500 * time.Millisecond).Should(Succeed())
		}
		heap[half], goroutines[half] = usage()
	}
	var widgets, releases int
	for _, in := range tenants {
		for _, widget := range in.widgets {
			t.Expect(Get(t, widget.DeepCopy()).GetUID()).To(Equal(widget.GetUID()))
		}
		widgets, releases = widgets+len(in.widgets), releases+in.published
	}
	t.Logf("%d releases, %d custom resources; at half time and at the end: heap %.0f MiB, goroutines %d", releases, widgets, heap, goroutines)
	t.Expect(heap[1]).To(BeNumerically("<", heap[0]*1.25+20))
	t.Expect(goroutines[1]).To(BeNumerically("<", goroutines[0]+100))
}
