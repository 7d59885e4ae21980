package subscription

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/resolve"
)

const (
	unpackTimeout  = "operatorframework.io/bundle-unpack-timeout"
	unpackMinRetry = "operatorframework.io/bundle-unpack-min-retry-interval"
	keptPlans      = 5
	// recheckFailed is how often the bundles of a failed plan are looked at for a correction under the same tag.
	recheckFailed = 30 * time.Second
)

var errPlanRefused = errors.New("the InstallPlan cannot be written")

// ensurePlan gives a group of choices its one plan, and points its Subscriptions at it.
func (p *pass) ensurePlan(ctx context.Context, group *resolve.Group) error {
	key := plan.Key(group.Choices)
	existing := p.planFor(group, key)
	failed := existing != nil && existing.Status.Phase == v1alpha1.InstallPlanPhaseFailed
	if existing == nil || failed || existing.Status.Phase == v1alpha1.InstallPlanPhaseNone {
		status, err := p.steps(ctx, group)
		if failed {
			p.loop.WakeAfter(p.key, recheckFailed)
			if err == nil && existing.Annotations[plan.ContentAnnotation] != naming.HashJSON(status.Plan) {
				existing = nil
			}
		} else if err != nil {
			for _, name := range group.Wants {
				p.named(name).unpacking = err
			}
			return nil
		}
		if existing, err = p.write(ctx, existing, group, status); err != nil {
			for _, name := range group.Wants {
				if !kube.Passing(err) {
					p.named(name).unpacking = fmt.Errorf("%w: %w", errPlanRefused, err)
				}
			}
			return err
		}
	}
	for _, name := range group.Wants {
		var csv string
		for _, choice := range group.Choices {
			if slices.Contains(choice.Wants, name) {
				csv = choice.Entry.Name
			}
		}
		if s := p.named(name); s.status.State != v1alpha1.SubscriptionStateFailed || p.planOf(s) != existing {
			s.follow(existing, csv)
		}
	}
	return nil
}

// withdrawPlan deletes a waiting or refused plan that a Subscription's settings have made pointless, before anyone approves it.
func (p *pass) withdrawPlan(ctx context.Context, s *subscription) error {
	latest := p.planOf(s)
	if latest == nil || plan.Begun(latest) || s.frozen() || errors.As(s.Err, new(*resolve.Unreadable)) {
		return nil
	}
	// After a crash, a plan may have got further than its status says.
	running := latest.Status.Phase == v1alpha1.InstallPlanPhaseInstalling && latest.Status.Message == "" || slices.Contains(latest.Spec.ClusterServiceVersionNames, s.status.InstalledCSV)
	if running || s.Range == nil && !plan.GoesBackTo(latest, s.status.CurrentCSV) {
		return nil
	}
	if err := p.Delete(ctx, kube.Davit, latest); err != nil {
		return err
	}
	p.observe(s)
	return nil
}

func csvNames(group *resolve.Group) []string {
	var names []string
	for _, choice := range group.Choices {
		names = append(names, choice.Entry.Name)
	}
	return names
}

// planFor finds the newest plan that is at work on these choices, or has failed at them.
func (p *pass) planFor(group *resolve.Group, key string) *v1alpha1.InstallPlan {
	names := csvNames(group)
	for _, candidate := range slices.Backward(byAge(p.Plans.By(kube.ByCSV, p.key.Namespace+"/"+names[0]))) {
		theirs := sets.New(candidate.Spec.ClusterServiceVersionNames...)
		if !theirs.HasAll(names...) || candidate.DeletionTimestamp != nil || p.Superseder(candidate) != nil {
			continue
		}
		spent := slices.ContainsFunc(names, func(name string) bool { return plan.Created(candidate, name) })
		switch own := candidate.Annotations[plan.KeyAnnotation]; {
		case plan.Finished(candidate) && spent, candidate.Status.Phase == v1alpha1.InstallPlanPhaseComplete:
		case own == key && p.ownedByLiving(candidate):
			return candidate
		// OLM's plans have no key, and one that is half done has fewer choices left than it began with.
		case !plan.Finished(candidate) && len(candidate.Status.Plan) > 0 && (own == "" || slices.ContainsFunc(theirs.UnsortedList(), p.exists)):
			return candidate
		}
	}
	return nil
}

func (p *pass) exists(csv string) bool { return p.existing(csv) != nil }

// ownedByLiving is false for a plan that garbage collection is about to take.
func (p *pass) ownedByLiving(candidate *v1alpha1.InstallPlan) bool {
	return slices.ContainsFunc(p.subscriptions, func(s *subscription) bool { return naming.References(candidate, s.UID) })
}

func byAge(plans []*v1alpha1.InstallPlan) []*v1alpha1.InstallPlan {
	slices.SortStableFunc(plans, func(a, b *v1alpha1.InstallPlan) int {
		return cmp.Or(cmp.Compare(a.Spec.Generation, b.Spec.Generation), a.CreationTimestamp.Compare(b.CreationTimestamp.Time))
	})
	return plans
}

