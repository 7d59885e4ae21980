// Package harness is what tests on a real API server share: a namespace each, and verbs that wait.
package harness

import (
	"context"
	"crypto/rand"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/settings"
	"davit.dev/davit/tools/publish"
)

// Cluster is where tests run.
type Cluster struct {
	Client   client.WithWatch
	Registry publish.Registry
}

// T is one test with a namespace of its own. The namespace's name makes its APIs and packages its own too.
type T struct {
	*testing.T
	*gomega.WithT
	Cluster
	Ctx context.Context
	NS  string
}

// Begin gives a test its namespace.
func (c Cluster) Begin(test *testing.T) *T {
	t := &T{T: test, WithT: gomega.NewWithT(test), Cluster: c, Ctx: context.Background()}
	t.SetDefaultEventuallyTimeout(150 * time.Second)
	t.SetDefaultEventuallyPollingInterval(100 * time.Millisecond)
	t.SetDefaultConsistentlyDuration(1500 * time.Millisecond)
	t.SetDefaultConsistentlyPollingInterval(100 * time.Millisecond)
	t.NS = t.Namespace(nil)
	return t
}

// In is the same test at work in another namespace.
func (t *T) In(namespace string) *T {
	other := *t
	other.NS = namespace
	return &other
}

// Namespace makes one that lasts as long as the test.
func (t *T) Namespace(labels map[string]string) string {
	t.Helper()
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "t" + strings.ToLower(rand.Text()[:7]), Labels: labels}}
	t.Create(namespace)
	t.Cleanup(func() {
		// A namespace takes seconds to begin emptying, and other tests should not pay for its copies meanwhile.
		for _, kind := range []client.Object{&v1alpha1.Subscription{}, &operatorsv1.OperatorGroup{}} {
			_ = t.Client.DeleteAllOf(t.Ctx, kind, client.InNamespace(namespace.Name))
		}
		t.Expect(client.IgnoreNotFound(t.Client.Delete(t.Ctx, namespace))).To(gomega.Or(gomega.Succeed(), gomega.Satisfy(apierrors.IsConflict)))
	})
	return namespace.Name
}

// Meta names an object in the test's namespace.
func (t *T) Meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: t.NS, Name: name}
}

// Named names a cluster-scoped object.
func Named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }

// Must fails the test on an error.
func (t *T) Must(err error) {
	t.Helper()
	t.Expect(err).NotTo(gomega.HaveOccurred())
}

// Create creates objects.
func (t *T) Create(objects ...client.Object) {
	t.Helper()
	for _, object := range objects {
		t.Must(t.Client.Create(t.Ctx, object))
	}
}

// Delete deletes objects.
func (t *T) Delete(objects ...client.Object) {
	t.Helper()
	for _, object := range objects {
		t.Must(t.Client.Delete(t.Ctx, object))
	}
}

// Read fills an object in afresh.
func (t *T) Read(object client.Object) error {
	fresh := reflect.New(reflect.TypeOf(object).Elem()).Interface().(client.Object)
	if raw, ok := object.(*unstructured.Unstructured); ok {
		fresh.GetObjectKind().SetGroupVersionKind(raw.GroupVersionKind())
	}
	if err := t.Client.Get(t.Ctx, client.ObjectKeyFromObject(object), fresh); err != nil {
		return err
	}
	reflect.ValueOf(object).Elem().Set(reflect.ValueOf(fresh).Elem())
	return nil
}

// Get fills in an object that must exist now.
func Get[O client.Object](t *T, object O) O {
	t.Helper()
	t.Must(t.Read(object))
	return object
}

// Await fills an object in once it exists and passes the checks.
func Await[O client.Object](t *T, object O, checks ...func(g gomega.Gomega)) O {
	t.Helper()
	t.Until(object, checks...)
	return object
}

// Until reads an object again and again until it exists and passes the checks.
func (t *T) Until(object client.Object, checks ...func(g gomega.Gomega)) {
	t.Helper()
	t.Eventually(func(g gomega.Gomega) {
		g.Expect(t.Read(object)).To(gomega.Succeed())
		for _, check := range checks {
			check(g)
		}
	}).Should(gomega.Succeed())
}

// Exists reports whether an object does now.
func (t *T) Exists(object client.Object) bool {
	t.Helper()
	err := t.Read(object.DeepCopyObject().(client.Object))
	t.Must(client.IgnoreNotFound(err))
	return err == nil
}

// Gone waits until the objects do not exist.
func (t *T) Gone(objects ...client.Object) {
	t.Helper()
	for _, object := range objects {
		t.Eventually(func() bool { return t.Exists(object) }).Should(gomega.BeFalse(), "%T %s still exists", object, object.GetName())
	}
}

// Returns deletes an object and waits for another of its name.
func (t *T) Returns(object client.Object) {
	t.Helper()
	old := Await(t, object).GetUID()
	t.Delete(object)
	t.Until(object, func(g gomega.Gomega) { g.Expect(object.GetUID()).NotTo(gomega.Equal(old)) })
}

// conflicts are expected: Davit writes the same objects.
var conflicts = wait.Backoff{Steps: 50, Duration: 10 * time.Millisecond}

// Edit reads an object, calls edit, and writes it.
func (t *T) Edit(object client.Object, edit func()) {
	t.Helper()
	t.edit(object, edit, func() error { return t.Client.Update(t.Ctx, object) })
}

// EditStatus is Edit for the status.
func (t *T) EditStatus(object client.Object, edit func()) {
	t.Helper()
	t.edit(object, edit, func() error { return t.Client.Status().Update(t.Ctx, object) })
}

