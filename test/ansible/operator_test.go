package ansible_test

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	. "github.com/onsi/gomega"
	"github.com/onsi/gomega/gbytes"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/controller-runtime/pkg/client"

	. "davit.dev/davit/test/harness"
)

// operator is one test's: a directory of files, a service account, a kind Widget, and the process.
type operator struct {
	*T
	home, tmp string
	env       []string
	process   *exec.Cmd
	output    *gbytes.Buffer
}

var everything = rbacv1.PolicyRule{APIGroups: []string{"*"}, Resources: []string{"*"}, Verbs: []string{"*"}}

// newOperator watches Widgets in the test's namespace, where it may do anything, with a playbook of the tasks.
// The watch gets further lines.
func newOperator(test *testing.T, watch, tasks string) *operator {
	test.Parallel()
	t := Cluster{Client: cluster.Client}.Begin(test)
	o := &operator{T: t, home: t.TempDir(), tmp: t.TempDir()}
	o.define("Widget", extensionsv1.NamespaceScoped)

	account, token := &corev1.ServiceAccount{ObjectMeta: t.Meta("operator")}, &authenticationv1.TokenRequest{}
	t.Create(account)
	t.Must(t.Client.SubResource("token").Create(t.Ctx, account, token))
	t.Must(clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:  map[string]*clientcmdapi.Cluster{"test": {Server: cluster.Config.Host, CertificateAuthorityData: cluster.Config.CAData}},
		AuthInfos: map[string]*clientcmdapi.AuthInfo{"test": {Token: token.Status.Token}},
		Contexts:  map[string]*clientcmdapi.Context{"test": {Cluster: "test", AuthInfo: "test"}}, CurrentContext: "test",
	}, filepath.Join(o.home, "kubeconfig")))
	o.grant(t.NS, everything)

	o.env = []string{"WATCH_NAMESPACE=" + t.NS, "GROUP=" + t.APIGroup()}
	o.write("watches.yaml", "- group: $GROUP\n  version: v1\n  kind: Widget\n  playbook: play.yml\n"+indent(watch, "  "))
	o.write("play.yml", "- hosts: localhost\n  collections: [kubernetes.core]\n"+
		"  vars: {me: '{{ ansible_operator_meta.name }}', here: '{{ ansible_operator_meta.namespace }}'}\n  tasks:\n"+indent(tasks, "  "))
	return o
}

func indent(text, prefix string) string {
	return prefix + strings.ReplaceAll(text, "\n", "\n"+prefix) + "\n"
}

func (o *operator) define(kind string, scope extensionsv1.ResourceScope) {
	o.Helper()
	crd := OpenCRD(o.APIGroup(), kind, strings.ToLower(kind)+"s", scope)
	crd.Spec.Versions[0].Subresources = &extensionsv1.CustomResourceSubresources{Status: &extensionsv1.CustomResourceSubresourceStatus{}}
	o.Create(crd)
	probe := &unstructured.UnstructuredList{Object: map[string]any{"apiVersion": o.APIGroup() + "/v1", "kind": kind + "List"}}
	o.Eventually(func() error { return o.Client.List(o.Ctx, probe) }).Should(Succeed())
}

// grant adds a right in a namespace or, without one, in the cluster.
func (o *operator) grant(namespace string, rule rbacv1.PolicyRule) {
	o.Helper()
	role := &rbacv1.ClusterRole{Rules: []rbacv1.PolicyRule{rule}}
	role.GenerateName = o.NS
	o.Create(role)
	subjects := []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: o.NS, Name: "operator"}}
	reference := rbacv1.RoleRef{Kind: "ClusterRole", Name: role.Name}
	if namespace == "" {
		o.Create(&rbacv1.ClusterRoleBinding{ObjectMeta: Named(role.Name), Subjects: subjects, RoleRef: reference})
	} else {
		o.Create(&rbacv1.RoleBinding{ObjectMeta: o.In(namespace).Meta(role.Name), Subjects: subjects, RoleRef: reference})
	}
	o.Eventually(func() bool { return o.Can("operator", rule.Verbs[0], rule.APIGroups[0], rule.Resources[0], namespace) }).Should(BeTrue())
}

func (o *operator) write(name, text string) {
	o.Helper()
	path := filepath.Join(o.home, name)
	o.Must(os.MkdirAll(filepath.Dir(path), 0o700))
	o.Must(os.WriteFile(path+".part", []byte(text), 0o600)) // A run must not read half of it.
	o.Must(os.Rename(path+".part", path))
}

func (o *operator) command(args ...string) *exec.Cmd {
	command := exec.Command(filepath.Join(dir, "ansible-operator"), append([]string{"run", "--reconcile-period=0s",
		"--proxy-port=0", "--metrics-api-port=0", "--health-probe-bind-address=0"}, args...)...)
	command.Dir = o.home
	command.Env = append(append(os.Environ(), "HOME="+o.home, "TMPDIR="+o.tmp, "KUBECONFIG="+filepath.Join(o.home, "kubeconfig"),
		"ANSIBLE_GATHERING=explicit", "LC_ALL=C.UTF-8"), o.env...)
	return command
}

