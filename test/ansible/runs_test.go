package ansible_test

import (
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	. "davit.dev/davit/test/harness"
)

const annotation = "ansible.sdk.operatorframework.io/"

func TestConditionsAndTriggers(test *testing.T) {
	o := newOperator(test, "", "- debug: {msg: hello}\n- {debug: {}, when: false}")
	o.start("--max-concurrent-reconciles=1")
	widget := o.add("w", "{}")
	o.Expect(conditions(widget)).To(HaveExactElements(
		And(condition("Running", "True", "Awaiting next reconciliation"), HaveKeyWithValue("reason", "Successful"), HaveKeyWithValue("ansibleResult", And(
			HaveKeyWithValue("ok", int64(1)), HaveKeyWithValue("skipped", int64(1)), HaveKeyWithValue("completion", HaveSuffix("+00:00"))))),
		condition("Successful", "True", "Last reconciliation succeeded"),
		And(condition("Failure", "False", ""), HaveKeyWithValue("reason", ""))))
	o.Expect(os.ReadFile(o.files(widget, "artifacts/latest/stdout"))).To(And(ContainSubstring("hello"), ContainSubstring("PLAY RECAP")))
	o.Expect(filepath.Glob(o.files(widget, "artifacts/latest/job_events/*"))).NotTo(BeEmpty())
	o.logs(`Ansible Task StdOut.*\n(.*\n)?.*"msg": "hello"`)

	o.Log("Labels, annotations and status start no run, and others' status survives one.")
	foreign := map[string]any{"type": "Ready", "status": "True", "observedGeneration": int64(1)}
	o.EditStatus(widget, func() {
		widget.Object["status"] = map[string]any{"mine": "kept", "conditions": append(conditions(widget), foreign)}
	})
	o.set(widget, "b", "metadata", "labels", "a")
	o.set(widget, "b", "metadata", "annotations", "a")
	o.add("behind-in-the-queue", "{}")
	o.Expect(o.runs(widget)).To(Equal(1))
	o.set(widget, "new", "spec", "value")
	o.hasRun(widget, 2)
	o.shows(widget, "Successful", "True", "")
	o.Expect(widget.Object["status"]).To(And(HaveKeyWithValue("mine", "kept"), HaveKeyWithValue("conditions", ContainElement(foreign))))

	o.Log("A bad period is a failure. A good one is a timer, and old artifacts go.")
	o.set(widget, "often", "metadata", "annotations", annotation+"reconcile-period")
	o.set(widget, "newer", "spec", "value")
	o.shows(widget, "Failure", "True", `reconcile-period is "often"`)
	o.Expect(o.runs(widget)).To(Equal(2))
	o.Edit(widget, func() {
		widget.SetAnnotations(map[string]string{annotation + "reconcile-period": "1ms", annotation + "max-runner-artifacts": "2"})
	})
	o.logs(`(?s)(PLAY RECAP.*){8}`)
	o.Expect(o.runs(widget)).To(BeNumerically("<=", 3))
}

func TestAResourceThatLeavesTheSelectorGetsNoRun(test *testing.T) {
	o := newOperator(test, "selector: {matchLabels: {shard: a}}\nreconcilePeriod: 1ms", makeConfigMap)
	o.start("--max-concurrent-reconciles=1")
	leaving, staying := o.widget("leaving", "{}"), o.widget("staying", "{}")
	o.Create(leaving, staying)
	o.set(leaving, "a", "metadata", "labels", "shard")
	o.hasRun(leaving, 2)

	o.set(leaving, "b", "metadata", "labels", "shard")
	o.Eventually(o.files(leaving)).ShouldNot(BeADirectory())
	o.Delete(o.configMap("leaving"))
	o.set(staying, "a", "metadata", "labels", "shard")
	o.hasRun(staying, 3)
	o.Expect(o.Exists(o.configMap("leaving"))).To(BeFalse())
	o.Expect(o.files(leaving)).NotTo(BeADirectory())
}

func TestNewResourcesGoAheadOfTimers(test *testing.T) {
	o := newOperator(test, "reconcilePeriod: 1ms", `- shell: |
    cd {{ playbook_dir }}; echo {{ me }} >> order
    while test -e hold; do touch held; sleep 0.05; done`)
	o.start("--max-concurrent-reconciles=1")
	for _, name := range []string{"a", "b", "c"} {
		o.Create(o.widget(name, "{}"))
	}
	o.hasRun(o.widget("c", "{}"), 1)
	o.write("hold", "")
	o.Eventually(filepath.Join(o.home, "held")).Should(BeAnExistingFile())
	before := o.read("order")
	o.Create(o.widget("new", "{}"))
	// The cache and the queue are fed by one watch.
	url := "http://" + o.logs(`"proxy":"([^"]+)"`) + "/apis/" + o.APIGroup() + "/v1/namespaces/" + o.NS + "/widgets/new"
	o.Eventually(func() bool { return o.call(http.MethodGet, url, "", "").Cached }).Should(BeTrue())
	o.Must(os.Remove(filepath.Join(o.home, "hold")))
	o.Eventually(o.read).WithArguments("order").Should(HavePrefix(before + "new\n"))
}

