package runner

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode/utf8"

	. "github.com/onsi/gomega"
)

func TestWhatAFailureSays(t *testing.T) {
	const cleanRecap, failedRecap = `{"event": "playbook_on_stats"}`, `{"event": "playbook_on_stats", "event_data": {"failures": {"localhost": 1}}}`
	failed := func(result string) string {
		return `{"event": "runner_on_failed", "event_data": {"res": ` + result + `}}`
	}
	for _, c := range []struct {
		exit   int
		events []string
		output string
		want   OmegaMatcher
	}{
		{0, []string{failed(`{"msg": "rescued"}`), cleanRecap}, "", BeEmpty()},
		{2, []string{failed(`{"msg": ["a"]}`), failed(`{"reason": "b"}`), failedRecap}, "", Equal("unknown playbook failure\nb")},
		{2, []string{cleanRecap}, "TASK [a]\nERROR! no such role\n\nPLAY RECAP ***\nfailed=0", Equal("no such role")},
		{4, nil, "\x1b[0;31m[ERROR]: bad YAML\x1b[0m\nline 2", Equal("bad YAML\nline 2")},
		{250, nil, "", Equal("Ansible ended with status 250")},
		{0, []string{`{"event": "requeue_after", "event_data": {"period": "5"}}`}, "", ContainSubstring("missing unit")},
		{2, []string{failed(`{"msg": "x` + strings.Repeat("é", 1<<20) + `"}`), failedRecap}, "",
			Satisfy(func(text string) bool { return len(text) < 32768 && utf8.ValidString(text) })},
	} {
		g := NewWithT(t)
		outcome := Outcome{exit: &c.exit}
		for _, line := range c.events {
			var event Event
			g.Expect(json.Unmarshal([]byte(line), &event)).To(Succeed())
			outcome.add(event)
		}
		outcome.conclude(c.output)
		g.Expect(outcome.Failure).To(c.want)
	}
}
