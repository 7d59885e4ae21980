package api_test

import (
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	. "davit.dev/davit/test/harness"
)

// installForLaterUpgrade installs 1.0.0 from the given objects. The function that it returns upgrades to a 1.1.0 with
// other objects, and waits until the garbage collector has dealt with what 1.0.0 owned.
func installForLaterUpgrade(t *T, objects ...any) (*olm.Subscription, func(next *CSV, objects ...any)) {
	t.Helper()
	first := t.Bundle(append(objects, configMap("only-in-first", nil))...)
	t.Catalog(first)
	subscription := t.Subscribe(t.NS)
	t.Ready(subscription, "Running", "")
	return subscription, func(next *CSV, objects ...any) {
		t.Helper()
		next.Spec.Replaces = name(t, "1.0.0")
		t.Publish(first, t.Bundle(append(objects, next)...))
		t.Ready(subscription, "Running", next.Name+" is running")
		t.Gone(t.CSV("1.0.0"), &corev1.ConfigMap{ObjectMeta: t.Meta("only-in-first")})
	}
}

func TestAnEditedSecretOrConfigMapOutlivesAReleaseThatDropsIt(test *testing.T) {
	t := beginWithGroup(test)
	shippedSecret := func(name string) *corev1.Secret {
		return &corev1.Secret{
			TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Secret"},
			ObjectMeta: Named(name),
			StringData: map[string]string{"password": "change me"},
		}
	}
	_, upgrade := installForLaterUpgrade(t, t.CSV("1.0.0"),
		shippedSecret("edited"), shippedSecret("untouched"), configMap("edited", map[string]string{"level": "info"}))
	secret, settings := &corev1.Secret{ObjectMeta: t.Meta("edited")}, &corev1.ConfigMap{ObjectMeta: t.Meta("edited")}
	t.Edit(secret, func() { secret.Data["password"] = []byte("mine") })
	t.Edit(settings, func() { settings.Data["level"] = "debug" })

	upgrade(t.CSV("1.1.0"))
	t.Gone(&corev1.Secret{ObjectMeta: t.Meta("untouched")})
	for _, object := range []client.Object{secret, settings} {
		expectNeverDeleted(t, object)
		t.Expect(object.GetOwnerReferences()).To(BeEmpty())
		t.Expect(object.GetLabels()).To(HaveKeyWithValue("davit.dev/left-behind", "true"))
	}
	t.Expect(secret.Data).To(HaveKeyWithValue("password", []byte("mine")))
	t.Expect(settings.Data).To(HaveKeyWithValue("level", "debug"))
	t.Expect(ailing(t)).To(ContainElements("orphaned Secret "+t.NS+"/edited", "orphaned ConfigMap "+t.NS+"/edited"))
}

func TestAServiceAccountStaysTheSameWhenAReleaseShipsItInAnotherWay(test *testing.T) {
	test.Parallel()
	type way struct {
		options []Option
		files   []any
	}
	inPermissions := way{options: []Option{Permits(Rule("pods"))}}
	asFile := way{files: []any{&corev1.ServiceAccount{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "ServiceAccount"},
		ObjectMeta: Named(Account),
	}}}
	for title, c := range map[string]struct{ before, after way }{
		"from permissions to a file": {inPermissions, asFile},
		"from a file to permissions": {asFile, inPermissions},
	} {
		test.Run(title, func(test *testing.T) {
			t := beginWithGroup(test)
			first := append([]any{t.CSV("1.0.0", c.before.options...)}, c.before.files...)
			subscription, upgrade := installForLaterUpgrade(t, first...)
			account := Get(t, &corev1.ServiceAccount{ObjectMeta: t.Meta(Account)})

			upgrade(t.CSV("1.1.0", c.after.options...), c.after.files...)
			expectNeverDeleted(t, account)

			uninstallAndWait(t, subscription, name(t, "1.1.0"))
			t.Gone(account)
		})
	}
}

func TestWhatADeploymentOwnsOutlivesItWhileItsPodsGo(test *testing.T) {
	test.Parallel()
	for title, change := range map[string]Option{
		"its selector changes": func(csv *CSV) { *Spec(csv) = DeploymentSpec("other") },
		"it is renamed":        Deploys("other"),
	} {
		test.Run(title, func(test *testing.T) {
			t := beginWithGroup(test)
			_, upgrade := installForLaterUpgrade(t, t.CSV("1.0.0"))
			state := &corev1.ConfigMap{ObjectMeta: t.Meta("state")}
			state.OwnerReferences = []metav1.OwnerReference{
				*metav1.NewControllerRef(Get(t, app(t)), appsv1.SchemeGroupVersion.WithKind("Deployment")),
			}
			t.Create(state)
			oldPodsAndReplicaSets := func() []string {
				old := []client.ListOption{client.InNamespace(t.NS), client.MatchingLabels{"app": "app"}}
				return append(t.Names(&corev1.PodList{}, old...), t.Names(&appsv1.ReplicaSetList{}, old...)...)
			}
			t.Expect(oldPodsAndReplicaSets()).NotTo(BeEmpty())

			upgrade(t.CSV("1.1.0", change))
			t.Eventually(oldPodsAndReplicaSets).Should(BeEmpty())
			expectNeverDeleted(t, state)
		})
	}
}
