package settings

import (
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
)

// The conditions that Davit adds to a Subscription.
const (
	// Ready is True when the version that the Subscription asks for runs. Its message ends with the Stamp.
	Ready v1alpha1.SubscriptionConditionType = "Ready"
	// HeldBack is True, with the cause as its message, while a better version is passed over.
	HeldBack v1alpha1.SubscriptionConditionType = "UpgradeHeldBack"
	// RollbackAvailable is True while there is a healthy version to return to. Its message is that version alone.
	RollbackAvailable v1alpha1.SubscriptionConditionType = "RollbackAvailable"
)

// Reasons of Ready. Only Running goes with True.
const (
	Running              = "Running"
	Installing           = "Installing"
	Reinstalling         = "Reinstalling"
	SettingInvalid       = "SettingInvalid"
	OperatorGroupInvalid = "OperatorGroupInvalid"
	CatalogUnreadable    = "CatalogUnreadable"
	ResolutionFailed     = "ResolutionFailed"
	BundleUnpackFailed   = "BundleUnpackFailed"
	RequiresApproval     = "RequiresApproval"
	InstallPlanBlocked   = "InstallPlanBlocked"
	InstallPlanFailed    = "InstallPlanFailed"
	OperatorNotRunning   = "OperatorNotRunning"
	// OutsideRange says that a version runs which the range leaves out, and that no move is under way.
	OutsideRange = "OutsideRange"
	// PausedReason says that there is work to do, and that the Subscription is paused.
	PausedReason = "Paused"
	Uninstalling = "Uninstalling"
)

// Readiness returns a Subscription's Ready condition without its stamp, and whether it describes the Subscription as it now stands.
func Readiness(subscription *v1alpha1.Subscription) (ready v1alpha1.SubscriptionCondition, current bool) {
	ready = subscription.Status.GetCondition(Ready)
	ready.Message, current = strings.CutSuffix(ready.Message, Stamp(subscription))
	return ready, current
}
