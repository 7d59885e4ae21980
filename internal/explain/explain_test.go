package explain_test

import (
	"testing"

	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/settings"
)

func csv(namespace, name, targets string, properties ...bundle.Property) explain.CSV {
	made := explain.CSV{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, Annotations: map[string]string{
		operatorsv1.OperatorGroupTargetsAnnotationKey: targets, naming.Properties: string(naming.JSON(bundle.PropertyList{Properties: properties})),
	}}}
	made.Status.Phase = v1alpha1.CSVPhaseSucceeded
	return made
}

func with(csvs ...explain.CSV) *explain.Cluster { return &explain.Cluster{CSVs: csvs} }

func TestAPodsOwnErrorIsFound(t *testing.T) {
	container := func(state, last corev1.ContainerState, restarts int32) corev1.PodStatus {
		return corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{Name: "main", Image: "i", State: state, LastTerminationState: last, RestartCount: restarts}}}
	}
	waits := func(reason string) corev1.ContainerState {
		return corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: reason, Message: "said"}}
	}
	ended := func(reason string) corev1.ContainerState {
		return corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{Reason: reason, ExitCode: 1}}
	}
	var never corev1.ContainerState
	for cause, test := range map[string]struct {
		status  corev1.PodStatus
		lasting bool
	}{
		"cannot pull image i":                        {container(waits("ImagePullBackOff"), never, 0), true},
		"cannot create container main: said":         {container(waits("CreateContainerConfigError"), never, 0), true},
		"crashes: container main exited with code 1": {container(ended("Error"), never, 0), false},
		"crashes: container main ran out of memory":  {container(waits("CrashLoopBackOff"), ended("OOMKilled"), 2), true},
		"is not ready: FailedMount: no volume":       {container(waits("ContainerCreating"), never, 0), false},
		"cannot be scheduled: no room": {corev1.PodStatus{Conditions: []corev1.PodCondition{
			{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Message: "no room"},
		}}, false},
	} {
		// The pod of a version that is being replaced is no reason to give up on its successor.
		for version, own := range map[string]bool{"a": true, "older": false} {
			pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "p"}, Status: test.status}
			pod.Spec.Containers = []corev1.Container{{Env: []corev1.EnvVar{{Name: "OPERATOR_CONDITION_NAME", Value: version}}}}
			troubled := explain.Pod{Pod: pod, Warnings: []corev1.Event{{Reason: "FailedMount", Message: "no volume"}}}
			o := with(csv("n", "a", "")).Operators()[0]
			o.Workloads = []explain.Workload{{Deployment: &appsv1.Deployment{}, Pods: []explain.Pod{troubled, troubled}}}
			NewWithT(t).Expect(o.Obstacles()).To(ConsistOf(And(HaveField("Cause", "pod p "+cause), HaveField("Lasting", test.lasting && own))))
		}
	}
}

func TestAProviderIsNeededOnlyWhereItServes(t *testing.T) {
	api := bundle.API{Group: "g", Version: "v1", Kind: "K"}
	provides, requires := bundle.NewProperty(bundle.TypeAPI, api), bundle.NewProperty(bundle.TypeAPIRequired, api)
	anythingElse := bundle.NewProperty(bundle.TypeConstraint, map[string]any{"not": map[string]any{"constraints": []any{map[string]any{"gvk": api}}}})
	all := with(csv("a", "beside", "a", provides), csv("a", "user", "a", requires, anythingElse), csv("b", "apart", "b", provides),
		csv("c", "global", "", provides), csv("d", "unrelated", ""))
	var needed []string
	for _, o := range all.Operators() {
		if len(all.Dependents(o)) > 0 {
			needed = append(needed, o.Name)
		}
	}
	NewWithT(t).Expect(needed).To(ConsistOf("beside", "global"))
}

