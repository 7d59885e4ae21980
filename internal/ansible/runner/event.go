package runner

import "encoding/json"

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

func (e Event) failed() bool {
	return (e.Name == "runner_on_failed" || e.Name == "runner_on_unreachable") && !e.Data.IgnoreErrors
}
