package subscription

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/lifecycle"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/resolve"
	"davit.dev/davit/internal/settings"
	"davit.dev/davit/internal/tenancy"
)

// trace finds the installed version's lineage, and records it as healthy once it has run for long enough.
func (p *pass) trace(ctx context.Context, s *subscription) (err error) {
	if s.installed == nil {
		return nil
	}
	if s.lineage, s.Err = record.LineageOf(p.Cluster, s.installed); s.Err != nil {
		return nil
	}
	if !s.lineage.Healthy && s.invalid == nil && s.installed.Status.Phase == v1alpha1.CSVPhaseSucceeded && p.hasLasted(s.installed.Status.LastTransitionTime, s.MinHealthy) {
		s.lineage.Healthy, err = true, record.MarkHealthy(ctx, p.Cluster, s.installed)
	}
	if last := s.lineage.LastHealthy; last != nil && last.Kept(p.Cluster) {
		traits, _ := bundle.Describe(last.Properties)
		traits.Version = last.Version
		s.lastHealthy = &catalog.Bundle{Name: last.Name, Image: last.Image, Traits: traits}
	} else if offered := p.packageOf(s); last != nil && offered != nil {
		s.lastHealthy = offered.Bundles[last.Name]
	}
	return err
}

// hasLasted reports whether that long has passed since a time of the API's, and else asks for a pass when it has.
func (p *pass) hasLasted(since *metav1.Time, duration time.Duration) bool {
	if duration == 0 || since == nil {
		return true
	}
	// The API drops fractions of a second.
	left := time.Until(since.Add(duration + time.Second))
	if left > 0 {
		p.loop.WakeAfter(p.key, left)
	}
	return left <= 0
}

func (p *pass) want(s *subscription) resolve.Want {
	want := resolve.Want{
		Name: s.Name, Package: s.Spec.Package, Channel: s.Spec.Channel, StartingCSV: s.Spec.StartingCSV, Range: s.Range,
		Catalog: kube.Key{Namespace: s.Spec.CatalogSourceNamespace, Name: s.Spec.CatalogSource},
	}
	if latest := p.planOf(s); latest != nil && !plan.Finished(latest) && latest.Status.Message == "" {
		want.Prefer = s.status.CurrentCSV
	}
	switch {
	case s.installed != nil:
		p.moveOn(s, &want)
	case s.status.InstalledCSV != "":
		// What was deleted comes back as it was, not as it first was: its stored objects may have moved on since.
		want.StartingCSV = ""
		if offered := p.packageOf(s); offered != nil && s.Spec.Channel != "" && offered.Channel(s.Spec.Channel) != nil {
			for _, entry := range offered.Channel(s.Spec.Channel).Entries {
				if entry.Name == s.status.InstalledCSV && s.Range.Has(entry.Bundle.Version) {
					want.StartingCSV = entry.Name
				}
			}
		}
		want.Prefer = s.status.InstalledCSV
	}
	return want
}

// moveOn says where a Subscription may go from the version that it has.
func (p *pass) moveOn(s *subscription, want *resolve.Want) {
	csv, lineage := s.installed, s.lineage
	want.Installed = csv.Name
	switch {
	case s.Paused:
		want.Hold = "the Subscription is paused"
	case s.invalid != nil, s.Err != nil:
		want.Hold = "the Subscription has a fault"
	case p.Successor(csv) != nil:
		want.Hold = "another upgrade is under way"
	default:
		want.Downgrade, want.LastHealthy = s.Downgrade, s.lastHealthy
		want.Hold = p.unfinished(s)
	}
	failed := lineage.Failed
	if want.Hold == "" && !lineage.Healthy && lineage.LastHealthy != nil {
		failed, want.Origins = lineage.LastHealthy.Failed, []resolve.Origin{lineage.LastHealthy.Origin()}
		want.Unproven = !s.RollBack && !tenancy.FailsForward(p.group)
		// An operator that says it must not be replaced may be halfway through changing its data.
		want.RollBack = s.RollBack && lifecycle.UpgradeBlock(p.Conditions.Get(csv.Namespace, csv.Name)) == ""
	}
	if s.RollBack {
		// The author's fix usually names only the release that it fixes.
		want.Origins = slices.Concat(want.Origins, failed)
		for _, release := range failed {
			want.Rejected = append(want.Rejected, release.Name)
		}
	}
}

// unfinished says what the installed version has yet to do before the next hop. One that has failed will do nothing more.
func (p *pass) unfinished(s *subscription) string {
	csv := s.installed
	switch status := csv.Status; {
	case status.Phase == v1alpha1.CSVPhaseFailed,
		status.Reason == v1alpha1.CSVReasonRequirementsNotMet && p.hasLasted(status.LastTransitionTime, lifecycle.InstallTimeout):
		return ""
	case status.Phase != v1alpha1.CSVPhaseSucceeded || p.Predecessor(csv) != nil || p.isMigrating(s):
		return csv.Name + " has yet to finish installing"
	case !s.lineage.Healthy || !p.hasLasted(&csv.CreationTimestamp, s.MinHealthy):
		return fmt.Sprintf("%s has yet to run for %s %s", csv.Name, settings.MinHealthy, s.MinHealthy)
	}
	return ""
}

// isMigrating reports whether the installed version's plan has yet to finish changing a CRD. The next may need that done.
func (p *pass) isMigrating(s *subscription) bool {
	latest := p.planOf(s)
	return latest != nil && !plan.Finished(latest) && plan.Created(latest, s.installed.Name)
}
