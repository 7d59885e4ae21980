package ansible_test

import (
	"encoding/json"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
)

// report writes the variable "facts" where the test can read it.
const report = `
- copy: {dest: "{{ lookup('env', 'HOME') }}/{{ ansible_operator_meta.name }}.json", content: "{{ facts | to_json }}"}`

func (o *operator) reported(name string) (facts map[string]any) {
	o.Helper()
	o.Must(json.Unmarshal([]byte(o.read(name+".json")), &facts))
	return facts
}

func TestASpecIsTextUnlessTheWatchSaysOtherwise(test *testing.T) {
	for watch, want := range map[string]map[string]any{
		"":                  {"value": "{{ 6 * 7 }}!", "key": "{{6*7}}!", "whole": "{{ 6 * 7 }}!", "setting": "unset"},
		"markUnsafe: false": {"value": "42!", "key": "42!", "whole": "42!", "setting": "set"},
	} {
		test.Run(watch, func(test *testing.T) {
			o := newOperator(test, watch, `- set_fact:
    key: "{{ by_name | list | first }}"
- set_fact:
    facts:
      value: "{{ some_text }}"
      key: "{{ key }}"
      whole: "{{ lookup('vars', '_' + lookup('env', 'GROUP') | replace('.', '_') + '_widget').spec.someText }}"
      setting: "{{ ansible_user | default('unset') }}"`+report)
			o.start()
			o.add("w", `{someText: "{{ 6 * 7 }}!", byName: {"{{6*7}}!": 1}, ansibleUser: set}`)
			o.Expect(o.reported("w")).To(Equal(want))
		})
	}
}

// probe tells how it was started, and leaves marks wherever a Python process can.
const probe = `import os, sys, json, yaml
from ansible.module_utils.basic import AnsibleModule
from ansible.module_utils.origin import ORIGIN
module = AnsibleModule({})
forked = "davit_runner" in sys.modules
seen = [getattr(yaml, "mark", None), os.environ.get("MARK"), os.path.exists(os.environ["TMPDIR"] + "/mark")]
yaml.mark = os.environ["MARK"] = "left"
open(os.environ["TMPDIR"] + "/mark", "w")
module.exit_json(facts=dict(forked=forked, seen=seen, origin=ORIGIN, given=os.environ.get("GIVEN")))`

func TestForkedModulesShareNothing(test *testing.T) {
	o := newOperator(test, "", "")
	for _, role := range []string{"one", "two"} {
		o.write("roles/"+role+"/library/probe.py", probe)
		o.write("roles/"+role+"/module_utils/origin.py", "ORIGIN = '"+role+"'")
		o.write("roles/"+role+"/tasks/main.yml", `- include_role: {name: sibling}
- {probe: {}, register: result, environment: "{{ variables }}"}
- set_fact: {facts: "{{ result.facts }}"}`+report)
	}
	o.write("roles/sibling/tasks/main.yml", "- assert: {that: facts is undefined}")
	o.write("watches.yaml", `- {group: $GROUP, version: v1, kind: Widget, role: one, snakeCaseParameters: no, finalizer: {name: example.com/two, role: two}}`)
	o.start("--max-concurrent-reconciles=1")
	facts := func(forked bool, origin string, given any) map[string]any {
		return map[string]any{"forked": forked, "origin": origin, "given": given, "seen": []any{nil, nil, false}}
	}
	const awkward = `it's "$(quoted)" && sleep 0`
	first := o.add("first", `{variables: {GIVEN: '`+strings.ReplaceAll(awkward, "'", "''")+`'}}`)
	o.Expect(o.reported("first")).To(Equal(facts(true, "one", awkward)))
	o.add("second", "{variables: {}}")
	o.Expect(o.reported("second")).To(Equal(facts(true, "one", nil)))
	o.add("new-interpreter", "{variables: {PYTHONPATH: /nowhere}}")
	o.Expect(o.reported("new-interpreter")).To(Equal(facts(false, "one", nil)))
	o.Delete(first)
	o.Gone(first)
	o.Expect(o.reported("first")).To(Equal(facts(true, "two", awkward)))
}

func TestARoleGetsFactsAndItsOwnPlugins(test *testing.T) {
	o := newOperator(test, "", "")
	o.env = append(o.env, "ANSIBLE_GATHERING=implicit")
	o.write("watches.yaml", "- {group: $GROUP, version: v1, kind: Widget, role: own}")
	o.write("far/roles/own/filter_plugins/core.py", "class FilterModule:\n  def filters(self): return {'shout': str.upper}")
	o.write("far/roles/own/tasks/main.yml", `- set_fact: {facts: {system: "{{ ansible_facts.system | shout }}"}}`+report)
	o.start("--ansible-roles-path=far", "--ansible-log-events=everything")
	o.add("w", "{}")
	o.Expect(o.reported("w")).To(Equal(map[string]any{"system": "LINUX"}))
	o.logs(`"event":"runner_on_ok".*"task":"Gathering Facts"`)
}