func TestNothingOfDeletedResourcesStaysOnDisk(test *testing.T) {
	o := newOperator(test, "", `- k8s_info: {kind: ConfigMap, namespace: "{{ here }}", name: absent}`)
	o.start()
	paths := func() (all []string) {
		for _, root := range []string{o.tmp, o.home} {
			_ = filepath.WalkDir(root, func(path string, _ fs.DirEntry, _ error) error { // Files go while it walks.
				all = append(all, path)
				return nil
			})
		}
		return all
	}
	cycle := func(count int) {
		var widgets []*unstructured.Unstructured
		for i := range count {
			widgets = append(widgets, o.widget(fmt.Sprintf("w%d-of-%d", i, count), "{}"))
			o.Create(widgets[i])
		}
		for _, widget := range widgets {
			o.shows(widget, "Successful", "True", "")
			o.Delete(widget)
		}
		o.Eventually(paths).ShouldNot(ContainElement(MatchRegexp(`/ansible-run-|/Widget/`)))
	}
	cycle(1) // This fills the cache of compiled code.
	before := paths()
	cycle(50)
	o.Expect(paths()).To(Equal(before))

	missed, kept := o.add("deleted-while-down", "{}"), o.add("kept", "{}")
	o.stop()
	o.Delete(missed)
	o.start()
	o.Eventually(o.files(missed)).ShouldNot(BeADirectory())
	o.hasRun(kept, 2)
	o.Consistently(o.runs).WithArguments(kept).Should(Equal(2))
}

func TestRequeueAfterEndsThePlayAndKeepsTheFinalizer(test *testing.T) {
	o := newOperator(test, "finalizer: {name: example.com/clean, vars: {going: true}}", `- {requeue_after: {time: 1ms}, when: going is defined}
- {copy: {dest: "{{ playbook_dir }}/went-on", content: ""}, when: going is defined}`)
	o.write("library/requeue_after.py", `from ansible.module_utils.basic import AnsibleModule
module = AnsibleModule({"time": {}})
module.exit_json(period=module.params["time"])`)
	o.start()
	widget := o.add("w", "{}")
	o.Delete(widget)
	o.hasRun(widget, 4)
	o.Expect(conditions(Get(o.T, widget))).To(ContainElements(condition("Running", "True", "Running reconciliation"), condition("Failure", "False", "")))
	o.Expect(filepath.Join(o.home, "went-on")).NotTo(BeAnExistingFile())
}

func TestAConfigFileLeadershipAndMetrics(test *testing.T) {
	o := newOperator(test, "manageStatus: false", "- {debug: {msg: quiet}, tags: [wanted]}\n- fail:")
	probes := o.freeAddress()
	o.write("config.yaml", fmt.Sprintf("\ufeffkind: ControllerManagerConfig\r\nhealth: {healthProbeBindAddress: 'unused:1'}\r\n"+
		"leaderElection: {leaderElect: true, resourceName: lock, resourceNamespace: %s, leaseDuration: 10m, renewDeadline: 5m}\r\n", o.NS))
	o.start("--config=config.yaml", "--health-probe-bind-address="+probes, "--metrics-bind-address="+o.freeAddress(),
		"--ansible-args='--tags wanted'", "--ansible-log-events=Nothing")
	widget := o.widget("w", "{}")
	o.Create(widget)
	o.Eventually(o.metrics).Should(ContainSubstring(`ansible_operator_reconcile_result{GVK="` + o.APIGroup() + `/v1, Kind=Widget",result="succeeded"} 1`))
	o.Expect(Get(o.T, widget).Object).NotTo(HaveKey("status"))
	o.Expect(Get(o.T, &coordinationv1.Lease{ObjectMeta: o.Meta("lock")}).Spec.LeaseDurationSeconds).To(HaveValue(BeEquivalentTo(600)))
	o.Expect(o.call(http.MethodGet, "http://"+probes+"/readyz", "", "").Code).To(Equal(http.StatusOK))
	o.logs("PLAY RECAP")
	o.Expect(o.output.Contents()).NotTo(ContainSubstring("quiet"))

	o.call(http.MethodPost, "http://"+o.logs(`"metricsAPI":"([^"]+)"`)+"/metrics", "", `{"name": "seats", "gauge": {"set": 7}}`)
	o.Expect(strings.Split(o.metrics(), "\n")).To(ContainElements("seats 7", HavePrefix("ansible_operator_build_info{"),
		HavePrefix(`controller_runtime_reconcile_total{controller="widget-v1-controller"`)))
}
