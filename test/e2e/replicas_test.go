//go:build e2e

package e2e_test

import (
	"os/exec"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/discovery"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/settings"
	. "davit.dev/davit/test/harness"
)

func TestARollingUpdateOfDavitBreaksNoRequestAndPassesTheLeadOn(test *testing.T) {
	t := cluster.Begin(test)
	t.Group(t.NS)
	t.Catalog(t.Bundle(t.CSV("1.0.0", Deploys())))
	manifest := func() error {
		return t.Read(t.FromYAML(`{apiVersion: packages.operators.coreos.com/v1, kind: PackageManifest, metadata: {name: ` + t.NS + `}}`))
	}
	t.Eventually(manifest).MustPassRepeatedly(10).Should(Succeed())
	groups := discovery.NewDiscoveryClientForConfigOrDie(config.GetConfigOrDie())
	stop := t.Stream(map[string]func() error{"packages": manifest, "discovery": func() error {
		_, err := groups.ServerResourcesForGroupVersion("packages.operators.coreos.com/v1")
		return err
	}})
	for _, command := range []string{"restart", "status"} {
		output, err := exec.Command("kubectl", "rollout", command, "deployment/davit", "--namespace", "olm").CombinedOutput()
		t.Expect(err).NotTo(HaveOccurred(), "%s", output)
	}
	t.Eventually(func() []string { return t.Names(&corev1.PodList{}, client.InNamespace("olm")) }).Should(HaveLen(2))
	sent, failures := stop()
	t.Expect(failures).To(BeEmpty(), "of %d", sent)

	// Nothing orders the last old pod's going and a new one's taking the lease.
	lease := &coordinationv1.Lease{ObjectMeta: t.In("olm").Meta(kube.LeaseName)}
	t.Until(lease, func(g Gomega) { g.Expect(lease.Spec.HolderIdentity).To(HaveValue(Not(BeEmpty()))) })
	leader, _, _ := strings.Cut(*lease.Spec.HolderIdentity, "_")
	t.Expect(t.Exists(&corev1.Pod{ObjectMeta: t.In("olm").Meta(leader)})).To(BeTrue(), "an old pod kept the lease")
	t.Ready(t.Subscribe(t.NS), settings.Running, "")
}
