package ansible_test

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	. "github.com/onsi/gomega"
)

func TestAFailureShowsOnItsResourceAndTheOthersGoOn(test *testing.T) {
	o := newOperator(test, "", `- {fail: {msg: ignored}, ignore_errors: true}
- block: [{fail: {msg: "first \e[2J"}, when: mode != 'fine'}]
  rescue: [{fail: {msg: second}, when: mode == 'fails'}]
- name: Kill the playbook
  shell: sleep 600 & echo $! > {{ playbook_dir }}/orphan; kill -9 $PLAYBOOK; wait
  environment: {PLAYBOOK: "{{ lookup('pipe', 'cut -d\" \" -f4 /proc/$PPID/stat') }}"}
  when: mode == 'killed'`)
	o.write("broken.yml", "- hosts: localhost\n  tasks: [\n")
	o.write("watches.yaml", o.read("watches.yaml")+"- {version: v1, kind: PersistentVolumeClaim, playbook: broken.yml}\n")
	o.start()

	fails := o.widget("fails", "{mode: fails}")
	o.Create(fails)
	o.shows(fails, "Failure", "True", "")
	o.Expect(conditions(fails)).To(ContainElement(And(HaveKeyWithValue("message", "first \uFFFD[2J\nsecond"),
		HaveKeyWithValue("reason", "Failed"), HaveKeyWithValue("ansibleResult", HaveKeyWithValue("failures", int64(1))))))
	o.hasRun(fails, 2)
	o.set(fails, "rescued", "spec", "mode")
	o.shows(fails, "Successful", "True", "")
	o.shows(fails, "Failure", "False", "")

	killed := o.widget("killed", "{mode: killed}")
	o.Create(killed)
	o.shows(killed, "Failure", "True", "killed by signal 9")
	orphan := strings.TrimSpace(o.read("orphan"))
	o.Delete(killed)
	o.Eventually(o.processes).ShouldNot(ContainElement(orphan))

	unparsed := o.FromYAML(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: c}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1}}}}`)
	o.Create(unparsed)
	o.shows(unparsed, "Failure", "True", "broken.yml")

	o.add("fine", "{mode: fine}")
	o.Expect(o.output.Contents()).NotTo(ContainSubstring("\x1b"))
}

func TestAFinalizerStaysUntilItsPlaySucceeds(test *testing.T) {
	o := newOperator(test, "vars: {a: watch, b: watch}\nfinalizer: {name: example.com/clean, vars: {b: finalizer}}", `- when: b == 'finalizer'
  block:
  - include_tasks: steps.yml
  - copy: {dest: "{{ playbook_dir }}/cleaned", content: "{{ a }} {{ b }}"}`)
	o.start()
	widget := o.add("w", "{}")
	o.Expect(widget.GetFinalizers()).To(Equal([]string{"example.com/clean"}))
	// A task that cannot make its directory aborts the play, and is not counted as failed.
	o.write("steps.yml", "- {ping: {}, vars: {ansible_remote_tmp: /dev/null/tmp, ansible_pipelining: false}}")
	o.Delete(widget)
	o.shows(widget, "Failure", "True", "Failed to create temporary directory")
	o.Expect(conditions(widget)).To(ContainElement(And(condition("Failure", "True", ""), HaveKeyWithValue("ansibleResult", HaveKeyWithValue("failures", int64(0))))))

	o.write("steps.yml", "- no_such_module: {}")
	o.shows(widget, "Failure", "True", "no_such_module")
	o.Expect(widget.GetFinalizers()).To(HaveLen(1))

	o.write("steps.yml", "[]")
	o.Gone(widget)
	o.Expect(o.read("cleaned")).To(Equal("watch finalizer"))
}

func TestStoppingLetsRunsFinishAndThenKillsWhatIsLeft(test *testing.T) {
	o := newOperator(test, "", `- {command: sleep 600, async: 600, poll: 0}
- shell: cd {{ playbook_dir }}; setsid sleep 600 >/dev/null 2>&1 & touch {{ me }}.began; until test -e {{ me }}.go; do sleep 0.1; done
`+makeConfigMap)
	o.start("--graceful-shutdown-timeout=5m")
	o.Create(o.widget("patient", "{}"))
	o.Eventually(filepath.Join(o.home, "patient.began")).Should(BeAnExistingFile())
	o.Must(o.process.Process.Signal(syscall.SIGTERM))
	o.logs("Stopping and waiting")
	o.write("patient.go", "")
	o.Must(o.process.Wait())
	o.Expect(o.Exists(o.configMap("patient"))).To(BeTrue())
	o.Expect(o.processes()).To(BeEmpty())

	o.Delete(o.widget("patient", "{}"))
	o.Create(o.widget("stuck", "{}"))
	began := filepath.Join(o.home, "stuck.began")
	o.start()
	o.Eventually(began).Should(BeAnExistingFile())
	o.stop()
	o.Expect(o.processes()).To(BeEmpty())
	o.Expect(filepath.Glob(filepath.Join(o.tmp, "ansible-[pr]*"))).To(BeEmpty())

	o.Must(os.Remove(began))
	o.start()
	o.Eventually(began).Should(BeAnExistingFile())
	o.Must(o.process.Process.Kill())
	o.Expect(o.process.Wait()).To(MatchError(ContainSubstring("killed")))
	o.Eventually(o.processes).Should(BeEmpty())
}

func TestTheWarmPythonIsStartedAgainIfItDies(test *testing.T) {
	o := newOperator(test, "", "- meta: noop")
	o.start()
	for _, process := range o.processes() {
		if pid, _ := strconv.Atoi(process); pid != o.process.Process.Pid {
			o.Must(syscall.Kill(pid, syscall.SIGKILL))
		}
	}
	o.add("w", "{}")
}

func TestABadStartNamesItsCause(test *testing.T) {
	o := newOperator(test, "reconcilePeriod: soon", "[]")
	o.write("good.yaml", "[]")
	o.write("config.yaml", "leaderElection: {leaseDuration: long}")
	for cause, args := range map[string][]string{
		`watches.yaml: line 5: reconcilePeriod: time: invalid duration "soon"`: nil,
		"absent.yaml: no such file":     {"--watches-file=absent.yaml"},
		"needs --metrics-secure":        {"--metrics-require-rbac"},
		"none of the others can be":     {"--leader-elect", "--enable-leader-election"},
		"Unterminated double-quoted":    {`--ansible-args=--tags "a`},
		`config.yaml: invalid argument`: {"--config=config.yaml"},
		"LeaderElectionID must be":      {"--watches-file=good.yaml", "--leader-elect", "--leader-election-namespace=default"},
	} {
		command := o.command(args...)
		output, _ := command.CombinedOutput()
		o.Expect(string(output)).To(ContainSubstring(cause))
		o.Expect(command.ProcessState.ExitCode()).To(Equal(1))
	}
}
