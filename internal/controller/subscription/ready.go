package subscription

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"

	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/resolve"
	"davit.dev/davit/internal/settings"
	"davit.dev/davit/internal/tuning"
)

// One text for every step of an install spares the Subscription a write for each.
const installingMessage = "the next version is being installed"

func (p *pass) setReady(s *subscription) {
	reason, message := p.obstacle(s)
	if s.Paused && (reason == settings.Installing || reason == settings.Reinstalling || reason == settings.OutsideRange) {
		reason, message = settings.PausedReason, "there is work to do, and the Subscription is paused; remove annotation "+settings.Paused
	}
	if reason == "" {
		reason, message = settings.Running, s.installed.Name+" is running"
		if s.HeldBack != "" {
			message += "; " + s.HeldBack
		}
	}
	s.setReady(reason, message)
	s.flag(settings.HeldBack, s.HeldBack != "" && reason != settings.Installing, "HeldBack", s.HeldBack)
	var earlier string
	if s.lastHealthy != nil {
		earlier = s.lastHealthy.Version.String()
	}
	s.flag(settings.RollbackAvailable, earlier != "", "LastHealthyVersion", earlier)
}

func (s *subscription) setReady(reason, message string) {
	c := condition{Type: settings.Ready, Status: corev1.ConditionFalse, Reason: reason, Message: message + settings.Stamp(s)}
	if reason == settings.Running {
		c.Status = corev1.ConditionTrue
	}
	s.set(c)
}

// obstacle is the one thing that keeps a Subscription from being ready, with its remedy.
func (p *pass) obstacle(s *subscription) (reason, message string) {
	latest := p.planOf(s)
	switch {
	case s.invalid != nil:
		return settings.SettingInvalid, s.invalid.Error() + "; nothing changes until that is corrected"
	case errors.As(s.Err, new(errNoGroup)):
		return settings.OperatorGroupInvalid, s.Err.Error()
	case errors.Is(s.Err, content.ErrLoading):
		return settings.Installing, s.Err.Error()
	case errors.As(s.Err, new(*resolve.Unreadable)):
		return settings.CatalogUnreadable, s.Err.Error() + "; see that CatalogSource's status"
	case s.Err != nil:
		return settings.ResolutionFailed, s.Err.Error() + "; correct the Subscription or the catalog"
	case s.waitsFor != "":
		return settings.InstallPlanBlocked, "it changes together with Subscription " + s.waitsFor + ", which is paused or has a malformed setting; see that one"
	case errors.Is(s.unpacking, content.ErrLoading):
		return settings.Installing, installingMessage
	case s.unpacking != nil:
		return settings.BundleUnpackFailed, s.unpacking.Error() + "; Davit tries again until the image or the catalog is corrected"
	case p.lostCSV(s):
		return settings.Reinstalling, s.status.CurrentCSV + " was deleted and will be installed again; delete the Subscription to uninstall it"
	case latest == nil || latest.Status.Phase == v1alpha1.InstallPlanPhaseComplete:
	case latest.Status.Phase == v1alpha1.InstallPlanPhaseFailed:
		return settings.InstallPlanFailed, fmt.Sprintf("InstallPlan %s failed: %s; correct that, and delete the plan to try again", latest.Name, latest.Status.Message)
	case latest.Status.Phase == v1alpha1.InstallPlanPhaseRequiresApproval && latest.Spec.Approved && latest.Status.Message != "":
		return settings.RequiresApproval, fmt.Sprintf("InstallPlan %s waits for consent: %s", latest.Name, latest.Status.Message)
	case latest.Status.Phase == v1alpha1.InstallPlanPhaseRequiresApproval:
		return settings.RequiresApproval, fmt.Sprintf("InstallPlan %s waits for approval; review it and set its spec.approved", latest.Name)
	case latest.Status.GetCondition(v1alpha1.InstallPlanInstalled).Reason == install.MigratingReason:
		return settings.Installing, latest.Status.Message
	case latest.Status.Message != "":
		return settings.InstallPlanBlocked, fmt.Sprintf("InstallPlan %s: %s", latest.Name, latest.Status.Message)
	// A plan that waits only for a CRD leaves the cause to its CSV.
	case s.installed == nil || s.installed.Name != s.status.CurrentCSV || !isStuck(s.installed):
		return settings.Installing, installingMessage
	}
	return p.installedObstacle(s)
}

func (p *pass) installedObstacle(s *subscription) (reason, message string) {
	csv := s.installed
	switch {
	case csv != nil && isStuck(csv):
		return settings.OperatorNotRunning, fmt.Sprintf("%s is %s: %s; see that ClusterServiceVersion's status", csv.Name, csv.Status.Phase, csv.Status.Message)
	case csv == nil || csv.Status.Phase != v1alpha1.CSVPhaseSucceeded || p.Predecessor(csv) != nil || !tuning.Applied(p.Cluster, csv):
		return settings.Installing, installingMessage
	case !s.Range.Has(s.lineage.Version):
		return settings.OutsideRange, fmt.Sprintf("%s is running, and is not in %s: %s", csv.Name, s.Range, cmp.Or(s.HeldBack, "no move is possible yet"))
	}
	if absent := render.UnusedPatches(csv, s.Patches); len(absent) > 0 {
		return settings.SettingInvalid, fmt.Sprintf("annotation %s: %s has no %s; correct the name", settings.Patches, csv.Name, strings.Join(absent, " and no "))
	}
	return "", ""
}

func isStuck(csv *v1alpha1.ClusterServiceVersion) bool {
	return csv.Status.Phase == v1alpha1.CSVPhaseFailed || csv.Status.Phase == v1alpha1.CSVPhasePending
}
