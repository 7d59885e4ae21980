package cli

import (
	"cmp"
	"maps"
	"strings"

	"github.com/spf13/cobra"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/settings"
)

// change edits a Subscription in one write. An empty annotation is removed, and an empty channel left as it is.
func (c *command) change(o *explain.Operator, channel string, annotations map[string]string) error {
	s := o.Subscription
	return c.cluster.Edit(s, func() error {
		s.Annotations = naming.Merge(s.Annotations, annotations)
		maps.DeleteFunc(s.Annotations, func(key, value string) bool { _, given := annotations[key]; return given && value == "" })
		s.Spec.Channel = cmp.Or(channel, s.Spec.Channel)
		return nil
	})
}

// rangeSettings take back the permission to downgrade that an earlier range may have had.
func rangeSettings(versions string, downgrade bool) map[string]string {
	return map[string]string{settings.Version: versions, settings.Downgrade: map[bool]string{true: settings.Allow}[downgrade]}
}

func pinCommand() *cobra.Command {
	c := newCommand("pin OPERATOR[@RANGE] [RANGE]", "Keep an operator at its version, or within a range", cobra.RangeArgs(1, 2),
		"davit pin greeter", "davit pin greeter 1.x", "davit pin greeter --remove")
	c.waitFlags()
	remove := c.Flags().Bool("remove", false, "lift the pin")
	downgrade := c.Flags().Bool("allow-downgrade", false, "step back into a range that is below the installed version")
	c.MarkFlagsMutuallyExclusive("remove", "allow-downgrade")
	return c.onSubscription(func(o *explain.Operator, args []string) error {
		_, versions, err := splitRange(strings.Join(args, "@"))
		text := o.Version()
		switch {
		case err != nil:
			return err
		case *remove && versions != nil:
			return exitf(exitUsage, "--remove takes no range")
		case *remove:
			text = ""
		case versions != nil:
			text = versions.String()
		case text == "":
			return exitf(exitUsage, "no version of %s is installed yet, so name a range", o.Name)
		}
		if err := c.change(o, "", rangeSettings(text, *downgrade)); err != nil {
			return err
		}
		if *remove {
			c.progress.linef("%s is no longer pinned.", o.Name)
		} else {
			c.progress.linef("%s is pinned to %s.", o.Name, text)
		}
		return c.settle(o)
	})
}

func rollbackCommand() *cobra.Command {
	c := newCommand("rollback OPERATOR", "Return to the last healthy version, and stay there", cobra.ExactArgs(1), "davit rollback greeter")
	c.timeoutFlag()
	return c.onSubscription(func(o *explain.Operator, _ []string) error {
		if err := refusePaused(o); err != nil {
			return err
		}
		version := o.Condition(settings.RollbackAvailable)
		if version == "" {
			return exitf(exitNo, "%s has no healthy version to return to; this picks one: %s", o.Name, o.Command("pin", "VERSION", "--allow-downgrade"))
		}
		if err := c.change(o, "", rangeSettings(version, true)); err != nil {
			return err
		}
		c.progress.linef("%s is pinned to %s.", o.Name, version)
		// Asking for the step back is approving it.
		o, err := c.advance(o, "", func(o *explain.Operator) (bool, error) {
			return o.Plan.Status.Message == "" && plan.GoesBackTo(o.Plan, o.Subscription.Status.CurrentCSV), nil
		})
		if err == nil && o.Version() != version {
			o, err = c.follow(o, false, func(o *explain.Operator) bool { return atRest(o) && o.Version() == version })
		}
		if err != nil {
			return err
		}
		return c.report(o)
	})
}

func pauseCommand() *cobra.Command {
	c := newCommand("pause OPERATOR", "Stop upgrades, repairs and rollbacks of an operator, for an incident", cobra.ExactArgs(1), "davit pause greeter")
	c.waitFlags()
	return c.onSubscription(func(o *explain.Operator, _ []string) error {
		err := c.change(o, "", map[string]string{settings.Paused: "true"})
		if err == nil && !c.noWait {
			o, err = c.follow(o, true, func(o *explain.Operator) bool { return o.State() != explain.Unseen })
		}
		if err != nil {
			return err
		}
		return c.print(status{}.of(o), func() { c.out.linef("%s is paused until: %s", o, o.Command("resume")) })
	})
}

func resumeCommand() *cobra.Command {
	c := newCommand("resume OPERATOR", "End a pause", cobra.ExactArgs(1), "davit resume greeter")
	c.waitFlags()
	return c.onSubscription(func(o *explain.Operator, _ []string) error {
		if err := c.change(o, "", map[string]string{settings.Paused: ""}); err != nil {
			return err
		}
		return c.settle(o)
	})
}
