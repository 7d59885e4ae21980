package cli

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/live"
	"davit.dev/davit/internal/settings"
)

// status is what every command that acts on an operator prints as JSON or YAML.
type status struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Version   string `json:"version,omitempty"`
	Channel   string `json:"channel,omitempty"`
	Range     string `json:"range,omitempty"`
	// State is Ready, or the reason why not.
	State     string            `json:"state"`
	Obstacles []explain.Finding `json:"obstacles,omitempty"`
	// Upgrade is the version at the head of the channel, and Hold what keeps the operator from moving.
	Upgrade       string            `json:"upgrade,omitempty"`
	Hold          *explain.Finding  `json:"hold,omitempty"`
	NewerChannels []explain.Finding `json:"newerChannels,omitempty"`
	Purpose       *explain.Finding  `json:"purpose,omitempty"`
}

// of fills in what the operator's own objects say.
func (s status) of(o *explain.Operator) status {
	s.Namespace, s.Name, s.Version = o.Namespace, o.Name, o.Version()
	if s.State = o.State(); o.Subscription != nil {
		s.Channel, s.Range = cmp.Or(s.Channel, o.Subscription.Spec.Channel), o.Subscription.Annotations[settings.Version]
	}
	return s
}

// statusOf adds what the catalog says. With an error, the status is good but for that.
func (c *command) statusOf(o *explain.Operator) (status, error) {
	offer, err := c.cluster.OfferFor(o)
	s := status{Channel: o.Channel(offer), NewerChannels: o.NewerChannels(offer)}.of(o)
	s.Upgrade, s.Hold = o.Upgrade(offer)
	return s, err
}

func (s status) holdTitle() string {
	if s.Upgrade == "" {
		return "Why it would not upgrade"
	}
	return "Why it is not upgrading to " + s.Upgrade
}

func listCommand() *cobra.Command {
	c := newCommand("list", "List operators with their version, health, available upgrade and what holds that back", cobra.NoArgs, "davit list", "davit list -A -o json")
	everywhere := c.Flags().BoolP("all-namespaces", "A", false, "list those of every namespace")
	return c.onCluster(func([]string) error {
		if *everywhere {
			c.namespace = ""
		}
		cluster, err := c.cluster.Read(c.namespace)
		if err != nil {
			return err
		}
		operators := cluster.Operators()
		statuses := make([]status, len(operators))
		none := "-"
		if err := live.Each(operators, func(i int, o *explain.Operator) (err error) {
			statuses[i], err = c.statusOf(o)
			return err
		}); err != nil {
			c.progress.linef("Warning: upgrades are unknown: %v", err)
			none = "?"
		}
		return c.print(statuses, func() {
			rows := [][]string{{"NAMESPACE", "NAME", "VERSION", "CHANNEL", "STATE", "UPGRADE", "HELD BACK"}}
			for _, s := range statuses {
				hold := cmp.Or(s.Hold, &explain.Finding{Cause: "-"})
				rows = append(rows, []string{s.Namespace, s.Name, cmp.Or(s.Version, "-"), cmp.Or(s.Channel, "-"), s.State, cmp.Or(s.Upgrade, none), hold.Cause})
			}
			switch {
			case len(statuses) > 0:
				c.out.table("", rows)
			case *everywhere:
				c.progress.linef("No operator is installed.")
			default:
				c.progress.linef("Namespace %s has no operator; -A looks in all.", c.namespace)
			}
		})
	})
}

func whyCommand() *cobra.Command {
	c := newCommand("why OPERATOR", "Say why an operator is not ready, is not upgrading, or is installed at all, and what to do", cobra.ExactArgs(1), "davit why greeter")
	return c.onOperator(c.cluster.ReadAround, func(cluster *explain.Cluster, o *explain.Operator, _ []string) error {
		s, err := c.statusOf(o)
		if err != nil {
			c.progress.linef("Warning: upgrades are unknown: %v", err)
		}
		c.cluster.LookAtPods(o)
		s.Obstacles, s.Purpose = append(o.Obstacles(), cluster.AilingProviders(o)...), new(cluster.Purpose(o))
		err = c.print(s, func() { s.explain(c.out, o) })
		if s.State != explain.Ready {
			return exitf(exitNo, "%s is not ready", o.Name)
		}
		return err
	})
}

func (s status) explain(out *console, o *explain.Operator) {
	health, title := "is ready", "But there is trouble"
	if s.State != explain.Ready {
		health, title = fmt.Sprintf("is not ready (%s)", s.State), "Why it is not ready"
	}
	out.linef("%s in namespace %s %s.", o, o.Namespace, health)
	section := func(title string, findings ...explain.Finding) {
		if len(findings) > 0 {
			out.heading("%s:", title)
			out.findings(findings...)
		}
	}
	section(title, s.Obstacles...)
	if s.Hold != nil {
		section(s.holdTitle(), *s.Hold)
	}
	section("Newer elsewhere", s.NewerChannels...)
	section("Why it is installed", *s.Purpose)
}