func (o *operator) start(args ...string) {
	o.Helper()
	process, output := o.command(append([]string{"--metrics-bind-address=0", "--graceful-shutdown-timeout=0s"}, args...)...), gbytes.NewBuffer()
	process.Stdout, process.Stderr = output, output
	o.Must(process.Start())
	o.process, o.output = process, output
	o.Cleanup(func() {
		o.stop()
		if o.Failed() {
			o.Logf("%s", output.Contents())
		}
	})
	o.logs(`"Ready"`)
}

func (o *operator) stop() {
	if o.process.ProcessState == nil {
		o.Must(o.process.Process.Signal(syscall.SIGTERM))
		_ = o.process.Wait() // Some tests outstay the grace period.
	}
}

// logs waits for the operator to have printed a match, and returns the last group of it.
func (o *operator) logs(pattern string) string {
	o.Helper()
	var match [][]byte
	o.Eventually(func() bool {
		match = regexp.MustCompile(pattern).FindSubmatch(o.output.Contents())
		return match != nil
	}).Should(BeTrue(), "nothing matches %s", pattern)
	return string(match[len(match)-1])
}

func (o *operator) widget(name, spec string) *unstructured.Unstructured {
	return o.FromYAML(fmt.Sprintf("{apiVersion: %s/v1, kind: Widget, metadata: {name: %s}, spec: %s}", o.APIGroup(), name, spec))
}

// add creates a Widget and waits for its run to succeed.
func (o *operator) add(name, spec string) *unstructured.Unstructured {
	o.Helper()
	widget := o.widget(name, spec)
	o.Create(widget)
	o.shows(widget, "Successful", "True", "")
	return widget
}

func (o *operator) set(resource *unstructured.Unstructured, value any, path ...string) {
	o.Helper()
	o.Edit(resource, func() { o.Must(unstructured.SetNestedField(resource.Object, value, path...)) })
}

func conditions(resource *unstructured.Unstructured) []any {
	all, _, _ := unstructured.NestedSlice(resource.Object, "status", "conditions")
	return all
}

func condition(kind, status, fragment string) OmegaMatcher {
	return And(HaveKeyWithValue("type", kind), HaveKeyWithValue("status", status), HaveKeyWithValue("message", ContainSubstring(fragment)))
}

func (o *operator) shows(resource *unstructured.Unstructured, kind, status, fragment string) {
	o.Helper()
	o.Until(resource, func(g Gomega) { g.Expect(conditions(resource)).To(ContainElement(condition(kind, status, fragment))) })
}

// files is the directory that the operator keeps for a resource.
func (o *operator) files(resource client.Object, more ...string) string {
	kind := resource.GetObjectKind().GroupVersionKind()
	return filepath.Join(o.tmp, "ansible-operator/runner", kind.Group, kind.Version, kind.Kind, resource.GetNamespace(), resource.GetName(), filepath.Join(more...))
}

// runs counts those that a resource has finished.
func (o *operator) runs(resource client.Object) int {
	o.Helper()
	finished, err := filepath.Glob(o.files(resource, "artifacts/[0-9]*/rc"))
	o.Must(err)
	return len(finished)
}

func (o *operator) hasRun(resource client.Object, times int) {
	o.Helper()
	o.Eventually(o.runs).WithArguments(resource).Should(BeNumerically(">=", times))
}

func (o *operator) configMap(name string) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: o.Meta(name)}
}

// processes lists those that descend from the operator, or did, by their environment.
func (o *operator) processes() []string {
	var found []string
	all, _ := filepath.Glob("/proc/[0-9]*")
	for _, process := range all {
		if environment, _ := os.ReadFile(process + "/environ"); slices.Contains(strings.Split(string(environment), "\x00"), "HOME="+o.home) {
			found = append(found, filepath.Base(process))
		}
	}
	return found
}

// reply is an HTTP response that has been read.
type reply struct {
	Code   int
	Cached bool
	Body   string
}

func (o *operator) call(method, url, contentType, body string) reply {
	o.Helper()
	request, err := http.NewRequest(method, url, strings.NewReader(body))
	o.Must(err)
	request.Header.Set("Content-Type", contentType)
	response, err := http.DefaultClient.Do(request)
	o.Must(err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	o.Must(err)
	return reply{response.StatusCode, response.Header.Get("X-Cache") == "HIT", string(text)}
}

func (o *operator) read(name string) string {
	o.Helper()
	text, err := os.ReadFile(filepath.Join(o.home, name))
	o.Must(err)
	return string(text)
}

// freeAddress is on a loopback address of its own, so no other test can take the port before the operator does.
func (o *operator) freeAddress() string {
	return fmt.Sprintf("127.%d.%d.%d:18080", 1+rand.IntN(254), rand.IntN(256), 1+rand.IntN(254))
}

func (o *operator) metrics() string {
	o.Helper()
	return o.call(http.MethodGet, "http://"+o.logs(`"Serving metrics server","bindAddress":"([^"]+)"`)+"/metrics", "", "").Body
}
