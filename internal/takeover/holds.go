package takeover

import (
	"errors"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/live"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/settings"
)

// holdMark annotates a Subscription with why the takeover held it. Its prefix is not that of a setting.
const (
	holdMark = "takeover.davit.dev/hold"
	// heldAsFrozen lasts. heldForSwap lasts only if Davit finds an upgrade that OLM had not planned:
	// OLM may have been stuck, or its catalog's pod may have been older than the catalog's tag.
	heldAsFrozen, heldForSwap = "manual-neighbour", "swap"
)

func manual(subscription *v1alpha1.Subscription) bool {
	return subscription.GetInstallPlanApproval() == v1alpha1.ApprovalManual
}

// frozen tells the Automatic Subscriptions that wait for approval under OLM, which has one plan for a namespace.
func (s *Survey) frozen() func(*v1alpha1.Subscription) bool {
	waiting := map[string]bool{}
	for i := range s.Subscriptions {
		if manual(&s.Subscriptions[i]) {
			waiting[s.Subscriptions[i].Namespace] = true
		}
	}
	return func(subscription *v1alpha1.Subscription) bool {
		return !manual(subscription) && waiting[subscription.Namespace]
	}
}

// underWay tells the Subscriptions for which OLM has begun a move that it has not finished.
func (s *Survey) underWay() func(*v1alpha1.Subscription) bool {
	moving := map[*v1alpha1.Subscription]bool{}
	for _, o := range s.Operators() {
		moving[o.Subscription] = o.Plan != nil && o.Plan.Status.Phase == v1alpha1.InstallPlanPhaseInstalling ||
			o.Subscription != nil && o.CSV != nil && o.CSV.Name == o.Subscription.Status.CurrentCSV && arriving(o.CSV.Status)
	}
	return func(subscription *v1alpha1.Subscription) bool { return moving[subscription] }
}

func arriving(csv v1alpha1.ClusterServiceVersionStatus) bool {
	early := []v1alpha1.ClusterServiceVersionPhase{v1alpha1.CSVPhaseNone, v1alpha1.CSVPhasePending, v1alpha1.CSVPhaseInstallReady, v1alpha1.CSVPhaseInstalling}
	// OLM takes a failing CSV through the same phases again and again.
	failed := slices.ContainsFunc(csv.Conditions, func(past v1alpha1.ClusterServiceVersionCondition) bool { return past.Phase == v1alpha1.CSVPhaseFailed })
	return slices.Contains(early, csv.Phase) && csv.Reason != v1alpha1.CSVReasonRequirementsNotMet && !failed
}

func (s *Swap) hold() error {
	// Once OLM has been stopped, a hold that is missing was removed on purpose.
	if stopped, err := s.recall(); err != nil || stopped && *s.Controllers[naming.CatalogProgram].Spec.Replicas == 0 {
		return err
	}
	if err := s.readOperators(s.Client); err != nil {
		return err
	}
	frozen, underWay := s.frozen(), s.underWay()
	return s.eachSubscription(func(subscription *v1alpha1.Subscription) error {
		why := heldForSwap
		if frozen(subscription) {
			why = heldAsFrozen
		} else if manual(subscription) || underWay(subscription) {
			return nil
		}
		return s.change(subscription, func() {
			if subscription.Annotations[settings.Hold] != "true" {
				metav1.SetMetaDataAnnotation(&subscription.ObjectMeta, settings.Hold, "true")
				metav1.SetMetaDataAnnotation(&subscription.ObjectMeta, holdMark, why)
			}
		})
	})
}

func (s *Swap) eachSubscription(request func(*v1alpha1.Subscription) error) error {
	return live.Each(s.Subscriptions, func(i int, _ v1alpha1.Subscription) error { return request(&s.Subscriptions[i]) })
}

// stillReasons say that Davit has resolved a Subscription and has no plan for it.
var stillReasons = []string{settings.Running, settings.OperatorNotRunning, settings.ResolutionFailed, settings.OperatorGroupInvalid}

func (s *Swap) release() error {
	var held []v1alpha1.Subscription
	// One whose catalog takes too long stays held, which is safe.
	err := s.Poll(func() (bool, error) {
		var list v1alpha1.SubscriptionList
		err := s.List(&list, metav1.NamespaceAll, "")
		held = slices.DeleteFunc(list.Items, func(subscription v1alpha1.Subscription) bool {
			return subscription.Annotations[holdMark] != heldForSwap
		})
		return err == nil && !slices.ContainsFunc(held, undecided), err
	})
	if err != nil && !errors.Is(err, live.ErrTimeout) {
		return err
	}
	var still []v1alpha1.Subscription
	for _, subscription := range held {
		if ready, _ := settings.Readiness(&subscription); undecided(subscription) || !slices.Contains(stillReasons, ready.Reason) {
			s.Say("%s keeps %s: %s", explain.Name(&subscription), settings.Hold, ready.Message)
		} else {
			still = append(still, subscription)
		}
	}
	return s.unholdAll(still)
}

func undecided(subscription v1alpha1.Subscription) bool {
	ready, current := settings.Readiness(&subscription)
	return !current || ready.Reason == settings.Installing || ready.Reason == settings.Reinstalling
}

func (s *Swap) unholdAll(subscriptions []v1alpha1.Subscription) error {
	return live.Each(subscriptions, func(_ int, subscription v1alpha1.Subscription) error {
		return s.change(&subscription, func() { unhold(&subscription) })
	})
}

func unhold(subscription *v1alpha1.Subscription) {
	if subscription.Annotations[holdMark] != "" {
		delete(subscription.Annotations, settings.Hold)
		delete(subscription.Annotations, holdMark)
	}
}

// restrained reports whether an Automatic Subscription has a setting that keeps upgrades away, which OLM would not.
// Of the takeover's own holds only one that keeps a plan waiting counts: a takeover that was cut short leaves one on every Subscription.
func restrained(subscription *v1alpha1.Subscription) bool {
	chosen, invalid := settings.Of(subscription)
	rolledBack := chosen.RollBack && subscription.Status.GetCondition(settings.HeldBack).Message != ""
	mark, waits := subscription.Annotations[holdMark], subscription.Status.GetCondition(settings.Ready).Reason == settings.RequiresApproval
	held := chosen.Hold && (mark == "" || mark == heldForSwap && waits)
	return !manual(subscription) && (invalid != nil || chosen.Range != nil || chosen.Paused || rolledBack || held)
}
