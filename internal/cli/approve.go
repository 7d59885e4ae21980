package cli

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/types"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/install"
)

// advance follows an operator to rest, approving each plan on the way that it is told to.
// An approved plan that comes back has found something that needs consent, and is never approved twice in one go.
func (c *command) advance(o *explain.Operator, approved types.UID, agree func(*explain.Operator) (bool, error)) (_ *explain.Operator, err error) {
	for ; ; approved = o.Plan.UID {
		if o, err = c.follow(o, false, func(o *explain.Operator) bool { return atRest(o) || awaitsApproval(o) }); err != nil || !awaitsApproval(o) {
			return o, err
		}
		if o.Plan.UID == approved {
			return c.cameBack(o)
		}
		if agreed, err := agree(o); err != nil || !agreed {
			return o, err
		}
		if err := c.approve(o.Plan); err != nil {
			return o, err
		}
	}
}

// cameBack waits for the plan's status, which is written after its requests.
func (c *command) cameBack(o *explain.Operator) (_ *explain.Operator, err error) {
	if o, err = c.follow(o, true, func(o *explain.Operator) bool { return o.Waiting() == nil || o.Plan.Status.Message != "" }); err != nil {
		return o, err
	}
	return o, cmp.Or(consent{}.refuse(o), exitf(exitNo, "the approval was taken back; see: %s", o.Command("why")))
}

// approve holds only for the plan that was seen. It consents to nothing.
func (c *command) approve(seen *v1alpha1.InstallPlan) error {
	c.progress.linef("Approving InstallPlan %s for %s.", seen.Name, strings.Join(seen.Spec.ClusterServiceVersionNames, ", "))
	current := seen.DeepCopy()
	return c.cluster.Edit(current, func() error {
		if current.UID != seen.UID {
			return fmt.Errorf("InstallPlan %s has changed meanwhile, and is not approved", seen.Name)
		}
		current.Spec.Approved = true
		delete(current.Annotations, install.AwaitsConsent) // Davit looks again at once, and asks anew if it must.
		return nil
	})
}

func refusePaused(o *explain.Operator) error {
	if o.Settings().Paused {
		return exitf(exitNo, "%s is paused; first: %s", o.Name, o.Command("resume"))
	}
	return nil
}

func approveCommand() *cobra.Command {
	c := newCommand("approve OPERATOR", "Approve the one plan that waits, and follow it", cobra.ExactArgs(1),
		"davit approve greeter", "davit approve greeter --plan install-1a2b3", "davit approve greeter --allow-data-loss --save-to dropped.json")
	c.waitFlags()
	reviewed := c.Flags().String("plan", "", "approve only if this is the plan that waits")
	var agreed consent
	c.Flags().BoolVar(&agreed.dataLoss, "allow-data-loss", false, "save the stored values that the plan has named, and consent to dropping them")
	c.Flags().StringVar(&agreed.saveTo, "save-to", "", "the new file for those values (default: PLAN-dropped-TIME.json)")
	c.Flags().BoolVar(&agreed.handOver, "hand-over", false, "give the operator the objects that the plan has named as someone else's")
	return c.onSubscription(func(o *explain.Operator, _ []string) error {
		switch {
		case o.Waiting() == nil:
			return noPlanWaits(o)
		case *reviewed != "" && *reviewed != o.Plan.Name:
			return exitf(exitNo, "the plan that waits is %s, not %s; review it: %s", o.Plan.Name, *reviewed, o.Command("diff"))
		}
		if err := cmp.Or(agreed.refuse(o), refusePaused(o)); err != nil {
			return err
		}
		defaultFile := fmt.Sprintf("%s-dropped-%s.json", o.Plan.Name, time.Now().UTC().Format("20060102-150405"))
		if err := c.giveConsent(o.Plan, cmp.Or(agreed.saveTo, defaultFile)); err != nil {
			return err
		}
		if err := c.approve(o.Plan); err != nil || c.noWait {
			return err
		}
		after, err := c.advance(o, o.Plan.UID, func(*explain.Operator) (bool, error) { return false, nil })
		if err != nil {
			return err
		}
		if err := c.conclude(after); err != nil || o.CSV == nil || o.CSV.Name == o.Subscription.Status.CurrentCSV || after.Version() != o.Version() {
			return err
		}
		return exitf(exitNo, "%s did not take the place of %s", o.Subscription.Status.CurrentCSV, o.CSV.Name)
	})
}

func upgradeCommand() *cobra.Command {
	c := newCommand("upgrade OPERATOR[@RANGE]", "Upgrade as far as the channel and the range allow, showing each plan that needs approval", cobra.ExactArgs(1),
		"davit upgrade greeter", "davit upgrade greeter@2.x --yes", "davit upgrade greeter --channel fast")
	c.timeoutFlag()
	c.yesFlag()
	c.pullFlags()
	channel := c.Flags().String("channel", "", "follow this channel from now on")
	return c.onSubscription(func(o *explain.Operator, args []string) error {
		_, versions, err := splitRange(args[0])
		if err := cmp.Or(err, refusePaused(o)); err != nil {
			return err
		}
		offer, err := c.cluster.OfferFor(o)
		if err != nil || *channel != "" && offer.Channel(*channel) == nil {
			return cmp.Or(err, exitf(exitNo, "the catalog has no channel %s of %s; see: %s", *channel, o.Name, o.Command("show")))
		}
		var annotations map[string]string
		if versions != nil {
			annotations = rangeSettings(versions.String(), false)
		}
		if versions != nil || *channel != "" {
			if err := c.change(o, *channel, annotations); err != nil {
				return err
			}
		}
		after, err := c.advance(o, "", c.review)
		if err != nil {
			return err
		}
		if err := c.conclude(after); err != nil {
			return err
		}
		if version, _ := after.Upgrade(offer); version != "" && after.Version() == o.Version() {
			return exitf(exitNo, "%s was not upgraded; see: %s", o.Name, o.Command("why"))
		}
		return nil
	})
}

// review shows a plan, and asks whether to go ahead.
func (c *command) review(o *explain.Operator) (bool, error) {
	if err := (consent{}).refuse(o); err != nil {
		return false, err
	}
	diff, err := c.diff(o.Plan)
	if err != nil {
		return false, fmt.Errorf("%w\nThis approves it unseen: %s", err, o.Command("approve"))
	}
	diff.write(c.notes())
	c.notes().write("\n")
	return true, c.ask("Approve it?")
}
