// Package lifecycle decides a CSV's phase from what is known of it.
package lifecycle

import (
	"cmp"
	"time"

	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"

	"davit.dev/davit/internal/tenancy"
)

const (
	// InstallTimeout is how long a CSV may be Installing.
	InstallTimeout = 5 * time.Minute
	// OutageTolerance is how long a part of a Succeeded CSV may be unavailable.
	OutageTolerance = 2 * time.Minute
)

// State is a CSV's phase with its explanation.
type State struct {
	Phase   olm.ClusterServiceVersionPhase
	Reason  olm.ConditionReason
	Message string
}

// Facts are what was gathered about a CSV. A string describes a fault, and is empty when there is none.
type Facts struct {
	Refusal *tenancy.Refusal

	NotUpgradeable, InvalidStrategy, Unmet, BadWebhook, Conflict string

	// PredecessorBusy says that the CSV replaces one that has not stepped aside.
	PredecessorBusy bool
	// Successor names the CSV that replaces this one.
	Successor string
	// Superseded says that the successor has taken over, whatever became of this CSV.
	Superseded bool
	// GivenUp says that a plan has put the successor in this CSV's place, so that nothing is done for it any more.
	GivenUp bool
	// Paused forbids any write to the CSV's objects.
	Paused bool
	// Collectable says that this is the oldest of its chain and that its replacement has succeeded.
	Collectable bool
	FailForward bool

	// Drift is what only installing again puts right.
	CertDue                                   bool
	APIFault, WebhookFault, Missing, Outdated string

	// Waiting is why the operator is not healthy. Stalled is set too if a Deployment passed its progress deadline,
	// and BrokenAPI if an owned API answers discovery with an error.
	Waiting, Stalled, BrokenAPI string
	// Outage is how long a part has been unavailable, and InPhase how long the CSV has had its phase.
	Outage, InPhase time.Duration

	// Attempt is set once this pass has tried to install.
	Attempt *Attempt
}

// Attempt is the result of writing a CSV's objects.
type Attempt struct {
	Failure   string
	Forbidden bool
}

// Run takes a CSV as far as it can go, and returns each state that it enters. The last may differ from start in its message alone.
// Install is called at most once; it writes the CSV's objects and returns the facts after that.
func Run(start State, facts Facts, install func() Facts) []State {
	var path []State
	for state := start; ; {
		if state.Phase == olm.CSVPhaseInstallReady && facts.Attempt == nil && facts.Refusal == nil && !facts.Superseded && !facts.Paused {
			facts = install()
		}
		if state.Phase != start.Phase || facts.Attempt != nil {
			facts.InPhase = 0
		}
		next := Next(state, facts)
		if next.Phase != state.Phase || next.Reason != state.Reason {
			path, state = append(path, next), next
			continue
		}
		// A retry that fails as before has nothing to report.
		if len(path) == 0 || next.Phase == olm.CSVPhaseFailed && start.Phase == olm.CSVPhaseFailed && next.Reason == start.Reason {
			if next == start {
				return nil
			}
			return []State{next}
		}
		path[len(path)-1] = next
		return path
	}
}

// Next is one step. It returns the same phase and reason when there is nowhere to go.
func Next(s State, f Facts) State {
	switch {
	case s.Phase == olm.CSVPhaseDeleting:
		return s
	case f.Refusal != nil && !f.GivenUp:
		return failed(f.Refusal.Reason, f.Refusal.Message)
	case f.Superseded && s.Phase != olm.CSVPhaseReplacing:
		return replacing(f)
	}
	switch s.Phase {
	case olm.CSVPhasePending:
		return fromPending(s, f)
	case olm.CSVPhaseInstallReady:
		return fromInstallReady(s, f)
	case olm.CSVPhaseInstalling:
		return fromInstalling(f)
	case olm.CSVPhaseSucceeded:
		return fromSucceeded(s, f)
	case olm.CSVPhaseFailed:
		return fromFailed(s, f)
	case olm.CSVPhaseReplacing:
		return fromReplacing(f)
	}
	return unchecked
}

var (
	unchecked = pending(olm.CSVReasonRequirementsUnknown, "requirements not yet checked")
	succeeded = State{olm.CSVPhaseSucceeded, olm.CSVReasonInstallSuccessful, "install strategy completed with no errors"}
)

func pending(reason olm.ConditionReason, message string) State {
	return State{olm.CSVPhasePending, reason, message}
}

func failed(reason olm.ConditionReason, message string) State {
	return State{olm.CSVPhaseFailed, reason, message}
}

func replacing(f Facts) State {
	return State{olm.CSVPhaseReplacing, olm.CSVReasonBeingReplaced, "being replaced by csv: " + f.Successor}
}

// refused returns the failure of a CSV that must not be installed as it is.
func refused(f Facts) (State, bool) {
	switch {
	case f.InvalidStrategy != "":
		return failed(olm.CSVReasonInvalidStrategy, "install strategy invalid: "+f.InvalidStrategy), true
	case f.Unmet != "":
		return pending(olm.CSVReasonRequirementsNotMet, "one or more requirements couldn't be found: "+f.Unmet), true
	case f.BadWebhook != "":
		return failed(olm.CSVReasonInvalidWebhookDescription, f.BadWebhook), true
	case f.Conflict != "":
		return failed(olm.CSVReasonOwnerConflict, f.Conflict), true
	}
	return State{}, false
}

func fromPending(s State, f Facts) State {
	if f.NotUpgradeable != "" {
		return pending(olm.CSVReasonOperatorConditionNotUpgradeable, "operator is not upgradeable: "+f.NotUpgradeable)
	}
	if state, is := refused(f); is {
		return state
	}
	if f.PredecessorBusy {
		return pending(olm.CSVReasonRequirementsUnknown, "waiting for the csv that this one replaces to succeed and step aside")
	}
	if f.Attempt != nil || f.Paused {
		return s
	}
	return State{olm.CSVPhaseInstallReady, olm.CSVReasonRequirementsMet, "all requirements found, attempting install"}
}

