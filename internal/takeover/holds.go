package takeover

import (
	"context"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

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

func (s *Swap) hold(ctx context.Context) error {
	// Once OLM has been stopped, a hold that is missing was removed on purpose.
	if stopped, err := s.recall(ctx); err != nil || stopped && *s.Controllers[naming.CatalogProgram].Spec.Replicas == 0 {
		return err
	}
	if err := s.readOperators(ctx, s.Client); err != nil {
		return err
	}
	for i := range s.Subscriptions {
		subscription, why := &s.Subscriptions[i], heldForSwap
		if s.frozen(subscription) {
			why = heldAsFrozen
		} else if manual(subscription) || s.underWay(subscription) {
			continue
		}
		if err := s.change(ctx, subscription, func() {
			if subscription.Annotations[settings.Hold] != "true" {
				metav1.SetMetaDataAnnotation(&subscription.ObjectMeta, settings.Hold, "true")
				metav1.SetMetaDataAnnotation(&subscription.ObjectMeta, holdMark, why)
			}
		}); err != nil {
			return err
		}
	}
	return nil
}

// stillReasons say that Davit has resolved a Subscription and has no plan for it.
var stillReasons = []string{settings.Running, settings.OperatorNotRunning, settings.ResolutionFailed, settings.OperatorGroupInvalid}

func (s *Swap) release(ctx context.Context) error {
	var held []*v1alpha1.Subscription
	// One whose catalog takes too long stays held, which is safe.
	_ = s.Poll(func() (bool, error) {
		err := s.readOperators(ctx, s.Client)
		held = nil
		for i := range s.Subscriptions {
			if s.Subscriptions[i].Annotations[holdMark] == heldForSwap {
				held = append(held, &s.Subscriptions[i])
			}
		}
		return err == nil && !slices.ContainsFunc(held, undecided), err
	})
	for _, subscription := range held {
		ready, _ := settings.Readiness(subscription)
		if undecided(subscription) || !slices.Contains(stillReasons, ready.Reason) {
			s.Say("%s keeps %s: %s", name(subscription), settings.Hold, ready.Message)
		} else if err := s.change(ctx, subscription, func() { unhold(subscription) }); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func undecided(subscription *v1alpha1.Subscription) bool {
	ready, current := settings.Readiness(subscription)
	return !current || ready.Reason == settings.Installing || ready.Reason == settings.Reinstalling
}

func unhold(subscription *v1alpha1.Subscription) {
	if subscription.Annotations[holdMark] != "" {
		delete(subscription.Annotations, settings.Hold)
		delete(subscription.Annotations, holdMark)
	}
}
