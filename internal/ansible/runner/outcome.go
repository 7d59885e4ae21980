package runner

import (
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"syscall"
	"time"
)

// maxMessageSize keeps a failure within what a condition may hold.
const maxMessageSize = 32000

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
