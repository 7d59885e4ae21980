package watches_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"pgregory.net/rapid"

	"davit.dev/davit/internal/ansible/watches"
)

// project changes to a directory with a playbook and some roles.
func project(t *testing.T) string {
	dir := t.TempDir()
	t.Chdir(dir)
	t.Setenv("GIVEN", "value")
	t.Setenv("ANSIBLE_ROLES_PATH", "absent:elsewhere")
	t.Setenv("ANSIBLE_COLLECTIONS_PATH", "collections")
	for _, path := range []string{"play.yml", "roles/local", "elsewhere/roles/far", "collections/ansible_collections/a/b/roles/c"} {
		NewWithT(t).Expect(os.MkdirAll(path, 0o700)).To(Succeed())
	}
	return dir
}

func load(text string) ([]*watches.Watch, error) {
	if err := os.WriteFile("watches.yaml", []byte(text), 0o600); err != nil {
		return nil, err
	}
	return watches.Load("watches.yaml")
}

const full = `- &first
  group: example.com
  version: v1
  kind: A
  role: local
  reconcilePeriod: 90s
  manageStatus: False
  markUnsafe: no
  unknown: ignored
  vars: {set: $GIVEN, unset: "$MISSING", flag: yes, big: 9007199254740993}
  selector: {matchExpressions: [{key: shard, operator: Exists}]}
  finalizer: {name: example.com/f, vars: {state: absent}}
- {version: v1, kind: Secret, role: far, playbook: play.yml}
- {<<: *first, kind: B, role: far}
- {<<: *first, kind: C, role: a.b.c}
`

func TestValuesAndDefaults(t *testing.T) {
	g, dir := NewWithT(t), project(t)
	all, err := load(full)
	g.Expect(err).NotTo(HaveOccurred())
	first, plain := all[0], all[1]
	g.Expect(first).To(And(HaveField("ReconcilePeriod", 90*time.Second), HaveField("ManageStatus", false), HaveField("MarkUnsafe", false)))
	g.Expect(json.Marshal(first.Vars)).To(BeEquivalentTo(`{"big":9007199254740993,"flag":true,"set":"value","unset":"${MISSING}"}`))
	g.Expect(first.Selector.Matches(labels.Set{})).To(BeFalse())
	g.Expect(first.Finalizer.Play).To(Equal(watches.Play{Role: filepath.Join(dir, "roles/local"), Vars: map[string]any{"state": "absent"}}))
	g.Expect(*plain).To(Equal(watches.Watch{
		GroupVersionKind: schema.GroupVersionKind{Version: "v1", Kind: "Secret"}, Play: watches.Play{Playbook: filepath.Join(dir, "play.yml")},
		Selector: labels.Everything(), MaxRunnerArtifacts: 20, ManageStatus: true, WatchDependentResources: true, SnakeCaseParameters: true, MarkUnsafe: true,
	}))
	g.Expect(all[2].Role).To(Equal(filepath.Join(dir, "elsewhere/roles/far")))
	g.Expect(all[3].Role).To(Equal(filepath.Join(dir, "collections/ansible_collections/a/b/roles/c")))
	g.Expect(load("---\n# Nothing yet.\n")).To(BeEmpty())
}

func TestAFaultNamesItsLineAndCause(t *testing.T) {
	project(t)
	const start = "# A comment.\n- version: v1\n  kind: A\n"
	const good = start + "  role: local\n"
	for text, want := range map[string]string{
		start:                                 "line 2: role: a role or a playbook is required",
		start + "  role: lost\n":              "line 4: role: not found at absent/lost or ",
		start + "  playbook: lost.yml\n":      "line 4: playbook: not found at lost.yml",
		start + "\trole: local\n":             "line 4: found a tab character",
		good + "  vars: {a: b\n" + good:       "line 5: did not find expected ',' or '}'",
		good + " role: far\n" + good:          "line 5: did not find expected '-' indicator",
		good + "  vars: *absent\n" + good:     "line 5: unknown anchor",
		good + "  role: far\n":                `line 5: mapping key "role" already defined at line 4`,
		good + "  Role: far\n":                "line 5: role: is given twice",
		good + "  manageStatus: maybe\n":      `line 5: manageStatus: unexpected string in "maybe"`,
		good + "  reconcilePeriod: 30\n":      "line 5: reconcilePeriod: unexpected number in 30",
		good + "  reconcilePeriod: -1s\n":     "line 5: reconcilePeriod: -1s is negative",
		good + "  group: ../up\n":             `line 5: group: "../up"`,
		good + "  finalizer: {role: local}\n": "line 5: finalizer: needs a name",
		good + "  finalizer: {name: a}\n":     "line 5: finalizer: needs a playbook, a role or vars",
		good + good:                           "line 7: kind: /v1, Kind=A is already watched on line 2",
		good + "---\n" + good:                 "line 7: a second document",
		good + "- text\n":                     "line 5: expected a watch",
		good + "-\n":                          "line 5: version: is required",
		good + "  vars: {a: .inf}\n":          "line 2: ",
		"version: v1\n":                       "line 1: expected a list",
		"- {version: v1, role: local}":        "line 1: kind: is required",
		good + strings.Repeat("#\n", 1<<19):   "larger than 1 MiB",
		good + "  selector: {matchExpressions: [{key: a, operator: Near}]}\n": `line 5: selector: "Near" is not a valid`,
	} {
		_, err := load(text)
		NewWithT(t).Expect(err).To(MatchError(And(HavePrefix("watches.yaml: "), ContainSubstring(want))))
	}
}

func TestHowAFileIsSavedMakesNoDifference(t *testing.T) {
	project(t)
	want, err := load(full)
	NewWithT(t).Expect(err).NotTo(HaveOccurred())
	rapid.Check(t, func(t *rapid.T) {
		pick := func(choices ...string) string { return rapid.SampledFrom(choices).Draw(t, "part") }
		text := pick("", "\ufeff") + pick("", "---\n", "---\n---\n", "# Über\n\n")
		for line := range strings.Lines(full) {
			text += strings.TrimSuffix(line, "\n") + pick("\n", "  \n", " # note\n", "\n\n", "\n# note\n")
		}
		text = strings.ReplaceAll(text+pick("", "---\n", "...\n"), "\n", pick("\n", "\r\n"))
		NewWithT(t).Expect(load(text)).To(Equal(want))
	})
}

func FuzzLoad(f *testing.F) {
	f.Add(strings.ReplaceAll(full, "role: local", "playbook: ."))
	f.Fuzz(func(t *testing.T, text string) {
		t.Chdir(t.TempDir())
		all, _ := load(text)
		for _, watch := range all {
			if watch.Kind == "" || watch.Playbook+watch.Role == "" || watch.Selector == nil {
				t.Fatalf("%+v cannot run", watch)
			}
		}
	})
}
