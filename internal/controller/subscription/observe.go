package subscription

import (
	"cmp"
	"slices"
	"time"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/tenancy"
)

// reinstallDelay lets someone who uninstalls by deleting the CSV first delete the Subscription too.
const reinstallDelay = 10 * time.Second

// observe brings a Subscription's CSV names and state in line with what exists.
func (p *pass) observe(s *subscription) {
	status := s.status
	if made := p.Plans.Get(s.Namespace, s.Annotations[naming.GeneratedBy]); made != nil && status.CurrentCSV == "" {
		s.follow(made, s.Spec.StartingCSV)
	}
	current := p.existing(status.CurrentCSV)
	if s.installed = p.existing(status.InstalledCSV); current == nil && s.installed == nil {
		current = p.adoptable(s)
	}
	if current != nil && s.installed != nil && slices.Contains(p.Ancestors(s.installed), current) {
		current = nil // A rollback's plan has yet to restore it.
	}
	latest := p.planOf(s)
	if current == nil && latest == nil && status.CurrentCSV != "" && status.CurrentCSV != status.InstalledCSV {
		status.CurrentCSV, status.State, status.InstallPlanRef, status.Install = "", v1alpha1.SubscriptionStateNone, nil, nil
	}
	if status.CurrentCSV == "" {
		current = cmp.Or(current, s.installed)
	}
	switch {
	case current != nil:
		status.CurrentCSV, status.InstalledCSV, status.State, s.installed = current.Name, current.Name, v1alpha1.SubscriptionStateAtLatest, current
	case status.CurrentCSV == "":
	case latest != nil && latest.Status.Phase == v1alpha1.InstallPlanPhaseFailed && p.failsForward():
		status.State = v1alpha1.SubscriptionStateFailed
	default:
		status.State = v1alpha1.SubscriptionStateUpgradePending
	}
}

func (p *pass) failsForward() bool {
	groups := p.Groups.In(p.key.Namespace)
	return len(groups) == 1 && tenancy.FailsForward(groups[0])
}

func (p *pass) existing(name string) *kube.CSV {
	if csv := p.Original(p.key.Namespace, name); csv != nil && csv.DeletionTimestamp == nil {
		return csv
	}
	return nil
}

// adoptable finds the running CSV of a Subscription's package.
func (p *pass) adoptable(s *subscription) *kube.CSV {
	offered := p.packageOf(s)
	for _, head := range p.heads() {
		if head.pkg == s.Spec.Package || head.pkg == "" && offered != nil && offered.Bundles[head.Name] != nil {
			return head.CSV
		}
	}
	return nil
}

// head is a CSV that nothing replaces, with its package if it names one.
type head struct {
	*kube.CSV
	pkg string
}

func (p *pass) findHeads() (heads []head) {
	for _, csv := range p.Originals(p.key.Namespace) {
		if csv.DeletionTimestamp == nil && p.Successor(csv) == nil {
			traits, _ := bundle.InstalledTraits(csv, "")
			heads = append(heads, head{csv, traits.Package})
		}
	}
	return heads
}

// packageOf returns the package that a Subscription names, if it can be seen and is valid.
func (p *pass) packageOf(s *subscription) *catalog.Package {
	source := p.library.Find(s.Namespace, kube.Key{Namespace: s.Spec.CatalogSourceNamespace, Name: s.Spec.CatalogSource})
	if source == nil {
		return nil
	}
	if index := p.library.State(source).Index; index != nil && index.Package(s.Spec.Package) != nil && index.Package(s.Spec.Package).Err == nil {
		return index.Package(s.Spec.Package)
	}
	return nil
}

func (p *pass) planOf(s *subscription) *v1alpha1.InstallPlan {
	if ref := s.status.InstallPlanRef; ref != nil {
		return p.Plans.Get(s.Namespace, ref.Name)
	}
	return nil
}

// follow points the Subscription at a plan and, unless it only gains a dependency from it, at the CSV that the plan brings.
func (s *subscription) follow(made *v1alpha1.InstallPlan, csv string) {
	status := s.status
	if csv != "" {
		status.CurrentCSV, status.State = csv, v1alpha1.SubscriptionStateUpgradePending
	}
	if status.InstallPlanRef != nil && status.InstallPlanRef.UID == made.UID {
		return
	}
	status.InstallPlanRef = &corev1.ObjectReference{
		APIVersion: v1alpha1.InstallPlanAPIVersion, Kind: v1alpha1.InstallPlanKind,
		Namespace: made.Namespace, Name: made.Name, UID: made.UID, ResourceVersion: made.ResourceVersion,
	}
	status.Install, status.InstallPlanGeneration = v1alpha1.NewInstallPlanReference(status.InstallPlanRef), made.Spec.Generation
}

// lostCSV reports whether a Subscription's current CSV was installed and has been deleted since.
func (p *pass) lostCSV(s *subscription) bool {
	name, latest := s.status.CurrentCSV, p.planOf(s)
	if name == "" || p.existing(name) != nil {
		return false
	}
	if latest != nil && (!plan.Finished(latest) || !plan.Created(latest, name) && latest.Status.Phase == v1alpha1.InstallPlanPhaseFailed) {
		return false
	}
	return latest != nil || name == s.status.InstalledCSV
}

// inGrace reports whether a Subscription lost its CSV too recently to install it again.
func (p *pass) inGrace(s *subscription) bool {
	if !p.lostCSV(s) {
		p.missingSince.Delete(s.UID)
		return false
	}
	since, _ := p.missingSince.LoadOrStore(s.UID, time.Now())
	left := reinstallDelay - time.Since(since.(time.Time))
	if left > 0 {
		p.loop.WakeAfter(p.key, left)
	}
	return left > 0
}
