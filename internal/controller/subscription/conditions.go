package subscription

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/resolve"
)

type condition = v1alpha1.SubscriptionCondition

// readyType is the condition that sums a Subscription up.
const readyType v1alpha1.SubscriptionConditionType = "Ready"

// One text for every step of an install spares the Subscription a write for each.
const installing, installingMessage = "Installing", "the next version is being installed"

// slowUnpack is how long a bundle may take before that is worth a write.
const slowUnpack = time.Second

// set gives a Subscription a condition. One without a status is removed.
func (s *subscription) set(c condition) {
	old := s.status.GetCondition(c.Type)
	switch {
	case c.Status == "":
		s.status.RemoveConditions(c.Type)
		return
	case old.Status == c.Status && old.LastTransitionTime != nil:
		c.LastTransitionTime = old.LastTransitionTime
	default:
		c.LastTransitionTime = new(metav1.Now())
	}
	s.status.SetCondition(c)
}

// flag sets a condition that is either True or absent.
func (s *subscription) flag(kind v1alpha1.SubscriptionConditionType, holds bool, reason, message string) {
	c := condition{Type: kind, Reason: reason, Message: message}
	if holds {
		c.Status = corev1.ConditionTrue
	}
	s.set(c)
}

func (p *pass) setConditions(s *subscription) {
	p.setCatalogHealth(s)
	p.setPlanConditions(s)
	if errors.Is(s.Err, content.ErrLoading) {
		if s.status.GetCondition(readyType).LastTransitionTime == nil {
			p.setReady(s)
		}
		return // What was last said stands until the catalog has been read.
	}
	reason := "ErrorPreventedResolution"
	if errors.As(s.Err, new(resolve.Unsatisfiable)) {
		reason = "ConstraintsNotSatisfiable"
	}
	s.flag(v1alpha1.SubscriptionResolutionFailed, s.Err != nil, reason, fmt.Sprint(s.Err))
	p.setUnpacking(s)
	p.setDeprecations(s)
	p.setReady(s)
}

func (p *pass) setCatalogHealth(s *subscription) {
	sources := p.library.Visible(s.Namespace)
	slices.SortFunc(sources, func(a, b *content.Source) int { return cmp.Compare(a.Namespace+a.Name, b.Namespace+b.Name) })
	target := s.Spec.CatalogSourceNamespace + "/" + s.Spec.CatalogSource
	fault := "targeted catalogsource " + target + " missing"
	var health []v1alpha1.SubscriptionCatalogHealth
	var otherFault string
	for _, source := range sources {
		state := p.library.State(source)
		entry := v1alpha1.SubscriptionCatalogHealth{
			CatalogSourceRef: &corev1.ObjectReference{
				APIVersion: v1alpha1.CatalogSourceCRDAPIVersion, Kind: v1alpha1.CatalogSourceKind, Namespace: source.Namespace, Name: source.Name, UID: source.UID,
			},
			Healthy: state.Index != nil || errors.Is(state.Err, content.ErrLoading), LastUpdated: new(metav1.Now()),
		}
		if at := slices.IndexFunc(s.status.CatalogHealth, entry.Equals); at >= 0 {
			entry = s.status.CatalogHealth[at]
		}
		health = append(health, entry)
		name := source.Namespace + "/" + source.Name
		switch {
		case name == target && entry.Healthy:
			fault = ""
		case name == target:
			fault = "targeted catalogsource " + target + " unhealthy"
		case !entry.Healthy:
			otherFault = "catalogsource " + name + " unhealthy"
		}
	}
	s.status.CatalogHealth = health
	c := condition{Type: v1alpha1.SubscriptionCatalogSourcesUnhealthy, Status: corev1.ConditionTrue}
	switch c.Reason, c.Message = v1alpha1.UnhealthyCatalogSourceFound, cmp.Or(fault, otherFault); {
	case len(sources) == 0:
		c.Reason, c.Message = v1alpha1.NoCatalogSourcesFound, "dependency resolution requires at least one catalogsource"
	case c.Message == "":
		c.Status, c.Reason, c.Message = corev1.ConditionFalse, v1alpha1.AllCatalogSourcesHealthy, "all available catalogsources are healthy"
	}
	s.set(c)
}

func (p *pass) setPlanConditions(s *subscription) {
	latest := p.planOf(s)
	s.flag(v1alpha1.SubscriptionInstallPlanMissing, latest == nil && s.status.InstallPlanRef != nil, v1alpha1.ReferencedInstallPlanNotFound, "")
	phase, installed := v1alpha1.InstallPlanPhaseComplete, v1alpha1.InstallPlanCondition{}
	if latest != nil {
		phase, installed = latest.Status.Phase, latest.Status.GetCondition(v1alpha1.InstallPlanInstalled)
	}
	failed := phase == v1alpha1.InstallPlanPhaseFailed
	s.flag(v1alpha1.SubscriptionInstallPlanFailed, failed, cmp.Or(string(installed.Reason), v1alpha1.InstallPlanFailed), installed.Message)
	s.flag(v1alpha1.SubscriptionInstallPlanPending, !failed && phase != v1alpha1.InstallPlanPhaseComplete,
		cmp.Or(string(phase), v1alpha1.InstallPlanNotYetReconciled), installed.Message)
}