func TestDataIsAnOperatorsOwnOnlyWhereNoOtherWatchesIt(t *testing.T) {
	mine, rival := csv("a", "mine", "a,both"), csv("b", "rival", "b,both")
	mine.Spec.CustomResourceDefinitions.Owned = []v1alpha1.CRDDescription{{Name: "things"}}
	rival.Spec = mine.Spec
	mine.Status.Conditions = []v1alpha1.ClusterServiceVersionCondition{{Phase: v1alpha1.CSVPhaseSucceeded}}
	crd := &metav1.ObjectMeta{Name: "things", Annotations: naming.Alongside("a", mine.Name)}
	var resources []metav1.PartialObjectMetadata
	for _, namespace := range []string{"a", "b", "both", "nobodys", ""} {
		resources = append(resources, metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "x"}})
	}
	g, both, alone := NewWithT(t), with(mine, rival), with(mine)
	g.Expect(both.DataOf(both.Operators()[0], crd, resources)).To(And(HaveField("Names", ConsistOf("a/x")), HaveField("Shared", true)))
	g.Expect(alone.DataOf(alone.Operators()[0], crd, resources)).To(And(HaveField("Names", ConsistOf("a/x", "both/x", "x")), HaveField("Shared", true)))
	g.Expect(alone.DataOf(alone.Operators()[0], crd, resources[:1]).Shared).To(BeFalse())
}

func TestWhatOutlivesItsOperatorIsFound(t *testing.T) {
	part := func(kind, name string, labels, annotations map[string]string) metav1.PartialObjectMetadata {
		return metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{Kind: kind}, ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels, Annotations: annotations}}
	}
	of := func(name string) map[string]string { return naming.NewOwner(naming.CSVKind, "a", name).Labels() }
	group := func(name string) operatorsv1.OperatorGroup {
		return operatorsv1.OperatorGroup{ObjectMeta: metav1.ObjectMeta{Namespace: "a", Name: name}}
	}
	cluster := &explain.Cluster{
		CSVs: []explain.CSV{csv("a", "runs", "")}, Groups: []operatorsv1.OperatorGroup{group("one"), group("two")},
		Plans: []v1alpha1.InstallPlan{{ObjectMeta: metav1.ObjectMeta{Namespace: "a", Name: "lost"}}},
	}
	var found []string
	for _, ailment := range cluster.Examine(explain.Checkup{Parts: []metav1.PartialObjectMetadata{
		part("ClusterRole", "kept", of("runs"), nil), part("ClusterRole", "left", of("gone"), nil), part("APIService", "dead", of("gone"), nil),
		part(bundle.CRDKind, "kept", nil, naming.Alongside("a", "runs")), part(bundle.CRDKind, "left", nil, naming.Alongside("a", "gone")), part(bundle.CRDKind, "foreign", nil, nil),
		part(naming.CSVKind, "runs", map[string]string{naming.CopiedFrom: "a"}, nil), part(naming.CSVKind, "gone", map[string]string{naming.CopiedFrom: "a"}, nil),
	}}) {
		found = append(found, ailment.Kind+" "+ailment.Subject)
	}
	NewWithT(t).Expect(found).To(HaveExactElements("stuck namespace a", "stuck APIService dead",
		"orphaned operator a/runs", "orphaned InstallPlan a/lost", "orphaned ClusterRole left", "orphaned CRD left", "orphaned copied CSV gone"))
}

func TestARunningOperatorWithoutARecordIsFound(t *testing.T) {
	subscription := v1alpha1.Subscription{ObjectMeta: metav1.ObjectMeta{Namespace: "a"}, Spec: &v1alpha1.SubscriptionSpec{Package: "p"}}
	subscription.Status.InstalledCSV = "runs"
	subscription.Status.SetCondition(v1alpha1.SubscriptionCondition{Type: settings.Ready, Status: corev1.ConditionTrue, Message: settings.Stamp(&subscription)})
	cluster := &explain.Cluster{Subscriptions: []v1alpha1.Subscription{subscription}, CSVs: []explain.CSV{csv("a", "runs", "")}}
	g := NewWithT(t)
	g.Expect(cluster.Examine(explain.Checkup{})).To(BeEmpty())
	g.Expect(cluster.Examine(explain.Checkup{Recorded: sets.New[types.UID]("other")})).To(ConsistOf(HaveField("Subject", "operator a/p")))
}

func TestARemedyIsSafeToPasteIntoAShell(t *testing.T) {
	o := &explain.Operator{Namespace: "a", Name: "it's $(bad)"}
	NewWithT(t).Expect(o.Command("why")).To(Equal(`davit why 'it'\''s $(bad)' -n a`))
}
