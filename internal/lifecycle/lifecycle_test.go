package lifecycle_test

import (
	"strings"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	"pgregory.net/rapid"

	. "davit.dev/davit/internal/lifecycle"
	"davit.dev/davit/internal/tenancy"
)

func state(text string) State {
	phase, reason, _ := strings.Cut(text, "/")
	return State{Phase: olm.ClusterServiceVersionPhase(phase), Reason: olm.ConditionReason(reason)}
}

var noGroup = &tenancy.Refusal{Reason: olm.CSVReasonNoOperatorGroup, Message: "x"}

func TestNext(t *testing.T) {
	const unhealthy, succeeded = "Failed/ComponentUnhealthy", "Succeeded/InstallSucceeded"
	for _, row := range []struct {
		from  string
		facts Facts
		to    string
	}{
		{"", Facts{}, "Pending/RequirementsUnknown"},
		{"", Facts{Refusal: noGroup}, "Failed/NoOperatorGroup"},
		{succeeded, Facts{Refusal: noGroup, Successor: "b"}, "Failed/NoOperatorGroup"},
		{"Failed/NoOperatorGroup", Facts{}, "Pending/RequirementsUnknown"},

		{"Pending", Facts{NotUpgradeable: "x", InvalidStrategy: "x"}, "Pending/OperatorConditionNotUpgradeable"},
		{"Pending", Facts{InvalidStrategy: "x", Unmet: "x"}, "Failed/InvalidInstallStrategy"},
		{"Pending", Facts{Unmet: "x", BadWebhook: "x"}, "Pending/RequirementsNotMet"},
		{"Pending", Facts{BadWebhook: "x", Conflict: "x"}, "Failed/InvalidWebhookDescription"},
		{"Pending", Facts{Conflict: "x", PredecessorBusy: true}, "Failed/OwnerConflict"},
		{"Pending", Facts{PredecessorBusy: true}, "Pending/RequirementsUnknown"},
		{"Pending", Facts{Successor: "b"}, "InstallReady/AllRequirementsMet"},
		{"Pending", Facts{Successor: "b", Superseded: true}, "Replacing/BeingReplaced"},

		{"InstallReady", Facts{Attempt: &Attempt{Failure: "x", Forbidden: true}}, "Failed/InstallComponentFailedNoRetry"},
		{"InstallReady", Facts{Attempt: &Attempt{Failure: "x"}}, "Failed/InstallComponentFailed"},
		{"InstallReady", Facts{Attempt: &Attempt{}}, "Installing/InstallSucceeded"},

		{"Installing", Facts{InPhase: time.Hour}, succeeded},
		{"Installing", Facts{Waiting: "x", Stalled: "x"}, "Failed/InstallCheckFailed"},
		{"Installing", Facts{Waiting: "x", InPhase: InstallTimeout}, "Failed/InstallCheckFailed"},
		{"Installing", Facts{Waiting: "x", BrokenAPI: "x"}, "Failed/APIServiceInstallFailed"},
		{"Installing", Facts{Waiting: "x", InPhase: time.Minute}, "Installing/InstallWaiting"},
		{"Installing", Facts{Waiting: "x", Stalled: "x", Outdated: "x"}, "InstallReady/ComponentUnhealthy"},
		{"Installing", Facts{Waiting: "x", Unmet: "x"}, "Pending/RequirementsNotMet"},

		{succeeded, Facts{}, succeeded},
		{succeeded, Facts{Successor: "b", Unmet: "x"}, "Replacing/BeingReplaced"},
		{succeeded, Facts{APIFault: "x"}, "Failed/APIServiceResourceIssue"},
		{succeeded, Facts{CertDue: true, APIFault: "x"}, "Pending/NeedsCertRotation"},
		{succeeded, Facts{Unmet: "x", WebhookFault: "x"}, "Failed/RequirementsNotMet"},
		{succeeded, Facts{WebhookFault: "x"}, "Pending/NeedsReinstall"},
		{succeeded, Facts{Missing: "x"}, "Pending/NeedsReinstall"},
		{succeeded, Facts{Outdated: "x"}, "InstallReady/ComponentUnhealthy"},
		{succeeded, Facts{Outdated: "x", BadWebhook: "x"}, "Pending/NeedsReinstall"},
		{succeeded, Facts{Waiting: "x", Outage: time.Minute}, succeeded},
		{succeeded, Facts{Waiting: "x", Outage: OutageTolerance}, unhealthy},
		{succeeded, Facts{Waiting: "x", Stalled: "x"}, "Failed/InstallCheckFailed"},

		{unhealthy, Facts{Successor: "b", FailForward: true, Waiting: "x"}, "Replacing/BeingReplaced"},
		{unhealthy, Facts{Successor: "b", Waiting: "x"}, unhealthy},
		{unhealthy, Facts{Unmet: "x"}, "Pending/RequirementsNotMet"},
		{unhealthy, Facts{APIFault: "x"}, "Pending/APIServiceResourcesNeedReinstall"},
		{unhealthy, Facts{CertDue: true}, "Pending/NeedsCertRotation"},
		{unhealthy, Facts{}, succeeded},
		{unhealthy, Facts{Waiting: "x", Stalled: "x"}, "Failed/InstallCheckFailed"},
		{unhealthy, Facts{Waiting: "x", Missing: "x"}, "Pending/NeedsReinstall"},
		{unhealthy, Facts{Waiting: "x", Stalled: "x", Outdated: "x"}, "InstallReady/ComponentUnhealthy"},
		{"Failed/OwnerConflict", Facts{Conflict: "x", Missing: "x"}, "Failed/OwnerConflict"},
		{"Failed/OwnerConflict", Facts{}, "Pending/RequirementsUnknown"},
		{"Failed/InstallComponentFailedNoRetry", Facts{}, "Pending/DetectedClusterChange"},

		{"Replacing", Facts{Successor: "b"}, "Replacing/BeingReplaced"},
		{"Replacing", Facts{Successor: "b", Collectable: true}, "Deleting/Replaced"},
		{"Replacing", Facts{}, "Pending/NeedsReinstall"},
		{"Deleting/Replaced", Facts{Refusal: noGroup}, "Deleting/Replaced"},
	} {
		next := Next(state(row.from), row.facts)
		next.Message = ""
		NewWithT(t).Expect(next).To(Equal(state(row.to)), "from %s with %+v", row.from, row.facts)
	}
}

