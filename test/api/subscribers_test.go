package api_test

import (
	"testing"

	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/settings"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/test/swap"
)

// Users write these names in their own manifests, so the tests spell them out.
const subscriberRole, scopedLabel = "davit-unscoped-subscriber", "davit.dev/scoped"

// tenantUser is a user who is named after the test's namespace. All of their writes are dry runs.
type tenantUser struct {
	t *T
	client.Client
}

// newTenantUser gives the user a ClusterRole in the test's namespace.
func newTenantUser(t *T, role string) tenantUser {
	config := rest.CopyConfig(plane.Config)
	config.Impersonate.UserName = t.NS
	impersonating, err := client.New(config, client.Options{Scheme: kube.Scheme, DryRun: new(true)})
	t.Must(err)
	user := tenantUser{t, impersonating}
	t.Create(user.binding(role))
	return user
}

func (u tenantUser) binding(role string) *rbacv1.RoleBinding {
	return &rbacv1.RoleBinding{
		ObjectMeta: u.t.Meta(role),
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: role},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: u.t.NS}},
	}
}

func (u tenantUser) clusterBinding(role string) *rbacv1.ClusterRoleBinding {
	binding := u.binding(role)
	return &rbacv1.ClusterRoleBinding{ObjectMeta: Named(u.t.NS), RoleRef: binding.RoleRef, Subjects: binding.Subjects}
}

func (u tenantUser) subscribe() error { return u.Create(u.t.Ctx, u.t.Subscription("another")) }

func (u tenantUser) merge(object client.Object, patch string) error {
	return u.Patch(u.t.Ctx, object.DeepCopyObject().(client.Object), mergePatchOf(patch))
}

func mergePatchOf(text string) client.Patch {
	return client.RawPatch(types.MergePatchType, []byte(text))
}

func beRefusedWith(fragment string) OmegaMatcher {
	return And(MatchError(ContainSubstring(fragment)), Satisfy(apierrors.IsForbidden))
}

func needTheSubscriberRole(t *T) OmegaMatcher {
	return beRefusedWith("--clusterrole=" + subscriberRole + " --user=" + t.NS + " --namespace=" + t.NS)
}

func TestEditIsEnoughToSubscribeOnlyUnderOneScopedGroup(test *testing.T) {
	t := begin(test)
	user := newTenantUser(t, "edit")
	t.Eventually(user.subscribe).Should(needTheSubscriberRole(t), "there is no group")

	group := t.Group(t.NS)
	t.Consistently(user.subscribe).Should(needTheSubscriberRole(t), "the group is unscoped")

	t.Edit(group, func() { group.Spec.ServiceAccountName = "default" })
	t.Eventually(user.subscribe).Should(Succeed())

	second := &operatorsv1.OperatorGroup{ObjectMeta: t.Meta("second"), Spec: group.Spec}
	t.Create(second)
	t.Eventually(user.subscribe).Should(needTheSubscriberRole(t), "there are two groups")
	t.Delete(second)
	t.Eventually(user.subscribe).Should(Succeed())

	t.Edit(group, func() { group.Spec.ServiceAccountName = "" })
	t.Eventually(user.subscribe).Should(needTheSubscriberRole(t), "the group is unscoped again")
}

func TestTheSubscriberRoleWorksInEitherKindOfBinding(test *testing.T) {
	t := beginWithGroup(test)
	user := newTenantUser(t, "admin")
	t.Eventually(user.subscribe).Should(needTheSubscriberRole(t))
	binding := user.binding(subscriberRole)
	t.Expect(user.Create(t.Ctx, binding.DeepCopy())).To(beRefusedWith("permissions not currently held"))

	for _, granted := range []client.Object{binding, user.clusterBinding(subscriberRole)} {
		t.Create(granted)
		t.Eventually(user.subscribe).Should(Succeed())
		t.Delete(granted)
		t.Eventually(user.subscribe).Should(needTheSubscriberRole(t))
	}
}

