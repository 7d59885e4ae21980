package swap

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/cli"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/settings"
	. "davit.dev/davit/test/harness"
)

// Davit runs the command line, and returns its output and exit code.
func Davit(t *T, args ...string) (string, int) {
	var out bytes.Buffer
	code := cli.Run(t.Ctx, append([]string{"davit"}, args...), strings.NewReader(""), &out, &out)
	t.Logf("davit %s\n%s", strings.Join(args, " "), &out)
	return out.String(), code
}

// Footprint holds each operator's pods, and each rule that one of their accounts has somewhere. It leaves out the upgrade that is under way.
func Footprint(t *T) sets.Set[string] {
	lines := sets.New[string]()
	add := func(namespace string, facts ...any) {
		if strings.HasPrefix(namespace, Prefix) && !strings.HasPrefix(namespace, Slow) {
			lines.Insert(fmt.Sprintf("%s %s", namespace, naming.JSON(facts)))
		}
	}
	for _, pod := range List(t, &corev1.PodList{}).Items {
		var restarts int32
		for _, container := range pod.Status.ContainerStatuses {
			restarts += container.RestartCount
		}
		if pod.DeletionTimestamp == nil {
			add(pod.Namespace, pod.Name, pod.UID, restarts)
		}
	}
	rules := map[string][]rbacv1.PolicyRule{}
	for _, role := range List(t, &rbacv1.RoleList{}).Items {
		rules[role.Namespace+"/Role/"+role.Name] = role.Rules
	}
	for _, role := range List(t, &rbacv1.ClusterRoleList{}).Items {
		rules["/ClusterRole/"+role.Name] = role.Rules
		if strings.HasPrefix(role.Name, Prefix) {
			add(role.Name, role.Rules)
		}
	}
	bindings := List(t, &rbacv1.RoleBindingList{}).Items
	for _, binding := range List(t, &rbacv1.ClusterRoleBindingList{}).Items {
		bindings = append(bindings, rbacv1.RoleBinding{RoleRef: binding.RoleRef, Subjects: binding.Subjects})
	}
	for _, binding := range bindings {
		role := "/" + binding.RoleRef.Kind + "/" + binding.RoleRef.Name
		for _, subject := range binding.Subjects {
			for _, rule := range slices.Concat(rules[role], rules[binding.Namespace+role]) {
				add(cmp.Or(subject.Namespace, binding.Namespace), subject.Name, binding.Namespace, rule)
			}
		}
	}
	return lines
}

// Approve approves the plan that a Subscription waits for, and returns it.
func Approve(t *T, pkg string) *olm.InstallPlan {
	t.Helper()
	subscription := Subscription(pkg)
	plan := t.In(subscription.Namespace).Plan(subscription, olm.InstallPlanPhaseRequiresApproval)
	t.Edit(plan, func() { plan.Spec.Approved = true })
	return plan
}

// Source is the catalog.
func Source(stage Stage) *olm.CatalogSource {
	return &olm.CatalogSource{ObjectMeta: metav1.ObjectMeta{Namespace: "olm", Name: "swap"}, Spec: olm.CatalogSourceSpec{SourceType: olm.SourceTypeGrpc, Image: stage.Image()}}
}

// Advance points the catalog at a stage.
func Advance(t *T, stage Stage) {
	source := Source(stage)
	t.Edit(source, func() { source.Spec.Image = stage.Image() })
}

// CheckAfterTakeover takes the Footprint from before, and the name of OLM's plan that was waiting.
func CheckAfterTakeover(t *T, before sets.Set[string], waiting string) {
	for _, pkg := range []string{API, Multi, Scoped} {
		subscription := Subscription(pkg)
		t.Ready(subscription, settings.Running, pkg+".v1.0.0")
		t.Expect(subscription.Annotations).NotTo(HaveKey(settings.Hold))
	}
	t.Ready(Subscription(Manual), settings.RequiresApproval, waiting)
	t.Consistently(func() []string { return sets.List(Footprint(t).SymmetricDifference(before)) }).Should(BeEmpty())
	api := t.In(API)
	t.Expect(t.Client.Create(t.Ctx, api.Widget("v1", "refused", "mauve"))).To(MatchError(ContainSubstring("nothing may be mauve")))

	t.Expect(Approve(t, Manual).Name).To(Equal(waiting))
	t.Ready(Subscription(Manual), settings.Running, Manual+".v2.0.0")
	t.Shows(Subscription(Manual), settings.RollbackAvailable, "LastHealthyVersion", "1.0.0")
	t.Returns(&rbacv1.ClusterRole{ObjectMeta: Named(API + "-reader")})

	Advance(t, AfterTakeover)
	t.Ready(Subscription(Neighbour), settings.RequiresApproval, "")
	multi := Subscription(Multi)
	t.Ready(multi, settings.Running, Multi+".v2.0.0")
	deployment := Get(t, &appsv1.Deployment{ObjectMeta: t.In(Multi).Meta(Multi)})
	t.Expect(deployment.Spec.Template.Spec.Containers).To(ConsistOf(HaveField("Env", HaveExactElements(HaveField("Name", "CONFIGURED"), HaveField("Name", "OPERATOR_CONDITION_NAME")))))

	t.Annotate(multi, settings.Version, "1.0.0", settings.Downgrade, settings.Allow)
	t.Ready(multi, settings.Running, Multi+".v1.0.0 is running")
	t.Expect(Get(t, deployment).Spec.Template.Spec.Containers).To(HaveLen(2))

	// What OLM would have left behind goes too.
	scoped := Subscription(Scoped)
	t.Delete(scoped, &CSV{ObjectMeta: t.In(Scoped).Meta(Scoped + ".v1.0.0")})
	t.Gone(&rbacv1.ClusterRole{ObjectMeta: Named(Scoped + "-reader")})
	t.Eventually(func() []string {
		return t.Names(&rbacv1.RoleList{}, client.InNamespace(Target), client.MatchingLabels{naming.OwnerName: Scoped + ".v1.0.0"})
	}).Should(BeEmpty())
}
