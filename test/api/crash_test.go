package api_test

import (
	"flag"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	operatorsv2 "github.com/operator-framework/api/pkg/operators/v2"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/settings"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

var crashStride = flag.Int("crash-stride", 19, "stop Davit after every nth write")

// fuses let a number of writes through for each operator. Davit is then as good as dead for that one,
// so a single restart tries every point of a crash at once.
type fuses struct {
	sync.Mutex
	// left is negative for an operator that is not disturbed.
	left, written map[string]int
	blown         map[string]bool
}

func (f *fuses) admit(request *http.Request, body []byte) bool {
	if request.Method == http.MethodGet || request.URL.Query().Has("dryRun") || strings.Contains(request.URL.Path, "/events") {
		return true
	}
	f.Lock()
	defer f.Unlock()
	for namespace, left := range f.left {
		// A record's name is a hash, and it is deleted without a body.
		marks := []string{namespace, naming.FNV(namespace + "/" + namespace + ".v1.0.0"), naming.FNV(namespace + "/" + namespace + ".v2.0.0"), naming.FNV(namespace + "/" + namespace + ".v3.0.0")}
		if !slices.ContainsFunc(marks, func(mark string) bool { return strings.Contains(request.URL.Path+string(body), mark) }) {
			continue
		}
		if f.blown[namespace] = left == 0; left == 0 {
			return false
		}
		f.left[namespace]--
		f.written[namespace]++
	}
	return true
}

// changeable matches what differs between equal installs: hashes, UIDs and times.
var changeable = regexp.MustCompile(`[0-9a-zA-Z]{30,}|[0-9a-f-]{36}|\b[0-9a-f]{12,16}\b|\d{4}-\d\d-\d\dT[0-9:]+Z|install-[0-9a-f]{5}\b`)

// endStates describes, for each namespace, every object of Davit's making that mentions it.
func endStates(t *T, namespaces []string) map[string][]string {
	states := map[string][]string{}
	for _, list := range []client.ObjectList{
		&olm.SubscriptionList{}, &olm.InstallPlanList{}, &olm.ClusterServiceVersionList{}, &operatorsv1.OperatorGroupList{}, &operatorsv2.OperatorConditionList{},
		&appsv1.DeploymentList{}, &corev1.ServiceList{}, &corev1.SecretList{}, &corev1.ConfigMapList{}, &corev1.ServiceAccountList{}, &rbacv1.RoleList{}, &rbacv1.RoleBindingList{},
		&rbacv1.ClusterRoleList{}, &rbacv1.ClusterRoleBindingList{}, &admissionv1.ValidatingWebhookConfigurationList{}, &extensionsv1.CustomResourceDefinitionList{},
	} {
		t.Must(meta.EachListItem(List(t, list), func(item runtime.Object) error {
			object := item.(client.Object)
			if name := object.GetName(); name == "admin" || name == "edit" || name == "view" || name == "catalog" {
				return nil
			}
			content, err := render.Unstructured(object)
			delete(content.Object, "metadata")
			switch typed := object.(type) {
			case *corev1.Secret, *admissionv1.ValidatingWebhookConfiguration:
				content.Object = nil // Certificates.
			case *corev1.Service:
				content.Object = map[string]any{"ports": typed.Spec.Ports}
			case *appsv1.Deployment:
				content.Object["available"] = typed.Status.AvailableReplicas
			case *olm.InstallPlan:
				content.Object["phase"] = typed.Status.Phase
			case *CSV:
				content.Object["phase"] = typed.Status.Phase
			case *olm.Subscription:
				content.Object["status"] = []any{typed.Status.State, typed.Status.CurrentCSV, typed.Status.InstalledCSV, typed.Status.GetCondition(settings.Ready).Message}
			}
			var owners []string
			for _, owner := range object.GetOwnerReferences() {
				owners = append(owners, owner.Kind+"/"+owner.Name)
			}
			slices.Sort(owners)
			name := object.GetName()
			if prefix := object.GetGenerateName(); prefix != "" {
				name = prefix
			}
			line := fmt.Sprintf("%T %s/%s %s %s %s %s", object, object.GetNamespace(), name, owners, object.GetFinalizers(), object.GetLabels(), naming.JSON(content.Object))
			for _, namespace := range namespaces {
				if strings.Contains(line, namespace) {
					states[namespace] = append(states[namespace], changeable.ReplaceAllString(strings.ReplaceAll(line, namespace, "NS"), "*"))
				}
			}
			return err
		}))
	}
	return states
}

func TestACrashAfterAnyWriteEndsAsAnUndisturbedRunDoes(test *testing.T) {
	control := alone(test)
	control.SetDefaultEventuallyTimeout(3 * time.Minute)
	f := &fuses{left: map[string]int{}, written: map[string]int{}, blown: map[string]bool{}}
	options := throughGateway(control, plane.Davit, f.admit)
	restartDavit(control, options)
	const mostWrites = 90
	operators, namespaces := []*T{control}, []string{control.NS}
	for range (mostWrites + *crashStride - 1) / *crashStride {
		operators = append(operators, control.In(control.Namespace(nil)))
		namespaces = append(namespaces, operators[len(operators)-1].NS)
	}
	for _, t := range operators {
		release := func(version, replaces string, options ...Option) publish.Files {
			options = append(append([]Option{Deploys(t.NS)}, options...), Replaces(name(t, replaces)), Owns(t.CRD()), Permits(Rule("pods")), ClusterPermits(Rule("nodes")), validates(t))
			return t.Bundle(t.CSV(version, options...), t.CRD(), clusterRole(t.NS), configMap("shipped", map[string]string{"version": version}))
		}
		t.Group(t.NS)
		t.Publish(release("1.0.0", "0.1.0"), release("2.0.0", "1.0.0"), release("3.0.0", "2.0.0", fails))
		source := NewSource(t.Meta("catalog"), t.CatalogImage())
		source.Spec.UpdateStrategy = nil
		t.Create(source)
	}
	running := func(version, remark string) func(*T) bool {
		return func(t *T) bool {
			ready, current := settings.Readiness(Get(t, t.Subscription(t.NS)))
			return current && ready.Reason == settings.Running && strings.HasPrefix(ready.Message, name(t, version)) && strings.Contains(ready.Message, remark)
		}
	}
	pin := func(version string) func(*T) {
		return func(t *T) { t.Annotate(t.Subscription(t.NS), settings.Version, version) }
	}
	for _, phase := range []struct {
		title string
		begin func(*T)
		done  func(*T) bool
	}{
		{"install", func(t *T) {
			t.Subscribe(t.NS, settings.Version, "1", settings.OnFailure, settings.Rollback, settings.OnDelete, settings.Uninstall)
		}, running("1.0.0", "")},
		{"upgrade", pin("2"), running("2.0.0", "")},
		{"failed upgrade and rollback", pin(">=2"), running("2.0.0", "rolled back")},
		{"uninstall", func(t *T) { t.Delete(t.Subscription(t.NS)) }, func(t *T) bool { return !t.Exists(t.Subscription(t.NS)) }},
	} {
		arm := func(fuse func(i int) int) {
			f.Lock()
			defer f.Unlock()
			for i, namespace := range namespaces {
				f.left[namespace], f.blown[namespace] = fuse(i), false
			}
		}
		arm(func(i int) int { f.written[namespaces[i]] = 0; return (i-1)**crashStride + 1 })
		f.Lock()
		f.left[control.NS] = -1
		f.Unlock()
		for _, t := range operators {
			phase.begin(t)
		}
		crashes := 0
		for _, t := range operators {
			t.Eventually(func() bool {
				f.Lock()
				blown := f.blown[t.NS]
				f.Unlock()
				if blown {
					crashes++
				}
				return blown || phase.done(t)
			}).Should(BeTrue(), "%s in %s", phase.title, t.NS)
		}
		stopDavit()
		arm(func(int) int { return -1 })
		startDavit(options)
		for _, t := range operators {
			t.Eventually(func() bool { return phase.done(t) }).Should(BeTrue(), "%s in %s", phase.title, t.NS)
		}
		control.Eventually(func(g Gomega) {
			states := endStates(control, namespaces)
			for i, namespace := range namespaces {
				g.Expect(sets.List(sets.New(states[namespace]...).SymmetricDifference(sets.New(states[control.NS]...)))).To(BeEmpty(), "%s, stopped after write %d", phase.title, (i-1)**crashStride+1)
				g.Expect(states[namespace]).To(HaveLen(len(states[control.NS])))
			}
		}).WithTimeout(time.Minute).WithPolling(time.Second).Should(Succeed())
		f.Lock()
		written := f.written[control.NS]
		f.Unlock()
		control.Logf("%s: %d writes undisturbed, %d crashes", phase.title, written, crashes)
		control.Expect(*crashStride > 1 || crashes < len(operators)-1).To(BeTrue(), "the last writes went untried")
		control.Expect(crashes).To(BeNumerically(">", 0))
	}
}
