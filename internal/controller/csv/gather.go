package csv

import (
	"context"
	"fmt"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"

	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/lifecycle"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/tenancy"
	"davit.dev/davit/internal/tuning"
)

// gather joins the CSV to its group and collects the facts that decide its phase.
func (p *pass) gather(ctx context.Context) (facts lifecycle.Facts, err error) {
	if facts.Refusal, err = p.join(ctx); err != nil {
		return facts, err
	}
	if p.chain(&facts); facts.Refusal != nil || facts.GivenUp {
		return facts, nil
	}
	if since := p.status.LastTransitionTime; since != nil {
		facts.InPhase = p.now.Sub(since.Time)
	}
	if facts.InvalidStrategy = invalidStrategy(p.csv); facts.InvalidStrategy == "" {
		if p.status.RequirementStatus, err = p.requirements(ctx); err != nil {
			return facts, err
		}
		facts.Unmet = unmet(p.status.RequirementStatus)
	}
	if err := render.CheckWebhooks(p.csv); err != nil {
		facts.BadWebhook = err.Error()
	}
	facts.Conflict = p.conflict()
	err = p.judge(ctx, &facts)
	// A certificate that ran out would be an incident of its own.
	facts.Paused = tuning.Paused(p.Cluster, p.csv) && !facts.CertDue
	return facts, err
}

// chain fills in the facts about replacement.
func (p *pass) chain(facts *lifecycle.Facts) {
	facts.FailForward = p.group != nil && tenancy.FailsForward(p.group)
	if len(p.ancestors) > 0 && !install.HasStarted(p.csv) {
		predecessor := p.ancestors[0]
		facts.PredecessorBusy = !steppedAside(predecessor)
		condition := p.Conditions.Get(predecessor.Namespace, predecessor.Name)
		facts.NotUpgradeable = lifecycle.UpgradeBlock(condition)
		if due := lifecycle.ReportDue(predecessor, condition); facts.NotUpgradeable == "" && p.now.Before(due) {
			facts.NotUpgradeable = fmt.Sprintf("%s has %s to write its OperatorCondition", predecessor.Name, lifecycle.ReportWindow)
			p.lookAgainAt(due)
		}
	}
	if len(p.descendants) == 0 {
		return
	}
	successor, newest := p.descendants[0], p.descendants[len(p.descendants)-1]
	facts.Successor = successor.Name
	facts.GivenUp = givenUp(p.csv, successor)
	facts.Superseded = facts.GivenUp || facts.Refusal == nil && (install.HasStarted(successor) || p.lostVersionTo(successor))
	// A restored CSV still says that it is being replaced, until its next pass.
	done := successor.Status.Phase == v1alpha1.CSVPhaseSucceeded || steppedAside(successor) && successor != newest
	if facts.FailForward || successor != newest && givenUp(successor, p.descendants[1]) {
		done = newest.Status.Phase == v1alpha1.CSVPhaseSucceeded
	}
	facts.Collectable = done && len(p.ancestors) == 0
}

func givenUp(csv, successor *v1alpha1.ClusterServiceVersion) bool {
	return csv.Labels[naming.GivenUpFor] == naming.LabelValue(successor.Name)
}

func steppedAside(csv *v1alpha1.ClusterServiceVersion) bool {
	return csv.Status.Phase == v1alpha1.CSVPhaseReplacing || csv.Status.Phase == v1alpha1.CSVPhaseDeleting
}

// lostVersionTo reports whether all that the CSV lacks is CRD versions that its successor's plan took away.
// It could never succeed again, and must not block that successor.
func (p *pass) lostVersionTo(successor *v1alpha1.ClusterServiceVersion) bool {
	lost := slices.DeleteFunc(slices.Clone(p.status.RequirementStatus), isMet)
	return install.HasStarted(p.csv) && len(lost) > 0 && !slices.ContainsFunc(lost, func(r v1alpha1.RequirementStatus) bool {
		crd := p.CRDs.Get("", r.Name)
		return r.Message != versionNotServed || crd == nil || !naming.Contains(crd.Annotations, naming.Alongside(successor.Namespace, successor.Name))
	})
}

func (p *pass) inChain(owner naming.Owner) bool {
	return owner == naming.CSVOwner(p.csv) || isOneOf(owner, p.ancestors) || isOneOf(owner, p.descendants)
}

func isOneOf(owner naming.Owner, csvs []*v1alpha1.ClusterServiceVersion) bool {
	return slices.ContainsFunc(csvs, func(csv *v1alpha1.ClusterServiceVersion) bool { return naming.CSVOwner(csv) == owner })
}

// conflict names what the CSV would take from another operator.
func (p *pass) conflict() string {
	for _, rival := range p.Originals(p.csv.Namespace) {
		if p.inChain(naming.CSVOwner(rival)) || !p.yieldsTo(rival) {
			continue
		}
		for _, crd := range p.csv.Spec.CustomResourceDefinitions.Owned {
			if rival.OwnsCRD(crd.Name) {
				return fmt.Sprintf("conflicting CRD owner in namespace: %s owns %s", rival.Name, crd.Name)
			}
		}
	}
	for _, api := range p.csv.Spec.APIServiceDefinitions.Owned {
		live := p.APIServices.Get("", api.GetName())
		if live == nil || p.inChain(naming.OwnerOf(live)) {
			continue
		}
		if owner := p.Owner(naming.OwnerOf(live)); owner == nil || !steppedAside(owner) {
			return "unable to adopt APIService " + live.Name
		}
	}
	for _, entry := range p.csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs {
		live := p.Deployments.Get(p.csv.Namespace, entry.Name)
		if live == nil || p.inChain(naming.OwnerOf(live)) {
			continue
		}
		// Two CSVs would rewrite it in turn for ever.
		if owner := p.Owner(naming.OwnerOf(live)); owner != nil && owner.DeletionTimestamp == nil && !steppedAside(owner) && deploys(owner, entry.Name) {
			return fmt.Sprintf("conflicting Deployment owner in namespace: %s owns %s", owner.Name, entry.Name)
		}
	}
	return ""
}

// yieldsTo settles which of two CSVs that own one CRD runs: the one that does already, else the older.
func (p *pass) yieldsTo(rival *v1alpha1.ClusterServiceVersion) bool {
	switch {
	case rival.DeletionTimestamp != nil || rival.Status.Reason == v1alpha1.CSVReasonOwnerConflict:
		return false
	case install.HasStarted(rival) != install.HasStarted(p.csv):
		return install.HasStarted(rival)
	}
	return rival.CreationTimestamp.Before(&p.csv.CreationTimestamp)
}

func deploys(csv *v1alpha1.ClusterServiceVersion, name string) bool {
	return slices.ContainsFunc(csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs, func(d v1alpha1.StrategyDeploymentSpec) bool { return d.Name == name })
}
