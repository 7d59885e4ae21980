package cli

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/sets"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/live"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/settings"
)

// podInterval paces the look at pods, events and logs.
const podInterval = time.Second

// follow reports an operator's progress until the goal is reached. Unless patient, it gives up on a cause that waiting will not cure.
// On failure it prints the causes.
func (c *command) follow(start *explain.Operator, patient bool, goal func(*explain.Operator) bool) (*explain.Operator, error) {
	o, said := start, sets.New[string]()
	var looked time.Time
	err := c.cluster.Poll(func() (done bool, err error) {
		if o, err = c.cluster.Refresh(o); err != nil || goal(o) {
			return err == nil, err
		}
		// The faults of a version that is on its way out are no news.
		reason := o.State()
		leaving := start.CSV != nil && o.CSV != nil && o.CSV.UID == start.CSV.UID && reason != settings.OperatorNotRunning
		if (patient || !leaving) && reason != explain.Unseen && time.Since(looked) >= podInterval {
			c.cluster.LookAtPods(o)
			looked = time.Now()
		}
		obstacles := o.Obstacles()
		for _, obstacle := range obstacles {
			if !said.Has(obstacle.Cause) && reason != explain.Unseen {
				said.Insert(obstacle.Cause)
				c.progress.linef("%s: %s", o.Name, obstacle.Cause)
			}
		}
		if !patient && slices.ContainsFunc(obstacles, func(f explain.Finding) bool { return f.Lasting }) {
			return true, exitf(exitNo, "%s is not ready", o.Name)
		}
		return false, nil
	})
	if errors.Is(err, live.ErrTimeout) {
		err = exitf(exitTimeout, "%s is not ready after %s; Davit keeps at it", o.Name, c.cluster.Timeout)
	}
	if errors.As(err, new(exitError)) {
		c.cluster.LookAtPods(o)
		_ = c.print(status{Obstacles: o.Obstacles()}.of(o), func() {
			c.out.linef("%s in namespace %s is not ready:", o, o.Namespace)
			c.out.findings(o.Obstacles()...)
		})
	}
	return o, err
}

// awaitsApproval is false for a plan that the Subscription, as it now stands, may be about to leave behind.
func awaitsApproval(o *explain.Operator) bool {
	return o.Waiting() != nil && (o.State() == explain.Ready || o.State() == settings.RequiresApproval)
}

// atRest says that a version runs, and that nothing more happens unless someone approves it.
// Ready alone will not do, as an approval changes nothing in the Subscription to make that out of date.
func atRest(o *explain.Operator) bool {
	underWay := o.Plan != nil && o.Plan.Spec.Approved && o.Waiting() == nil && o.Plan.Status.Phase != v1alpha1.InstallPlanPhaseFailed &&
		o.Subscription.Status.CurrentCSV != "" && (o.CSV == nil || o.CSV.Name != o.Subscription.Status.CurrentCSV)
	return o.Runs() && len(o.Older) == 0 && !underWay && (o.State() == explain.Ready || awaitsApproval(o))
}

// settle follows an operator until it is at rest, unless --no-wait, and reports how it stands.
func (c *command) settle(o *explain.Operator) (err error) {
	if c.noWait {
		return c.print(status{}.of(o), func() {})
	}
	if o, err = c.follow(o, false, atRest); err != nil {
		return err
	}
	return c.conclude(o)
}

// conclude follows the dependencies that came with an operator's plan, which its own Ready says nothing of, and then reports.
func (c *command) conclude(o *explain.Operator) error {
	cluster, err := c.cluster.Read(o.Namespace)
	if err != nil {
		return err
	}
	for _, other := range cluster.Operators() {
		if other.Generated() && o.Plan != nil && other.Subscription.Annotations[naming.GeneratedBy] == o.Plan.Name && other.Subscription.UID != o.Subscription.UID {
			other.CSV = nil // It is arriving, so its faults count.
			if _, err := c.follow(other, false, atRest); err != nil {
				return err
			}
		}
	}
	return c.report(o)
}

// report prints how an operator at rest stands.
func (c *command) report(o *explain.Operator) error {
	s, err := c.statusOf(o)
	if err != nil {
		c.progress.linef("Warning: upgrades are unknown: %v", err)
	}
	return c.print(s, func() {
		c.out.linef("%s runs in namespace %s.", o, o.Namespace)
		if s.Hold != nil && strings.Contains(s.Hold.Cause, settings.Version) {
			c.out.linef("It stays within %s%s.", s.Range, map[bool]string{true: ", and its channel has " + s.Upgrade}[s.Upgrade != ""])
		} else if s.Hold != nil {
			c.out.linef("%s:", s.holdTitle())
			c.out.findings(*s.Hold)
		}
	})
}

func waitCommand() *cobra.Command {
	c := newCommand("wait OPERATOR", "Block until the Subscription, as it now stands, is Ready", cobra.ExactArgs(1), "davit wait greeter --timeout 10m")
	c.timeoutFlag()
	return c.onSubscription(func(o *explain.Operator, _ []string) error {
		o, err := c.follow(o, true, func(o *explain.Operator) bool { return o.State() == explain.Ready && atRest(o) })
		if err != nil {
			return err
		}
		return c.report(o)
	})
}
