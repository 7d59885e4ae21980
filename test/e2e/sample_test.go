//go:build e2e

package e2e_test

import (
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	operatorsv2 "github.com/operator-framework/api/pkg/operators/v2"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

func TestTheSampleInstallsReconcilesAndUpgradesTwice(test *testing.T) {
	t := begin(test)
	target := t.In(t.Namespace(nil))
	t.Group(target.NS)
	bundles, err := publish.Samples("phrasebook/1.0.0", "greeter/1.0.0", "greeter/1.1.0", "greeter/2.0.0")
	t.Must(err)
	t.Catalog(bundles[:2]...)
	subscription := t.Subscribe("greeter")
	t.Shows(subscription, "Ready", "Running", "greeter.v1.0.0")

	greeting := target.FromYAML(`{apiVersion: samples.davit.dev/v1, kind: Greeting, metadata: {name: g}, spec: {name: world}}`)
	t.Create(greeting, target.FromYAML(`{apiVersion: samples.davit.dev/v1, kind: Phrasebook, metadata: {name: fr}, spec: {hello: Bonjour}}`))
	uid := greeting.GetUID()
	answered := func(message, by string) {
		t.Helper()
		t.Until(greeting, func(g Gomega) {
			g.Expect(greeting.Object["status"]).To(Equal(map[string]any{"message": message, "by": by}))
		})
	}
	answered("Hello, world!", "greeter.v1.0.0")

	t.Publish(bundles[:3]...)
	answered("Hello, world!", "greeter.v1.1.0")
	t.Edit(greeting, func() { greeting.Object["spec"].(map[string]any)["language"] = "fr" })
	t.Publish(bundles...)
	answered("Bonjour, world!", "greeter.v2.0.0")
	t.Expect(greeting.GetUID()).To(Equal(uid))

	t.Eventually(func() string {
		var all []any
		for _, namespace := range []client.InNamespace{client.InNamespace(t.NS), client.InNamespace(target.NS)} {
			all = append(all, t.Names(&olm.ClusterServiceVersionList{}, namespace), List(t, &rbacv1.RoleList{}, namespace), List(t, &rbacv1.RoleBindingList{}, namespace),
				List(t, &corev1.ServiceAccountList{}, namespace), List(t, &operatorsv2.OperatorConditionList{}, namespace))
			for _, pod := range List(t, &corev1.PodList{}, namespace).Items {
				all = append(all, pod.Spec)
			}
		}
		return string(naming.JSON(all))
	}).ShouldNot(ContainSubstring("greeter.v1."))
}
