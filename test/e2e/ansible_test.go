//go:build e2e

package e2e_test

import (
	"flag"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"

	"davit.dev/davit/internal/ansible/cache"
	"davit.dev/davit/internal/ansible/proxy"
	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/test/audit"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

var exporterSource = flag.String("exporter-source", "", "a checkout of 3scale-ops/prometheus-exporter-operator, to run on the Ansible runtime")

func TestTheAnsibleSampleServesTwoNamespaces(test *testing.T) {
	t := begin(test)
	targets := servesTwoNamespaces(t, "../../samples/ansible", "hello",
		`{apiVersion: samples.davit.dev/v1, kind: Site, metadata: {name: hello}, spec: {pageText: "{{ 6 * 7 }} $(HOME)"}}`)

	// Playbooks run commands in pods, so the page is fetched that way, through the runtime's proxy.
	objects, err := cache.New(t.Context(), config.GetConfigOrDie(), targets)
	t.Must(err)
	handler, err := proxy.New(config.GetConfigOrDie(), proxy.Options{Cache: objects})
	t.Must(err)
	server := httptest.NewServer(handler)
	defer server.Close()
	t.Eventually(func() ([]byte, error) {
		return exec.Command("kubectl", "--kubeconfig", os.DevNull, "--server", server.URL, "--namespace", targets[0],
			"exec", "deployment/hello", "--", "wget", "-qO-", "http://localhost:8080").Output()
	}).WithPolling(time.Second).Should(BeEquivalentTo("{{ 6 * 7 }} $(HOME)\n"))
}

func TestARealAnsibleOperatorServesTwoNamespaces(test *testing.T) {
	if *exporterSource == "" {
		test.Skip("needs -exporter-source")
	}
	t := begin(test)
	monitors := OpenCRD("monitoring.coreos.com", "ServiceMonitor", "servicemonitors", extensionsv1.NamespaceScoped)
	t.Must(client.IgnoreAlreadyExists(t.Client.Create(t.Ctx, monitors)))
	servesTwoNamespaces(t, *exporterSource, "prometheus-exporter-memcached-cache",
		`{apiVersion: monitoring.3scale.net/v1alpha1, kind: PrometheusExporter, metadata: {name: cache}, spec: {type: memcached}}`)
}

// servesTwoNamespaces installs a project whose resource gets a Deployment and a Service of one name, and returns the namespaces.
func servesTwoNamespaces(t *T, project, dependent, resource string) []string {
	t.SetDefaultEventuallyTimeout(5 * time.Minute) // The node has a large image to unpack, beside other tests.
	targets := []string{t.Namespace(nil), t.Namespace(nil)}
	installAnsibleOperator(t, project, targets)
	var resources []*unstructured.Unstructured
	for _, target := range targets {
		object := t.In(target).FromYAML(resource)
		object.SetAnnotations(map[string]string{"ansible.sdk.operatorframework.io/reconcile-period": "0s"})
		t.Create(object)
		resources = append(resources, object)
	}
	repairs := func() {
		for i, target := range targets {
			deployment, service := &appsv1.Deployment{ObjectMeta: t.In(target).Meta(dependent)}, &corev1.Service{ObjectMeta: t.In(target).Meta(dependent)}
			t.Returns(deployment)
			t.Returns(service)
			t.Expect(service.OwnerReferences).To(ConsistOf(HaveField("UID", resources[i].GetUID())))
			t.Edit(deployment, func() { deployment.Spec.Replicas = new(int32(0)) })
			t.Until(deployment, func(g Gomega) { g.Expect(*deployment.Spec.Replicas).To(BeEquivalentTo(1)) })
			selector := Get(t, service).Spec.Selector
			t.Edit(service, func() { service.Spec.Selector = nil })
			t.Until(service, func(g Gomega) { g.Expect(service.Spec.Selector).To(Equal(selector)) })
		}
	}
	repairs()

	pod := &List(t, &corev1.PodList{}, client.InNamespace(t.NS)).Items[0]
	t.Delete(pod)
	t.Gone(pod)
	// The runs that follow every start must not pass for repairs.
	pods := kubernetes.NewForConfigOrDie(config.GetConfigOrDie()).CoreV1().Pods(t.NS)
	t.Eventually(func(g Gomega) {
		running := List(t, &corev1.PodList{}, client.InNamespace(t.NS)).Items
		g.Expect(running).To(HaveLen(1))
		for _, target := range targets {
			g.Expect(pods.GetLogs(running[0].Name, &corev1.PodLogOptions{}).DoRaw(t.Ctx)).To(MatchRegexp(`Status Event StdOut .*/` + target))
		}
	}).Should(Succeed())
	repairs()

	requests, _, err := audit.Read(os.Getenv("AUDIT_LOG"), 0)
	t.Must(err)
	listed := map[string]bool{}
	for _, request := range requests {
		if request.User.Username == "system:serviceaccount:"+t.NS+":"+pod.Spec.ServiceAccountName && slices.Contains([]string{"list", "watch"}, request.Verb) {
			listed[request.ObjectRef.Namespace] = true
		}
	}
	t.Expect(listed).To(Equal(map[string]bool{targets[0]: true, targets[1]: true}))
	return targets
}

func installAnsibleOperator(t *T, project string, targets []string) {
	t.Helper()
	files, err := publish.ReadDir(os.DirFS(project), "bundle")
	t.Must(err)
	content, err := bundle.Read(os.DirFS(project + "/bundle"))
	t.Must(err)
	pkg, _, err := bundle.Declared(os.DirFS(project + "/bundle"))
	t.Must(err)
	publishAnsibleOperator(t, Spec(content.CSV).Template.Spec.Containers[0].Image, project)
	t.Create(t.FromYAML(`{apiVersion: operators.coreos.com/v1alpha2, kind: OperatorGroup, metadata: {name: group},
		spec: {targetNamespaces: [` + strings.Join(targets, ", ") + `]}}`))
	t.Catalog(files)
	t.Subscribe(pkg)
	t.Succeeds(content.CSV.Name)
}