func fromInstallReady(s State, f Facts) State {
	switch {
	case f.Attempt == nil:
		return s
	case f.Attempt.Forbidden:
		return failed(olm.CSVReasonComponentFailedNoRetry, "install strategy failed: "+f.Attempt.Failure)
	case f.Attempt.Failure != "":
		return failed(olm.CSVReasonComponentFailed, "install strategy failed: "+f.Attempt.Failure)
	}
	return State{olm.CSVPhaseInstalling, olm.CSVReasonInstallSuccessful, "waiting for install components to report healthy"}
}

// repair returns the way to a reinstall, if one is called for. An edit goes through Pending
// only if it may have made the CSV unfit to install.
func repair(f Facts) (State, bool) {
	_, unfit := refused(f)
	switch {
	case f.Attempt != nil, f.Paused:
		return State{}, false
	case f.CertDue:
		return pending(olm.CSVReasonNeedsCertRotation, "CSV owns resources that require a cert refresh"), true
	case f.APIFault != "":
		return pending(olm.CSVReasonAPIServiceResourcesNeedReinstall, f.APIFault), true
	case f.WebhookFault != "":
		return pending(olm.CSVReasonNeedsReinstall, "calculated deployment install is bad: "+f.WebhookFault), true
	case f.Missing != "", f.Outdated != "" && unfit:
		return pending(olm.CSVReasonNeedsReinstall, "installing: "+cmp.Or(f.Missing, f.Outdated)), true
	case f.Outdated != "":
		return State{olm.CSVPhaseInstallReady, olm.CSVReasonComponentUnhealthy, "installing: " + f.Outdated}, true
	}
	return State{}, false
}

func fromInstalling(f Facts) State {
	if state, is := repair(f); is {
		return state
	}
	switch {
	case f.Unmet != "" && f.Attempt == nil:
		return pending(olm.CSVReasonRequirementsNotMet, "requirements not met: "+f.Unmet)
	case f.Waiting == "":
		return succeeded
	case f.Stalled != "":
		return failed(olm.CSVReasonInstallCheckFailed, "install failed: "+f.Stalled)
	case f.BrokenAPI != "":
		return failed(olm.CSVReasonAPIServiceInstallFailed, f.BrokenAPI)
	case f.InPhase >= InstallTimeout:
		return failed(olm.CSVReasonInstallCheckFailed, "install timeout")
	}
	return State{olm.CSVPhaseInstalling, olm.CSVReasonWaiting, f.Waiting}
}

func fromSucceeded(s State, f Facts) State {
	reinstall, drifted := repair(f)
	switch {
	case f.Successor != "":
		return replacing(f)
	case f.Attempt != nil:
		return s
	case reinstall.Reason == olm.CSVReasonAPIServiceResourcesNeedReinstall:
		return failed(olm.CSVReasonAPIServiceResourceIssue, f.APIFault)
	case f.Unmet != "":
		return failed(olm.CSVReasonRequirementsNotMet, "requirements no longer met: "+f.Unmet)
	case drifted:
		return reinstall
	case f.Stalled != "":
		return failed(olm.CSVReasonInstallCheckFailed, "install failed: "+f.Stalled)
	case f.Waiting != "" && f.Outage >= OutageTolerance:
		return failed(olm.CSVReasonComponentUnhealthy, f.Waiting)
	}
	return s
}

func fromFailed(s State, f Facts) State {
	if f.FailForward && f.Successor != "" {
		return replacing(f)
	}
	if f.Attempt != nil || f.Paused && !Running(s) {
		return s
	}
	if tenancy.Refused(s.Reason) {
		return unchecked
	}
	if state, is := refused(f); is {
		return state
	}
	switch s.Reason {
	case olm.CSVReasonInvalidStrategy, olm.CSVReasonInvalidWebhookDescription, olm.CSVReasonOwnerConflict:
		return unchecked
	case olm.CSVReasonComponentFailedNoRetry:
		return pending(olm.CSVReasonDetectedClusterChange, "cluster resources changed state")
	case olm.CSVReasonComponentFailed:
		return pending(olm.CSVReasonNeedsReinstall, "installing again after a failure")
	}
	if state, is := repair(f); is {
		return state
	}
	switch {
	case f.Waiting == "":
		return succeeded
	case f.Stalled != "":
		return failed(olm.CSVReasonInstallCheckFailed, "install failed: "+f.Stalled)
	}
	return s
}

func fromReplacing(f Facts) State {
	switch {
	case f.Successor == "":
		return pending(olm.CSVReasonNeedsReinstall, "the csv that was replacing this one is gone")
	case f.Collectable:
		return State{olm.CSVPhaseDeleting, olm.CSVReasonReplaced, "has been replaced by a newer ClusterServiceVersion that has successfully installed."}
	}
	return replacing(f)
}

// Running reports whether a CSV in this state has been installed and is to be kept in repair.
func Running(s State) bool {
	switch s.Phase {
	case olm.CSVPhaseInstalling, olm.CSVPhaseSucceeded, olm.CSVPhaseReplacing:
		return true
	case olm.CSVPhaseFailed:
		return s.Reason == olm.CSVReasonInstallCheckFailed || s.Reason == olm.CSVReasonComponentUnhealthy || s.Reason == olm.CSVReasonAPIServiceInstallFailed
	}
	return false
}

// StateOf reads a CSV's status.
func StateOf(csv *olm.ClusterServiceVersion) State {
	return State{csv.Status.Phase, csv.Status.Reason, csv.Status.Message}
}
