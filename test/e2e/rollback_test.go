//go:build e2e

package e2e_test

import (
	"os/exec"
	"testing"

	. "github.com/onsi/gomega"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/settings"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

func TestAReleaseWithoutAnImageIsRolledBackAndTheNextOneInstalls(test *testing.T) {
	t := begin(test)
	t.Group(t.NS)
	release := func(version, replaces string, crd any, options ...Option) publish.Files {
		return t.Bundle(t.CSV(version, append(options, Owns(t.CRD()), Replaces(t.NS+".v"+replaces))...), crd)
	}
	bundles := []publish.Files{
		release("1.0.0", "0.1.0", t.CRD()),
		release("2.0.0", "1.0.0", t.CRD(), func(csv *CSV) {
			Spec(csv).Template.Spec.Containers[0].Image, Spec(csv).ProgressDeadlineSeconds = "registry.example/absent:1", new(int32(3))
		}),
		release("2.0.1", "2.0.0", NewCRD(t.APIGroup(), []string{"colour", "size"}, "v1")),
	}
	t.Catalog(bundles[0])
	subscription := t.Subscribe(t.NS, settings.OnFailure, settings.Rollback)
	output, err := exec.Command("kubectl", "wait", "--for=condition=Ready", "subscription/"+t.NS, "--namespace", t.NS, "--timeout=90s").CombinedOutput()
	t.Expect(err).NotTo(HaveOccurred(), "%s", output)
	t.Expect(Get(t, &appsv1.Deployment{ObjectMeta: t.Meta("app")}).Status.AvailableReplicas).To(BeEquivalentTo(1))
	widget, pod := t.Widget("v1", "stored", "red"), &List(t, &corev1.PodList{}, client.InNamespace(t.NS)).Items[0]
	t.Create(widget)

	t.Publish(bundles[:2]...)
	t.Ready(subscription, settings.Running, "v2.0.0 is held back: it failed and was rolled back")
	t.Expect(Get(t, pod).DeletionTimestamp).To(BeNil())
	t.Publish(bundles...)
	t.Ready(subscription, settings.Running, "v2.0.1 is running")
	t.Expect(Get(t, widget).Object["spec"]).To(Equal(map[string]any{"colour": "red"}))

	t.Edit(widget, func() { widget.Object["spec"].(map[string]any)["size"] = "L" })
	t.Annotate(subscription, settings.Version, "1.0.0", settings.Downgrade, settings.Allow)
	t.Ready(subscription, settings.InstallPlanFailed, "would strand data")
}
