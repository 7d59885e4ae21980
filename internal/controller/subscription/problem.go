package subscription

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/resolve"
	"davit.dev/davit/internal/tenancy"
)

const excludeGlobal = "olm.operatorframework.io/exclude-global-namespace-resolution"

// errNoGroup marks a namespace in which nothing can be resolved.
type errNoGroup struct{ error }

func (p *pass) resolveAndPlan(ctx context.Context) error {
	groups := p.Groups.In(p.key.Namespace)
	if len(groups) != 1 {
		_, cause := p.Group(p.key.Namespace)
		for _, s := range p.subscriptions {
			s.Err = errNoGroup{cause}
		}
		return nil
	}
	p.group = groups[0]
	problem, err := p.problem()
	if err != nil {
		return err
	}
	began := time.Now()
	result := resolve.Resolve(problem)
	outcome := "succeeded"
	for _, s := range p.subscriptions {
		if s.Err == nil {
			s.Outcome = *result.Outcomes[s.Name]
		}
		if s.Err != nil {
			outcome = "failed"
		}
	}
	p.metrics.Resolutions.WithLabelValues(outcome).Observe(time.Since(began).Seconds())

	waiting := map[string]bool{}
	for _, s := range p.subscriptions {
		waiting[s.Name] = p.inGrace(s)
	}
	var failures []error
	for _, group := range result.Groups {
		if !slices.ContainsFunc(group.Wants, func(name string) bool { return waiting[name] }) {
			failures = append(failures, p.ensurePlan(ctx, group))
		}
	}
	return errors.Join(failures...)
}

func (p *pass) problem() (problem resolve.Problem, err error) {
	problem.Namespace = p.key.Namespace
	if problem.KubeVersion, err = p.KubeVersion(); err != nil {
		return problem, err
	}
	for _, source := range p.library.Visible(p.key.Namespace) {
		if source.Namespace == p.key.Namespace || p.group.Annotations[excludeGlobal] != "true" {
			state := p.library.State(source)
			problem.Catalogs = append(problem.Catalogs, &resolve.Catalog{
				NamespacedName: client.ObjectKeyFromObject(source), Priority: source.Spec.Priority, Index: state.Index, Err: state.Err,
			})
		}
	}
	for _, csv := range p.Originals(p.key.Namespace) {
		subscribers := slices.DeleteFunc(slices.Clone(p.subscriptions), func(s *subscription) bool { return s.installed != csv })
		if csv.DeletionTimestamp != nil || p.Successor(csv) != nil && len(subscribers) == 0 {
			continue
		}
		var pkg string
		if len(subscribers) > 0 {
			pkg = subscribers[0].Spec.Package
		}
		traits, err := bundle.InstalledTraits(csv, pkg)
		for _, s := range subscribers {
			s.Err = err
		}
		problem.Installed = append(problem.Installed, resolve.Installed{Name: csv.Name, Traits: traits})
	}
	for _, csv := range p.CSVs.By(kube.ByTarget, "") {
		if csv.Namespace != p.key.Namespace && shared(csv) {
			traits, _ := bundle.InstalledTraits(csv, "")
			problem.Shared = append(problem.Shared, resolve.Installed{Name: csv.Name, Traits: traits})
		}
	}
	for _, s := range p.subscriptions {
		problem.Wants = append(problem.Wants, p.want(s))
	}
	return problem, nil
}

func (p *pass) want(s *subscription) resolve.Want {
	want := resolve.Want{
		Name: s.Name, Package: s.Spec.Package, Channel: s.Spec.Channel, StartingCSV: s.Spec.StartingCSV,
		Catalog: kube.Key{Namespace: s.Spec.CatalogSourceNamespace, Name: s.Spec.CatalogSource},
	}
	if latest := p.planOf(s); latest != nil && !plan.Finished(latest) && latest.Status.Message == "" {
		want.Prefer = s.status.CurrentCSV
	}
	switch {
	case s.installed != nil:
		want.Installed, want.Hold = s.installed.Name, s.Err != nil || !p.readyForNextHop(s.installed)
	case s.status.InstalledCSV != "":
		// What was deleted comes back as it was, not as it first was: its stored objects may have moved on since.
		want.StartingCSV = ""
		if offered := p.packageOf(s); offered != nil && s.Spec.Channel != "" && offered.Channel(s.Spec.Channel) != nil {
			for _, entry := range offered.Channel(s.Spec.Channel).Entries {
				if entry.Name == s.status.InstalledCSV {
					want.StartingCSV = entry.Name
				}
			}
		}
		want.Prefer = s.status.InstalledCSV
	}
	return want
}

// readyForNextHop holds an upgrade until the one before it is over.
func (p *pass) readyForNextHop(csv *kube.CSV) bool {
	if p.Successor(csv) != nil {
		return false
	}
	if csv.Status.Phase == v1alpha1.CSVPhaseFailed && tenancy.FailsForward(p.group) {
		return true
	}
	return csv.Status.Phase == v1alpha1.CSVPhaseSucceeded && p.Predecessor(csv) == nil
}
