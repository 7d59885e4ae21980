package controller

import (
	"slices"
	"strings"
	"time"

	"davit.dev/davit/internal/ansible/runner"
)

// Scripts wait on these, so they keep their oddities: Running is True at rest, and Successful is False during every run.
const (
	typeRunning    = "Running"
	typeSuccessful = "Successful"
	typeFailure    = "Failure"

	notStarted = "The run could not start: "
)

type condition = map[string]any

// conditions are a status's, as plain values, so that others' keep all their fields.
type conditions struct {
	list []any
	now  time.Time
}

func (c *conditions) running() {
	c.turnOff(typeSuccessful)
	c.set(typeRunning, "True", "Running", "Running reconciliation", nil)
}

// started withdraws couldNotStart, which is all that is written where playbooks keep the status themselves.
func (c *conditions) started() {
	if message, _ := c.find(typeFailure)["message"].(string); strings.HasPrefix(message, notStarted) {
		c.set(typeFailure, "False", "", "", nil)
	}
}

func (c *conditions) finished(outcome *runner.Outcome) {
	var result map[string]any
	if recap := outcome.Recap; recap != nil {
		const host = "localhost"
		result = map[string]any{
			"ok": recap.OK[host], "changed": recap.Changed[host], "skipped": recap.Skipped[host], "failures": recap.Failures[host],
			"completion": c.now.Format("2006-01-02T15:04:05.000000-07:00"),
		}
	}
	if outcome.Failure != "" {
		c.turnOff(typeRunning)
		c.set(typeFailure, "True", "Failed", outcome.Failure, result)
		c.set(typeSuccessful, "False", "", "", nil)
		return
	}
	c.set(typeRunning, "True", "Successful", "Awaiting next reconciliation", result)
	c.set(typeSuccessful, "True", "Successful", "Last reconciliation succeeded", nil)
	c.set(typeFailure, "False", "", "", nil)
}

func (c *conditions) couldNotStart(cause error) {
	c.turnOff(typeRunning)
	c.turnOff(typeSuccessful)
	c.set(typeFailure, "True", "Failed", notStarted+cause.Error(), nil)
}

func (c *conditions) index(kind string) int {
	return slices.IndexFunc(c.list, func(item any) bool {
		fields, _ := item.(condition)
		return fields["type"] == kind
	})
}

func (c *conditions) find(kind string) condition {
	if i := c.index(kind); i >= 0 {
		return c.list[i].(condition)
	}
	return nil
}

func (c *conditions) turnOff(kind string) {
	if old := c.find(kind); old != nil {
		reason, _ := old["reason"].(string)
		message, _ := old["message"].(string)
		result, _ := old["ansibleResult"].(map[string]any)
		c.set(kind, "False", reason, message, result)
	}
}

func (c *conditions) set(kind, status, reason, message string, result map[string]any) {
	next := condition{"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": c.now.Format(time.RFC3339)}
	if result != nil {
		next["ansibleResult"] = result
	}
	if old := c.find(kind); old != nil {
		if old["status"] == status {
			if old["reason"] == reason && kind != typeFailure {
				return
			}
			if since := old["lastTransitionTime"]; since != nil {
				next["lastTransitionTime"] = since
			}
		}
		i := c.index(kind)
		c.list = slices.Delete(c.list, i, i+1)
	}
	c.list = append(c.list, next)
}