// steps fetches the chosen bundles, all at once, and lists what installs them.
func (p *pass) steps(ctx context.Context, group *resolve.Group) (status v1alpha1.InstallPlanStatus, err error) {
	timeout, timeoutErr := p.groupDuration(unpackTimeout, content.DefaultUnpackTimeout)
	minRetry, retryErr := p.groupDuration(unpackMinRetry, 0)
	if err := cmp.Or(timeoutErr, retryErr); err != nil {
		return status, err
	}
	bundles := make([]*bundle.Bundle, len(group.Choices))
	for i, choice := range group.Choices {
		var failure error
		if last := p.recorded(choice); last != nil {
			bundles[i], failure = last.Load(ctx, p.Cluster)
		} else {
			bundles[i], failure = p.library.Offered(ctx, choice.Entry.Bundle, content.Request{
				Source: p.Catalogs.Get(choice.Catalog.Namespace, choice.Catalog.Name), Timeout: timeout, MinRetry: minRetry,
				Asker: p.key.Namespace, Wake: func() { p.loop.Wake(p.key) },
			})
		}
		if failure != nil && (err == nil || errors.Is(err, content.ErrLoading)) {
			err = failure
		}
	}
	if err != nil {
		return status, err
	}
	return plan.Status(p.key.Namespace, group.Choices, bundles)
}

// recorded returns the release that a choice goes back to, if its objects are in a record.
func (p *pass) recorded(choice *resolve.Choice) *record.Release {
	for _, name := range choice.Wants {
		if s := p.named(name); s.lastHealthy == choice.Entry.Bundle && s.lineage.LastHealthy.Kept(p.Cluster) {
			return s.lineage.LastHealthy
		}
	}
	return nil
}

func (p *pass) groupDuration(annotation string, unset time.Duration) (time.Duration, error) {
	text, ok := p.group.Annotations[annotation]
	if !ok {
		return unset, nil
	}
	duration, err := time.ParseDuration(text)
	if err != nil {
		return 0, fmt.Errorf("annotation %s of OperatorGroup %s: %w", annotation, p.group.Name, err)
	}
	return duration, nil
}

// write creates a plan unless it is given, and fills in its status unless it has one. A pass that follows a break between the two finishes the job.
func (p *pass) write(ctx context.Context, made *v1alpha1.InstallPlan, group *resolve.Group, status v1alpha1.InstallPlanStatus) (*v1alpha1.InstallPlan, error) {
	if made == nil {
		made = p.newPlan(group, naming.HashJSON(status.Plan))
		if err := p.Create(ctx, kube.Davit, made); err != nil {
			return nil, err
		}
	}
	if made.Status.Phase != v1alpha1.InstallPlanPhaseNone {
		return made, nil
	}
	status.Phase = v1alpha1.InstallPlanPhaseInstalling
	if !made.Spec.Approved {
		status.Phase = v1alpha1.InstallPlanPhaseRequiresApproval
	}
	_, err := p.SetStatus(ctx, made, status)
	return made, err
}

func (p *pass) newPlan(group *resolve.Group, contentHash string) *v1alpha1.InstallPlan {
	made := &v1alpha1.InstallPlan{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: p.key.Namespace, GenerateName: "install-",
			Annotations: map[string]string{plan.KeyAnnotation: plan.Key(group.Choices), plan.ContentAnnotation: contentHash},
		},
		Spec: v1alpha1.InstallPlanSpec{ClusterServiceVersionNames: csvNames(group), Approval: v1alpha1.ApprovalAutomatic, Approved: true},
	}
	for _, other := range p.Plans.In(p.key.Namespace) {
		made.Spec.Generation = max(made.Spec.Generation, other.Spec.Generation)
	}
	for _, s := range p.subscriptions {
		made.Spec.Generation = max(made.Spec.Generation, s.status.InstallPlanGeneration)
	}
	made.Spec.Generation++
	for _, name := range group.Wants {
		s := p.named(name)
		made.OwnerReferences = append(made.OwnerReferences, naming.Reference(v1alpha1.SubscriptionCRDAPIVersion, v1alpha1.SubscriptionKind, s))
		made.Labels = naming.Merge(made.Labels, naming.PackageLabels(s.Spec.Package, s.Namespace))
		if s.Hold || s.GetInstallPlanApproval() == v1alpha1.ApprovalManual {
			made.Spec.Approval, made.Spec.Approved = v1alpha1.ApprovalManual, false
		}
	}
	var back []string
	for _, choice := range group.Choices {
		if choice.Back {
			back = append(back, choice.Entry.Name)
			made.Annotations[plan.BackAnnotation] = strings.Join(back, ",")
		}
	}
	// A name that follows from the plan makes a repeated create fail instead of making a twin.
	const suffixLength = 5
	made.Name = made.GenerateName + naming.FNV(fmt.Sprint(made.Spec.Generation, made.Annotations, group.Wants, p.named(group.Wants[0]).UID))[:suffixLength]
	return made
}

// collectPlans deletes the oldest plans beyond the limit, but none that is referred to or still at work.
func (p *pass) collectPlans(ctx context.Context) error {
	plans, referred := byAge(p.Plans.In(p.key.Namespace)), sets.New[*v1alpha1.InstallPlan]()
	for _, s := range p.subscriptions {
		referred.Insert(p.planOf(s))
	}
	excess := len(plans) - keptPlans
	for _, old := range plans {
		if excess <= 0 || referred.Has(old) || !plan.Finished(old) && p.Superseder(old) == nil {
			continue
		}
		if err := p.Delete(ctx, kube.Davit, old); err != nil {
			return err
		}
		excess--
	}
	return nil
}