func (t *T) edit(object client.Object, edit func(), write func() error) {
	t.Helper()
	t.Must(retry.RetryOnConflict(conflicts, func() error {
		t.Must(t.Read(object))
		edit()
		return write()
	}))
}

// List fills in a list.
func List[L client.ObjectList](t *T, list L, options ...client.ListOption) L {
	t.Helper()
	t.Must(t.Client.List(t.Ctx, list, options...))
	return list
}

// Names lists the names of objects.
func (t *T) Names(list client.ObjectList, options ...client.ListOption) []string {
	t.Helper()
	var names []string
	t.Must(meta.EachListItem(List(t, list, options...), func(item runtime.Object) error {
		names = append(names, item.(client.Object).GetName())
		return nil
	}))
	return names
}

// Reaches waits for a CSV's phase and, if given, its reason.
func (t *T) Reaches(csv *v1alpha1.ClusterServiceVersion, phase v1alpha1.ClusterServiceVersionPhase, reason ...v1alpha1.ConditionReason) {
	t.Helper()
	t.Until(csv, func(g gomega.Gomega) {
		story := fmt.Sprintf("%s is %s/%s: %s", csv.Name, csv.Status.Phase, csv.Status.Reason, csv.Status.Message)
		g.Expect(csv.Status.Phase).To(gomega.Equal(phase), story)
		for _, want := range reason {
			g.Expect(csv.Status.Reason).To(gomega.Equal(want), story)
		}
	})
}

// Succeeds waits for the named CSV to be Succeeded.
func (t *T) Succeeds(name string) *v1alpha1.ClusterServiceVersion {
	t.Helper()
	csv := &v1alpha1.ClusterServiceVersion{ObjectMeta: t.Meta(name)}
	t.Reaches(csv, v1alpha1.CSVPhaseSucceeded)
	return csv
}

// History lists a CSV's past states as "Phase/Reason".
func History(csv *v1alpha1.ClusterServiceVersion) []string {
	var states []string
	for _, past := range csv.Status.Conditions {
		states = append(states, string(past.Phase)+"/"+string(past.Reason))
	}
	return states
}

// Shows waits for a Subscription's condition to have a reason, and a message with the fragment.
func (t *T) Shows(subscription *v1alpha1.Subscription, kind v1alpha1.SubscriptionConditionType, reason, fragment string) {
	t.Helper()
	t.Until(subscription, func(g gomega.Gomega) {
		condition := subscription.Status.GetCondition(kind)
		g.Expect(condition.Reason).To(gomega.Equal(reason), "%+v", subscription.Status.Conditions)
		g.Expect(condition.Message).To(gomega.ContainSubstring(fragment))
	})
}

// Ready waits for that condition to describe the Subscription as it now stands, with a reason, and a message with the fragment.
func (t *T) Ready(subscription *v1alpha1.Subscription, reason, fragment string) {
	t.Helper()
	t.Until(subscription, func(g gomega.Gomega) {
		ready, current := settings.Readiness(subscription)
		g.Expect(current).To(gomega.BeTrue(), ready.Message)
		g.Expect(ready.Reason).To(gomega.Equal(reason), ready.Message)
		g.Expect(ready.Message).To(gomega.ContainSubstring(fragment))
	})
}

// Annotate sets a Subscription's annotations, given as keys and values in turn.
func (t *T) Annotate(subscription *v1alpha1.Subscription, annotations ...string) {
	t.Helper()
	t.Edit(subscription, func() { annotate(subscription, annotations) })
}

func annotate(subscription *v1alpha1.Subscription, annotations []string) {
	for pair := range slices.Chunk(annotations, 2) {
		metav1.SetMetaDataAnnotation(&subscription.ObjectMeta, pair[0], pair[1])
	}
}

// Plan waits for a Subscription's plan to be in a phase.
func (t *T) Plan(subscription *v1alpha1.Subscription, phase v1alpha1.InstallPlanPhase) *v1alpha1.InstallPlan {
	t.Helper()
	plan := &v1alpha1.InstallPlan{}
	t.Until(subscription, func(g gomega.Gomega) {
		g.Expect(subscription.Status.InstallPlanRef).NotTo(gomega.BeNil(), "%+v", subscription.Status.Conditions)
		plan.ObjectMeta = t.Meta(subscription.Status.InstallPlanRef.Name)
		g.Expect(t.Read(plan)).To(gomega.Succeed())
		g.Expect(plan.Status.Phase).To(gomega.Equal(phase), plan.Status.Message)
	})
	return plan
}

// Can asks the API server whether one of the test's service accounts may do something in a namespace.
func (t *T) Can(account, verb, group, resource, namespace string) bool {
	t.Helper()
	review := &authorizationv1.SubjectAccessReview{Spec: authorizationv1.SubjectAccessReviewSpec{
		User:               "system:serviceaccount:" + t.NS + ":" + account,
		ResourceAttributes: &authorizationv1.ResourceAttributes{Verb: verb, Group: group, Resource: resource, Namespace: namespace},
	}}
	t.Create(review)
	return review.Status.Allowed
}

// Events lists the Events about an object as "Type Reason: message".
func (t *T) Events(object client.Object) []string {
	t.Helper()
	var texts []string
	for _, event := range List(t, &corev1.EventList{}, client.MatchingFields{"involvedObject.uid": string(object.GetUID())}).Items {
		texts = append(texts, event.Type+" "+event.Reason+": "+event.Message)
	}
	return texts
}
