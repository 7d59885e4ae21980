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
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/resolve"
	"davit.dev/davit/internal/settings"
)

type condition = v1alpha1.SubscriptionCondition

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
		if _, current := settings.Readiness(s.Subscription); !current {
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
	if latest := p.planOf(s); latest != nil && s.status.CurrentCSV != s.Status.CurrentCSV && plan.GoesBackTo(latest, s.status.CurrentCSV) {
		p.Eventf(s.Subscription, corev1.EventTypeWarning, "GoingBack", "InstallPlan %s returns from %s to %s", latest.Name, s.status.InstalledCSV, s.status.CurrentCSV)
	}
	if c, is := gained(v1alpha1.SubscriptionBundleUnpackFailed); is {
		p.Event(s.Subscription, corev1.EventTypeWarning, string(c.Type), c.Message)
	}
}
