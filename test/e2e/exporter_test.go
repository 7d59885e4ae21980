//go:build e2e

package e2e_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/remote"
	. "github.com/onsi/gomega"
	corev1 "k8s.io/api/core/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/test/corpus"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

const exporter = "prometheus-exporter-operator"

// publishExporter pushes the real catalog and bundles, and stand-ins that print WATCH_NAMESPACE for the pods' images.
func publishExporter(t *T) *catalog.Channel {
	t.Helper()
	catalogDir := os.DirFS(filepath.Join(corpus.Unpack(t.T, "catalogs", exporter), exporter))
	bundlesDir := filepath.Join(corpus.Unpack(t.T, "bundles", exporter), exporter)
	files, err := publish.ReadDir(catalogDir, ".")
	t.Must(err)
	t.Must(t.Registry.CatalogFiles(t.Ctx, t.CatalogImage(), files))
	index, err := catalog.FromFiles(catalogDir)
	t.Must(err)

	busybox, err := t.Registry.Locate("registry.example/busybox:latest")
	t.Must(err)
	base, err := remote.Image(busybox)
	t.Must(err)
	channel := index.Package(exporter).Channel("stable")
	for _, entry := range channel.Entries {
		dir := os.DirFS(filepath.Join(bundlesDir, entry.Bundle.Version.String()))
		files, err := publish.ReadDir(dir, ".")
		t.Must(err)
		t.Must(t.Registry.Bundle(t.Ctx, entry.Bundle.Image, files))
		content, err := bundle.Read(dir)
		t.Must(err)
		for _, container := range Spec(content.CSV).Template.Spec.Containers {
			t.Must(t.Registry.StandIn(t.Ctx, container.Image, base, `#!/bin/sh
echo "WATCH_NAMESPACE=$WATCH_NAMESPACE"; mkdir -p /tmp/www; touch /tmp/www/healthz /tmp/www/readyz
httpd -h /tmp/www -p 6789; httpd -h /tmp/www -p 8081; trap exit TERM; sleep inf & wait`))
		}
	}
	return channel
}

func TestARealOperatorUpgradesFromItsOldestVersionToItsHead(test *testing.T) {
	t := begin(test)
	channel := publishExporter(t)
	targets, third := []string{t.Namespace(nil), t.Namespace(nil)}, t.Namespace(nil)
	slices.Sort(targets)
	t.Must(client.IgnoreAlreadyExists(t.Client.Create(t.Ctx, OpenCRD("monitoring.coreos.com", "ServiceMonitor", "servicemonitors", extensionsv1.NamespaceScoped))))
	source := NewSource(t.In("openshift-marketplace").Meta(t.NS), t.CatalogImage())
	subscription := t.Subscription(exporter)
	subscription.Spec.CatalogSource, subscription.Spec.CatalogSourceNamespace = source.Name, source.Namespace
	subscription.Spec.StartingCSV = channel.Order[len(channel.Order)-1].Name
	t.Create(source, subscription, t.FromYAML(`{apiVersion: operators.coreos.com/v1alpha2, kind: OperatorGroup, metadata: {name: group},
		spec: {targetNamespaces: [`+strings.Join(targets, ", ")+`]}}`))
	defer t.Delete(source)

	for _, entry := range slices.Backward(channel.Order) {
		t.Until(subscription, func(g Gomega) { g.Expect(subscription.Status.InstalledCSV).To(Equal(entry.Name)) })
	}
	t.Shows(subscription, "Ready", "Running", channel.Order[0].Name)

	var pods []corev1.Pod
	t.Eventually(func() []corev1.Pod { pods = List(t, &corev1.PodList{}, client.InNamespace(t.NS)).Items; return pods }).Should(HaveLen(1))
	logs := kubernetes.NewForConfigOrDie(config.GetConfigOrDie()).CoreV1().Pods(t.NS).GetLogs(pods[0].Name, &corev1.PodLogOptions{})
	t.Expect(logs.DoRaw(t.Ctx)).To(ContainSubstring("WATCH_NAMESPACE=" + strings.Join(targets, ",") + "\n"))
	for namespace, allowed := range map[string]bool{targets[0]: true, targets[1]: true, third: false} {
		t.Expect(t.Can(pods[0].Spec.ServiceAccountName, "update", "monitoring.3scale.net", "prometheusexporters", namespace)).To(Equal(allowed), namespace)
	}
}