func TestEditCannotChangeWhatAnUnscopedSubscriptionInstalls(test *testing.T) {
	t := beginWithGroup(test)
	t.Catalog(chain(t, "1.0.0")...)
	plain, pinned := t.Subscription("plain"), t.Subscribe(t.NS, settings.Version, "1.x")
	t.Ready(pinned, settings.Running, "")
	t.Create(plain)
	user := newTenantUser(t, "edit")
	t.Eventually(user.subscribe).Should(needTheSubscriberRole(t))

	for _, subscription := range []client.Object{plain, pinned} {
		for _, patch := range []string{
			`{"spec": {"channel": "other"}}`,
			`{"spec": {"config": {"env": [{"name": "A", "value": "b"}]}}}`,
			`{"metadata": {"annotations": {"davit.dev/version": "2.x"}}}`,
			`{"metadata": {"annotations": {"davit.dev/patches": "[]"}}}`,
			`{"metadata": {"annotations": {"olm.generated-by": "plan"}}}`,
			`{"metadata": {"annotations": {"takeover.davit.dev/hold": "swap"}}}`,
		} {
			t.Expect(user.merge(subscription, patch)).To(needTheSubscriberRole(t), patch)
		}
		for _, patch := range []string{
			`{"metadata": {"labels": {"team": "a"}}}`,
			`{"metadata": {"annotations": {"example.com/note": "a"}}}`,
			`{"metadata": {"finalizers": ["example.com/keep"]}}`,
		} {
			t.Expect(user.merge(subscription, patch)).To(Succeed(), patch)
		}
		t.Expect(user.Delete(t.Ctx, subscription)).To(Succeed())
	}
	t.Expect(user.merge(pinned, `{"metadata": {"annotations": null}}`)).To(needTheSubscriberRole(t))
}

func TestATenantCannotLabelTheirNamespaceAsScoped(test *testing.T) {
	t := beginWithGroup(test)
	coreAPI := rbacv1.PolicyRule{APIGroups: []string{""}, Resources: []string{"*"}, Verbs: []string{"*"}}
	t.Create(clusterRole(t.NS, coreAPI))
	user, namespace := newTenantUser(t, t.NS), &corev1.Namespace{ObjectMeta: Named(t.NS)}
	const scoped = `{"metadata": {"labels": {"davit.dev/scoped": "true"}}}`
	const other = `{"metadata": {"labels": {"team": "a"}}}`
	refused := beRefusedWith("leave the label " + scopedLabel + " out")
	t.Eventually(user.merge).WithArguments(namespace, other).Should(Succeed())
	t.Eventually(user.merge).WithArguments(namespace, scoped).Should(refused)
	t.Expect(user.Status().Patch(t.Ctx, namespace.DeepCopy(), mergePatchOf(scoped))).To(refused)
	labelled := &corev1.Namespace{ObjectMeta: Named(t.NS)}
	labelled.Labels = map[string]string{scopedLabel: "true"}
	t.Expect(user.SubResource("finalize").Update(t.Ctx, labelled.DeepCopy())).To(refused)

	t.Create(user.clusterBinding(t.NS))
	labelled.Name += "-new"
	t.Eventually(func() error { return user.Create(t.Ctx, labelled.DeepCopy()) }).Should(refused)

	// An administrator may write the label, as a restore does, but it stays only where it is true.
	t.Must(t.Client.Patch(t.Ctx, namespace, mergePatchOf(scoped)))
	t.Until(namespace, func(g Gomega) { g.Expect(namespace.Labels).NotTo(HaveKey(scopedLabel)) })
	group := &operatorsv1.OperatorGroup{ObjectMeta: t.Meta("group")}
	t.Edit(group, func() { group.Spec.ServiceAccountName = "default" })
	t.Until(namespace, func(g Gomega) { g.Expect(namespace.Labels).To(HaveKeyWithValue(scopedLabel, "true")) })
	t.Expect(user.merge(namespace, other)).To(Succeed())
}

// subscriberObjects are the parts of Davit's manifests that decide who may subscribe.
func subscriberObjects() []client.Object {
	objects := []client.Object{clusterRole(subscriberRole)}
	for _, name := range []string{"davit-unscoped-subscriptions", "davit-scoped-label"} {
		objects = append(objects,
			&admissionv1.ValidatingAdmissionPolicy{ObjectMeta: Named(name)},
			&admissionv1.ValidatingAdmissionPolicyBinding{ObjectMeta: Named(name)})
	}
	return objects
}

// restoreAfterwards puts back objects that the test deletes and other tests need.
func restoreAfterwards(t *T, objects ...client.Object) {
	for _, object := range objects {
		saved := Get(t, object).DeepCopyObject().(client.Object)
		saved.SetResourceVersion("")
		t.Cleanup(func() { t.Must(client.IgnoreAlreadyExists(t.Client.Create(t.Ctx, saved))) })
	}
}