func drawFacts(t *rapid.T) Facts {
	rare := func(name string) bool { return rapid.IntRange(0, 4).Draw(t, name) == 4 }
	fault := func(name string) string { return map[bool]string{true: name}[rare(name)] }
	facts := Facts{
		NotUpgradeable: fault("gate"), InvalidStrategy: fault("strategy"), Unmet: fault("unmet"), BadWebhook: fault("webhook"), Conflict: fault("conflict"),
		PredecessorBusy: rare("busy"), Successor: fault("successor"), FailForward: rare("forward"), CertDue: rare("due"),
		APIFault: fault("api"), WebhookFault: fault("hook"), Missing: fault("missing"), Outdated: fault("outdated"), Waiting: fault("waiting"),
	}
	if facts.Successor != "" {
		facts.Superseded, facts.Collectable = rare("superseded"), rare("collectable")
	}
	if facts.Waiting != "" {
		facts.Stalled, facts.Outage = fault("stalled"), time.Duration(rapid.IntRange(0, 3).Draw(t, "outage"))*time.Minute
	}
	return facts
}

// Passes that find the same facts, and cannot change them, must come to report nothing.
func TestNoFactsMakeACSVFlap(t *testing.T) {
	starts := []string{"", "Pending", "InstallReady", "Installing", "Succeeded/InstallSucceeded", "Failed/ComponentUnhealthy", "Failed/OwnerConflict", "Replacing"}
	rapid.Check(t, func(t *rapid.T) {
		current, facts := state(rapid.SampledFrom(starts).Draw(t, "start")), drawFacts(t)
		attempt := &Attempt{Failure: rapid.SampledFrom([]string{"", "refused"}).Draw(t, "failure")}
		for range 4 {
			installs := 0
			path := Run(current, facts, func() Facts {
				if installs++; attempt.Failure == "" {
					facts.CertDue, facts.APIFault, facts.WebhookFault, facts.Missing, facts.Outdated = false, "", "", "", ""
				}
				after := facts
				after.Attempt = attempt
				return after
			})
			if installs > 1 {
				t.Fatal("installed twice in one pass")
			}
			if len(path) == 0 {
				return
			}
			current = path[len(path)-1]
		}
		t.Fatalf("still moving at %+v", current)
	})
}
