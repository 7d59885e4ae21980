package subscription

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/resolve"
)

const excludeGlobal = "olm.operatorframework.io/exclude-global-namespace-resolution"

// errNoGroup marks a namespace in which nothing can be resolved.
type errNoGroup struct{ error }

func (p *pass) resolveAndPlan(ctx context.Context) error {
	groups := p.Groups.In(p.key.Namespace)
	if len(groups) != 1 {
		_, cause := p.Group(p.key.Namespace)
		remedy := "delete all but one"
		if len(groups) == 0 {
			remedy = "create one"
		}
		for _, s := range p.subscriptions {
			s.Err = errNoGroup{fmt.Errorf("%w; %s", cause, remedy)}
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

	return p.plan(ctx, result.Groups)
}

// plan makes the plans that are due, and withdraws those that are no longer wanted.
func (p *pass) plan(ctx context.Context, groups []*resolve.Group) error {
	waiting, moving := map[string]bool{}, map[string]bool{}
	for _, s := range p.subscriptions {
		waiting[s.Name] = p.inGrace(s) || s.frozen()
	}
	var failures []error
	for _, group := range groups {
		at := slices.IndexFunc(group.Wants, func(name string) bool { return waiting[name] })
		for _, name := range group.Wants {
			if moving[name] = true; at >= 0 && !waiting[name] && p.named(group.Wants[at]).frozen() {
				p.named(name).waitsFor = group.Wants[at]
			}
		}
		if at < 0 {
			failures = append(failures, p.ensurePlan(ctx, group))
		}
	}
	for _, s := range p.subscriptions {
		if !moving[s.Name] {
			failures = append(failures, p.withdrawPlan(ctx, s))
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
			s.Err = cmp.Or(s.Err, err)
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