// runOLM makes Davit stand by, until a takeover or the end of the test.
func runOLM(t *T) {
	home := t.In("olm")
	parts := []client.Object{
		olmController(home, "olm-operator", "olm"), olmController(home, "catalog-operator", "catalog"),
	}
	t.Create(parts...)
	t.Cleanup(func() {
		parts = append(parts,
			&appsv1.Deployment{ObjectMeta: home.Meta("davit")},
			&corev1.ConfigMap{ObjectMeta: home.Meta("davit-takeover")})
		for _, part := range parts {
			t.Must(client.IgnoreNotFound(t.Client.Delete(t.Ctx, part)))
		}
	})
	t.Eventually(scrape("/metrics")).Should(ContainSubstring("davit_standing_by 1"))
}

func TestATakeoverNamesTheOperatorsThatCouldNoLongerSubscribe(test *testing.T) {
	t := alone(test)
	runOLM(t)
	scoped := t.In(t.Namespace(nil))
	group := scoped.Group(scoped.NS)
	t.Edit(group, func() { group.Spec.ServiceAccountName = "default" })
	t.Create(t.CSV("1.0.0", Permits(Rule("pods"))))
	bind := func(in *T, role string) {
		t.Create(&rbacv1.RoleBinding{
			ObjectMeta: in.Meta(role),
			RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: role},
			Subjects:   []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: t.NS, Name: Account}},
		})
	}
	report := func() string {
		text, code := swap.Davit(t, "takeover", "--kubeconfig", plane.Kubeconfig, "--dry-run")
		t.Expect(code).To(BeZero())
		return text
	}
	nameTheAccount := MatchRegexp("will be refused .*" + t.NS + "/" + Account)

	bind(t, "view")
	bind(scoped, "aggregate-olm-edit")
	t.Expect(report()).To(And(ContainSubstring("--clusterrole="+subscriberRole), Not(nameTheAccount)))
	bind(t, "aggregate-olm-edit")
	t.Expect(report()).To(nameTheAccount)
	bind(t, subscriberRole)
	t.Expect(report()).NotTo(nameTheAccount)
}

func TestATakeoverInstallsThePoliciesAndUndoingItRemovesThem(test *testing.T) {
	t := alone(test)
	home := t.In("olm")
	// Undoing removes what this test's Davit runs on, so it starts again once that is back.
	t.Cleanup(func() {
		stopDavit()
		startDavit(plane.Davit)
		packages := &unstructured.UnstructuredList{}
		packages.SetAPIVersion("packages.operators.coreos.com/v1")
		packages.SetKind("PackageManifestList")
		t.Eventually(func() error { return t.Client.List(t.Ctx, packages) }).Should(Succeed())
	})
	restoreAfterwards(t, subscriberObjects()...)
	restoreAfterwards(t,
		clusterRole("davit"), &rbacv1.ClusterRoleBinding{ObjectMeta: Named("davit")},
		&corev1.ServiceAccount{ObjectMeta: home.Meta("davit")},
		&corev1.Service{ObjectMeta: home.Meta(kube.OwnService)},
		&registrationv1.APIService{ObjectMeta: Named(naming.PackagesAPIService)})
	t.Delete(subscriberObjects()...)
	runOLM(t)
	scoped := t.In(t.Namespace(nil))
	group := scoped.Group(scoped.NS)
	t.Edit(group, func() { group.Spec.ServiceAccountName = "default" })
	user, scopedUser := newTenantUser(t, "edit"), newTenantUser(scoped, "edit")
	t.Eventually(user.subscribe).Should(Succeed())

	take := []string{"takeover", "--kubeconfig", plane.Kubeconfig, "--yes"}
	_, code := swap.Davit(t, take...)
	t.Expect(code).To(BeZero())
	namespace := Get(t, &corev1.Namespace{ObjectMeta: Named(scoped.NS)})
	t.Expect(namespace.Labels).To(HaveKey(scopedLabel))
	for _, object := range subscriberObjects() {
		t.Must(t.Read(object))
	}
	t.Eventually(user.subscribe).Should(needTheSubscriberRole(t))
	t.Expect(scopedUser.subscribe()).To(Succeed())

	stopDavit()
	_, code = swap.Davit(t, append(take, "--undo")...)
	t.Expect(code).To(BeZero())
	t.Gone(subscriberObjects()...)
	t.Expect(Get(t, namespace).Labels).NotTo(HaveKey(scopedLabel))
	t.Eventually(user.subscribe).Should(Succeed())
}