func (p *pass) setUnpacking(s *subscription) {
	loading, slow := errors.Is(s.unpacking, content.ErrLoading), false
	if loading {
		since, _ := p.unpackingSince.LoadOrStore(s.UID, time.Now())
		left := slowUnpack - time.Since(since.(time.Time))
		if slow = left <= 0; !slow {
			p.loop.WakeAfter(p.key, left)
		}
	} else {
		p.unpackingSince.Delete(s.UID)
	}
	s.flag(v1alpha1.SubscriptionBundleUnpacking, slow, "UnpackingInProgress", "")
	reason := string(v1alpha1.SubscriptionBundleUnpackFailed)
	if errors.Is(s.unpacking, bundle.ErrIncompleteCSV) {
		reason = "ErrorPreventedUnpacking"
	} else if errors.Is(s.unpacking, errPlanRefused) {
		reason = "EnsureInstallPlanFailed"
	}
	s.flag(v1alpha1.SubscriptionBundleUnpackFailed, s.unpacking != nil && !loading, reason, fmt.Sprint("Bundle unpacking failed - ", s.unpacking))
}

func (p *pass) setDeprecations(s *subscription) {
	offered := p.packageOf(s)
	if offered == nil || offered.Bundles[s.status.InstalledCSV] == nil {
		return
	}
	var all []string
	note := func(kind v1alpha1.SubscriptionConditionType, subject, message string) {
		if s.flag(kind, message != "", "", subject+": "+message); message != "" {
			all = append(all, subject+": "+message)
		}
	}
	var ofChannel string
	if channel := offered.Channel(s.Spec.Channel); channel != nil {
		ofChannel = channel.Deprecation
	}
	note(v1alpha1.SubscriptionPackageDeprecated, "olm.package/"+offered.Name, offered.Deprecation)
	note(v1alpha1.SubscriptionChannelDeprecated, "olm.channel/"+s.Spec.Channel, ofChannel)
	note(v1alpha1.SubscriptionBundleDeprecated, "olm.bundle/"+s.status.InstalledCSV, offered.Bundles[s.status.InstalledCSV].Deprecation)
	s.flag(v1alpha1.SubscriptionDeprecated, len(all) > 0, "", strings.Join(all, "; "))
}

func (p *pass) setReady(s *subscription) {
	c := condition{Type: readyType, Status: corev1.ConditionFalse}
	if c.Reason, c.Message = p.obstacle(s); c.Reason == "" {
		c.Status, c.Reason, c.Message = corev1.ConditionTrue, "Running", s.installed.Name+" is running"
		if s.HeldBack != "" {
			c.Message += "; " + s.HeldBack
		}
	}
	// The CRD has no observedGeneration.
	c.Message += fmt.Sprintf(" (generation %d)", s.Generation)
	s.set(c)
}

// obstacle is the one thing that keeps a Subscription from being ready, with its remedy.
func (p *pass) obstacle(s *subscription) (reason, message string) {
	latest := p.planOf(s)
	switch {
	case errors.As(s.Err, new(errNoGroup)):
		return "OperatorGroupInvalid", s.Err.Error()
	case errors.As(s.Err, new(*resolve.Unreadable)):
		return "CatalogUnreadable", s.Err.Error() + "; see that CatalogSource's status"
	case s.Err != nil:
		return "ResolutionFailed", s.Err.Error() + "; correct the Subscription or the catalog"
	case errors.Is(s.unpacking, content.ErrLoading):
		return installing, installingMessage
	case s.unpacking != nil:
		return "BundleUnpackFailed", s.unpacking.Error() + "; Davit tries again until the image or the catalog is corrected"
	case p.lostCSV(s):
		return "Reinstalling", s.status.CurrentCSV + " was deleted and will be installed again; delete the Subscription to uninstall it"
	case latest == nil || latest.Status.Phase == v1alpha1.InstallPlanPhaseComplete:
	case latest.Status.Phase == v1alpha1.InstallPlanPhaseFailed:
		return "InstallPlanFailed", fmt.Sprintf("InstallPlan %s failed: %s; correct that, and delete the plan to try again", latest.Name, latest.Status.Message)
	case latest.Status.Phase == v1alpha1.InstallPlanPhaseRequiresApproval:
		return "RequiresApproval", fmt.Sprintf("InstallPlan %s waits for approval; review it and set its spec.approved", latest.Name)
	case latest.Status.Message != "":
		return "InstallPlanBlocked", fmt.Sprintf("InstallPlan %s: %s", latest.Name, latest.Status.Message)
	// A plan that waits only for a CRD leaves the cause to its CSV.
	case s.installed == nil || s.installed.Name != s.status.CurrentCSV || s.installed.Status.Phase != v1alpha1.CSVPhasePending:
		return installing, installingMessage
	}
	switch csv := s.installed; {
	case csv != nil && csv.Status.Phase == v1alpha1.CSVPhaseSucceeded && p.Predecessor(csv) == nil:
		return "", ""
	case csv != nil && (csv.Status.Phase == v1alpha1.CSVPhaseFailed || csv.Status.Phase == v1alpha1.CSVPhasePending):
		return "OperatorNotRunning", fmt.Sprintf("%s is %s: %s; see that ClusterServiceVersion's status", csv.Name, csv.Status.Phase, csv.Status.Message)
	}
	return installing, installingMessage
}

// announce records an Event for each failure that the status has just gained.
func (p *pass) announce(s *subscription) {
	gained := func(kind v1alpha1.SubscriptionConditionType) (condition, bool) {
		now := s.status.GetCondition(kind)
		return now, now.Status == corev1.ConditionTrue && now.Message != s.Status.GetCondition(kind).Message
	}
	if c, is := gained(v1alpha1.SubscriptionResolutionFailed); is {
		if namespace := p.Namespaces.Get("", s.Namespace); namespace != nil {
			p.Event(namespace, corev1.EventTypeWarning, string(c.Type), c.Message)
		}
	}
	if c, is := gained(v1alpha1.SubscriptionBundleUnpackFailed); is {
		p.Event(s.Subscription, corev1.EventTypeWarning, string(c.Type), c.Message)
	}
}
