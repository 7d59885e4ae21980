package runner

import (
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"time"
	"unicode"
)

// maxMessageSize keeps a failure within what a condition may hold.
const maxMessageSize = 32000

// Event is a line from a run: something that the playbook did or, with Exit, its end.
type Event struct {
	Name   string `json:"event"`
	Stdout string `json:"stdout"`
	Data   struct {
		Play         string          `json:"play,omitempty"`
		Task         string          `json:"task,omitempty"`
		Action       string          `json:"task_action,omitempty"`
		Host         string          `json:"host,omitempty"`
		Result       json.RawMessage `json:"res,omitempty"`
		IgnoreErrors bool            `json:"ignore_errors,omitempty"`
		Period       string          `json:"period,omitempty"`
		Recap
	} `json:"event_data"`
	// Exit is negative for a signal.
	Exit *int `json:"exit,omitempty"`
}

// Recap counts tasks by host.
type Recap struct {
	OK       map[string]int64 `json:"ok,omitempty"`
	Changed  map[string]int64 `json:"changed,omitempty"`
	Skipped  map[string]int64 `json:"skipped,omitempty"`
	Failures map[string]int64 `json:"failures,omitempty"`
}

// Outcome is how a run ended.
type Outcome struct {
	// Failure is empty unless the run failed.
	Failure string
	// Recap is nil if Ansible did not get that far.
	Recap *Recap
	// RequeueAfter is set if the playbook ended by asking for another run.
	RequeueAfter *time.Duration

	exit     *int
	period   *string
	failures []string
	// aborted is set if the failure is not, or not only, that of a task.
	aborted bool
}

func (e Event) failed() bool {
	return (e.Name == "runner_on_failed" || e.Name == "runner_on_unreachable") && !e.Data.IgnoreErrors
}

func (o *Outcome) add(event Event) {
	switch {
	case event.Name == "playbook_on_stats":
		o.Recap = &event.Data.Recap
	case event.Name == "requeue_after":
		o.period = &event.Data.Period
	case event.failed():
		var result struct{ Msg, Reason string }        // A failed include gives a reason.
		_ = json.Unmarshal(event.Data.Result, &result) // A message can be of any type.
		o.failures = append(o.failures, cmp.Or(result.Msg, result.Reason, "unknown playbook failure"))
	}
}

// conclude goes by the exit code: the recap misses errors that abort a play, and events include failures that were rescued.
func (o *Outcome) conclude(output string) {
	switch {
	case o.exit == nil:
		o.abort("Ansible was killed")
	case *o.exit < 0:
		o.abort(fmt.Sprintf("Ansible was killed by signal %d (%s)", -*o.exit, syscall.Signal(-*o.exit)))
	case o.period != nil:
		if period, err := time.ParseDuration(*o.period); err != nil {
			o.abort("requeue_after: " + err.Error())
		} else {
			o.RequeueAfter = &period
		}
	case *o.exit == 0:
	case len(o.failures) > 0 && o.Recap != nil && len(o.Recap.Failures) > 0:
		o.Failure = strings.Join(o.failures, "\n")
	default:
		o.abort(strings.Join(append(o.failures, cmp.Or(lastError(printable(output)), fmt.Sprintf("Ansible ended with status %d", *o.exit))), "\n"))
	}
	if len(o.Failure) > maxMessageSize {
		o.Failure = o.Failure[:maxMessageSize] + "..."
	}
	o.Failure = printable(o.Failure)
}

func (o *Outcome) abort(message string) { o.Failure, o.aborted = message, true }

var (
	errorStart = regexp.MustCompile(`(?m)^(ERROR!|\[ERROR\]:|ansible-playbook: error:) `)
	errorEnd   = regexp.MustCompile(`\n(PLAY|TASK|usage:) `)
)

// lastError finds what Ansible printed about an error that belongs to no task.
func lastError(output string) string {
	starts := errorStart.FindAllStringIndex(output, -1)
	if starts == nil {
		return ""
	}
	return strings.TrimSpace(errorEnd.Split(output[starts[len(starts)-1][1]:], 2)[0])
}

// printable keeps a resource's text from steering the terminal of whoever reads it.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			return unicode.ReplacementChar
		}
		return r
	}, colour.ReplaceAllString(text, ""))
}

var colour = regexp.MustCompile("\x1b\\[[0-9;]*m")
