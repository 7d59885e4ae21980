// Package csv runs ClusterServiceVersions: it checks their requirements, installs what they describe and reports their health.
package csv

import (
	"cmp"
	"context"
	"sync"
	"time"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/lifecycle"
	"davit.dev/davit/internal/metrics"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/tenancy"
)

type controller struct {
	*kube.Cluster
	metrics       *metrics.Metrics
	loop, orphans *kube.Loop
	// claiming keeps two groups from claiming one API at once, and binding two namespaces from taking one name.
	claiming, binding sync.Mutex
}

// Register adds the controller's loops and handlers to a cluster.
func Register(cluster *kube.Cluster, m *metrics.Metrics) {
	c := &controller{Cluster: cluster, metrics: m}
	c.loop, c.orphans = c.ManageInTurn("csv", 8, c.reconcile), c.ManageInTurn("orphans", 2, c.sweep)
	c.watch()
}

// pass is one look at one CSV.
type pass struct {
	*controller
	csv   *kube.CSV
	group *operatorsv1.OperatorGroup
	now   time.Time
	// ancestors and descendants are the CSV's replacement chain, nearest first.
	ancestors, descendants []*kube.CSV
	workloads              []*workload
	routes                 []*route
	status                 *v1alpha1.ClusterServiceVersionStatus
}

func (c *controller) reconcile(ctx context.Context, key kube.Key) error {
	csv := c.CSVs.Get(key.Namespace, key.Name)
	switch {
	case csv == nil:
		return nil
	case csv.DeletionTimestamp != nil:
		return c.finalize(ctx, csv)
	case csv.IsCopied() || c.Closing(csv.Namespace) || c.groupIsBehind(csv.Namespace):
		return nil
	}
	p := &pass{controller: c, csv: csv, now: time.Now(), ancestors: c.Ancestors(csv), descendants: c.Descendants(csv), status: csv.Status.DeepCopy()}
	if cause := csv.Annotations[naming.Unreadable]; cause != "" {
		unreadable := &tenancy.Refusal{Reason: v1alpha1.CSVReasonInvalidStrategy, Message: "the csv cannot be read: " + cause}
		return p.report(ctx, lifecycle.Run(lifecycle.StateOf(csv), lifecycle.Facts{Refusal: unreadable}, nil))
	}
	return p.run(ctx)
}

// writer acts with the rights of the namespace's group.
func (c *controller) writer(csv *kube.CSV) install.Writer {
	return install.NewWriter(c.Cluster, csv, install.RightsUnder(c.Groups.In(csv.Namespace)...))
}

func (p *pass) run(ctx context.Context) error {
	facts, err := p.gather(ctx)
	if err != nil {
		return err
	}
	var failure error
	path := lifecycle.Run(lifecycle.StateOf(p.csv), facts, func() lifecycle.Facts {
		facts.Attempt = &lifecycle.Attempt{}
		if failure = p.install(ctx); failure == nil {
			failure = cmp.Or(p.pruneOldNames(ctx), p.judge(ctx, &facts))
		}
		if failure != nil {
			facts.Attempt = &lifecycle.Attempt{Failure: failure.Error(), Forbidden: apierrors.IsForbidden(failure)}
		}
		return facts
	})
	if kube.Passing(failure) {
		return failure
	}
	state := lifecycle.StateOf(p.csv)
	if len(path) > 0 {
		state = path[len(path)-1]
	}
	if facts.Attempt == nil && lifecycle.Running(state) && facts.BadWebhook == "" && !facts.GivenUp && !facts.Paused {
		failure = p.install(ctx)
	}
	if err := p.report(ctx, path); err != nil {
		return err
	}
	return cmp.Or(p.settle(ctx, state, facts), failure)
}

// settle does what follows from the state that was reported.
func (p *pass) settle(ctx context.Context, state lifecycle.State, facts lifecycle.Facts) error {
	switch state.Phase {
	case v1alpha1.CSVPhaseDeleting:
		return p.Delete(ctx, kube.Davit, p.csv)
	case v1alpha1.CSVPhaseInstalling:
		p.lookAgainAt(p.status.LastTransitionTime.Add(lifecycle.InstallTimeout))
	case v1alpha1.CSVPhaseSucceeded:
		if facts.Outage > 0 {
			p.lookAgainAt(p.now.Add(lifecycle.OutageTolerance - facts.Outage))
		}
		if !facts.Paused {
			return p.publishUserRoles(ctx)
		}
	case v1alpha1.CSVPhaseFailed:
		if facts.Refusal != nil {
			return p.withdraw(ctx, facts.Refusal)
		}
	}
	return nil
}

func (p *pass) lookAgainAt(when time.Time) {
	p.loop.WakeAfter(client.ObjectKeyFromObject(p.csv), time.Until(when))
}

// report writes the status once, and an Event for each state on the path.
func (p *pass) report(ctx context.Context, path []lifecycle.State) error {
	scratch := &kube.CSV{Status: *p.status}
	now := metav1.NewTime(p.now)
	for _, state := range path {
		scratch.SetPhase(state.Phase, state.Reason, state.Message, &now)
	}
	p.status = &scratch.Status
	if p.status.LastTransitionTime == nil {
		p.status.LastTransitionTime = &now
	}
	if kube.Same(p.status, p.csv.Status) {
		return nil
	}
	if _, err := p.SetStatus(ctx, p.csv, p.status); err != nil {
		return err
	}
	previous := lifecycle.StateOf(p.csv)
	for _, state := range path {
		kind := corev1.EventTypeNormal
		if state.Phase == v1alpha1.CSVPhaseFailed {
			kind = corev1.EventTypeWarning
		}
		if state.Reason != v1alpha1.CSVReasonDetectedClusterChange {
			p.Event(p.csv, kind, string(state.Reason), state.Message)
		}
		if state.Phase == v1alpha1.CSVPhaseReplacing && previous.Phase != state.Phase {
			p.metrics.Upgrades.Inc()
		}
		previous = state
	}
	return nil
}
