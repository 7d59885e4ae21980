//go:build e2e

package e2e_test

import (
	"os/exec"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/certs"
	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/test/operand"
)

func onlyNewPods(t *T, deployment *appsv1.Deployment) {
	t.Helper()
	t.Until(deployment, func(g Gomega) {
		pods := List(t, &corev1.PodList{}, client.InNamespace(t.NS)).Items
		g.Expect(pods).To(HaveLen(1))
		g.Expect(pods[0].Annotations).To(Equal(deployment.Spec.Template.Annotations))
	})
}

func TestServersAnswerThroughUpgradesAndARotation(test *testing.T) {
	t := begin(test)
	t.Group()
	crd, apiGroup := t.CRD("v1", "v2"), "api."+t.APIGroup()
	release := func(version, deployment, replaces string) map[string][]byte {
		return t.Bundle(t.CSV(version, Deploys(deployment), Replaces(replaces), Owns(crd), Converts(crd), Serves(apiGroup, "v1"),
			Admits(olm.ValidatingAdmissionWebhook, "v.example.com", t.APIGroup(), "widgets")), crd)
	}
	first, second, third := release("1.0.0", "app", ""), release("2.0.0", "app", t.NS+".v1.0.0"), release("3.0.0", "moved", t.NS+".v2.0.0")
	t.Catalog(first)
	subscription := t.Subscribe(t.NS)
	t.Shows(subscription, "Ready", "Running", "v1.0.0")

	t.Eventually(func() ([]byte, error) {
		return exec.Command("kubectl", "get", "gadgets."+apiGroup, "--namespace", t.NS, "--cache-dir", t.TempDir()).CombinedOutput()
	}).Should(ContainSubstring("sprocket"))
	t.Expect(t.Client.Create(t.Ctx, t.Widget("v1", "refused", operand.Forbidden))).To(MatchError(ContainSubstring("nothing may be mauve")))
	t.Create(t.Widget("v1", "stored", "red"))
	t.Expect(Get(t, t.Widget("v2", "stored", "")).Object["spec"]).To(Equal(map[string]any{"color": "red"}))

	stop := t.Stream(map[string]func() error{
		"admission":  func() error { return t.Client.Create(t.Ctx, t.Widget("v1", "new", "red"), client.DryRunAll) },
		"conversion": func() error { return t.Read(t.Widget("v2", "stored", "")) },
		"aggregated": func() error {
			return t.Client.List(t.Ctx, &unstructured.UnstructuredList{Object: map[string]any{"apiVersion": apiGroup + "/v1", "kind": "GadgetList"}}, client.InNamespace(t.NS))
		},
	})
	deployment := &appsv1.Deployment{ObjectMeta: t.Meta("app")}
	t.Publish(first, second)
	t.Shows(subscription, "Ready", "Running", "v2.0.0")
	onlyNewPods(t, deployment)
	t.Expect(deployment.Annotations).To(HaveKeyWithValue("deployment.kubernetes.io/revision", "2"))

	// The pods come to serve under a certificate that then falls due.
	const untilDue = 15 * time.Second
	expiring, err := certs.Issue(certs.Hosts("app-service", t.NS), time.Now(), time.Now().Add(certs.RenewBefore+untilDue))
	t.Must(err)
	secret := &corev1.Secret{ObjectMeta: t.Meta("app-service-cert")}
	t.Edit(secret, func() { secret.Data = expiring.Secret().Data })
	t.Until(deployment, func(g Gomega) {
		g.Expect(deployment.Annotations).To(HaveKeyWithValue("deployment.kubernetes.io/revision", "4"))
		g.Expect(deployment.Spec.Template.Annotations[naming.CAHash]).NotTo(Equal(certs.Hash(expiring.CA)))
	})
	onlyNewPods(t, deployment)

	t.Publish(first, second, third)
	t.Shows(subscription, "Ready", "Running", "v3.0.0")
	onlyNewPods(t, &appsv1.Deployment{ObjectMeta: t.Meta("moved")})
	sent, failures := stop()
	t.Logf("%d requests, %d failed", sent, len(failures))
	t.Expect(failures).To(BeEmpty())
}

func TestLosingAPodRestartingAndScalingLeaveTheCSVAlone(test *testing.T) {
	t := begin(test)
	t.Group(t.NS)
	csv := t.Install("1.0.0", func(csv *CSV) { Spec(csv).Replicas = new(int32(2)) })
	version, deployment := csv.ResourceVersion, &appsv1.Deployment{ObjectMeta: t.Meta("app")}
	pod := List(t, &corev1.PodList{}, client.InNamespace(t.NS)).Items[0]
	for _, command := range [][]string{{"delete", "pod", pod.Name}, {"rollout", "restart", "deployment/app"}, {"scale", "deployment/app", "--replicas=3"}} {
		for _, arguments := range [][]string{command, {"rollout", "status", "deployment/app"}} {
			output, err := exec.Command("kubectl", append(arguments, "--namespace", t.NS)...).CombinedOutput()
			t.Expect(err).NotTo(HaveOccurred(), "%s", output)
		}
	}
	t.Expect(Get(t, deployment).Status.AvailableReplicas).To(BeEquivalentTo(3))
	t.Expect(Get(t, csv).ResourceVersion).To(Equal(version))
}
