// Package subscription resolves each namespace's Subscriptions, makes their InstallPlans and reports on them.
package subscription

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/metrics"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/resolve"
	"davit.dev/davit/internal/settings"
	"davit.dev/davit/internal/tenancy"
)

type controller struct {
	*kube.Cluster
	library *content.Library
	metrics *metrics.Metrics
	// loop is keyed by namespace.
	loop *kube.Loop
	// missingSince and unpackingSince map a Subscription's UID to when it lost its CSV, and began to wait for a bundle.
	missingSince, unpackingSince sync.Map
}

// Register adds the controller's loops and handlers to a cluster.
func Register(cluster *kube.Cluster, library *content.Library, m *metrics.Metrics) {
	c := &controller{Cluster: cluster, library: library, metrics: m}
	c.loop = c.ManageInTurn("subscription", 8, c.reconcile)
	c.watch()
}

func (c *controller) watch() {
	wake := func(object client.Object) { c.loop.Wake(kube.Key{Namespace: object.GetNamespace()}) }
	for _, store := range []kube.AnyStore{c.Subscriptions.Untyped(), c.Plans.Untyped(), c.CSVs.Untyped(), c.Groups.Untyped()} {
		store.OnEach(wake)
	}
	wakeUsers := func(namespace string, everywhere bool) {
		if c.loop.Wake(kube.Key{Namespace: namespace}); everywhere {
			for _, subscription := range c.Subscriptions.All() {
				wake(subscription)
			}
		}
	}
	catalogChanged := func(key kube.Key) { wakeUsers(key.Namespace, key.Namespace == c.library.GlobalNamespace) }
	c.library.OnChange(catalogChanged)
	c.Catalogs.OnChange(func(before, after *content.Source) {
		if before == nil || after == nil || before.Generation != after.Generation {
			catalogChanged(client.ObjectKeyFromObject(cmp.Or(after, before)))
		}
	})
	c.CSVs.OnChange(func(before, after *kube.CSV) {
		if csv := cmp.Or(after, before); shared(before) != shared(after) {
			wakeUsers(csv.Namespace, true)
		}
	})
	c.Deployments.Untyped().OnChange(func(before, after client.Object) {
		if after == nil {
			wake(before) // A paused operator's CSV does not tell.
		}
	})
	c.Conditions.Untyped().OnEach(wake)
	c.Subscriptions.OnDelete(func(uid types.UID) {
		c.missingSince.Delete(uid)
		c.unpackingSince.Delete(uid)
	})
}

// shared reports whether a CSV runs for all namespaces.
func shared(csv *kube.CSV) bool {
	return csv != nil && !csv.IsCopied() && csv.DeletionTimestamp == nil && tenancy.MemberTargets(csv).All() && !tenancy.Refused(csv.Status.Reason)
}

// pass is one look at one namespace.
type pass struct {
	*controller
	key           kube.Key
	group         *operatorsv1.OperatorGroup
	subscriptions []*subscription
	heads         func() []head
}

// subscription is one Subscription with what the pass has found out about it.
type subscription struct {
	*v1alpha1.Subscription
	// status is what is to be written.
	status *v1alpha1.SubscriptionStatus
	// installed is the CSV that status.installedCSV names, if it exists.
	installed *kube.CSV
	// lineage is the installed CSV's, and lastHealthy is what it can go back to, if anything.
	lineage     record.Lineage
	lastHealthy *catalog.Bundle
	// Settings holds the well-formed ones, and invalid says what is wrong with the others.
	settings.Settings
	invalid error
	resolve.Outcome
	// waitsFor names a frozen Subscription without which this one cannot move.
	waitsFor string
	// unpacking is content.ErrLoading, or why a bundle of its next plan cannot be had.
	unpacking error
}

// frozen reports whether nothing may be planned for the Subscription.
func (s *subscription) frozen() bool { return s.Paused || s.invalid != nil }

func (c *controller) reconcile(ctx context.Context, key kube.Key) error {
	p := &pass{controller: c, key: key}
	p.heads = sync.OnceValue(p.findHeads)
	var deleted []*subscription
	var failures []error
	for _, cached := range c.Subscriptions.In(key.Namespace) {
		s := &subscription{Subscription: cached, status: cached.Status.DeepCopy()}
		if s.Settings, s.invalid = settings.Of(cached); cached.DeletionTimestamp != nil {
			deleted = append(deleted, s)
		} else if cached.Spec != nil {
			p.subscriptions = append(p.subscriptions, s)
		} else if cause := cached.Annotations[naming.Unreadable]; cause != "" {
			failures = append(failures, p.reportUnreadable(ctx, s, cause))
		}
	}
	for _, s := range deleted {
		failures = append(failures, p.uninstall(ctx, s))
	}
	if len(p.subscriptions) == 0 || c.Closing(key.Namespace) {
		return errors.Join(failures...)
	}
	for _, s := range p.subscriptions {
		p.observe(s)
		if err := p.guard(ctx, s, s.Uninstall); err != nil {
			return err
		}
		failures = append(failures, p.trace(ctx, s))
	}
	failures = append(failures, p.resolveAndPlan(ctx))
	for _, s := range p.subscriptions {
		c.metrics.Count(s.UID)
		failures = append(failures, p.report(ctx, s))
	}
	return errors.Join(append(failures, p.collectPlans(ctx))...)
}

func (p *pass) named(name string) *subscription {
	return p.subscriptions[slices.IndexFunc(p.subscriptions, func(s *subscription) bool { return s.Name == name })]
}

func (p *pass) writeStatus(ctx context.Context, s *subscription) error {
	if kube.Same(s.status, s.Status) {
		return nil
	}
	s.status.LastUpdated = metav1.Now()
	_, err := p.SetStatus(ctx, s.Subscription, s.status)
	if err == nil {
		p.announce(s)
	}
	return err
}

func (p *pass) reportUnreadable(ctx context.Context, s *subscription, cause string) error {
	s.setReady(settings.SettingInvalid, "the spec cannot be read: "+cause+"; nothing changes until that is corrected")
	return client.IgnoreNotFound(p.writeStatus(ctx, s))
}

// report writes a Subscription's status if it has changed, and labels the parts of its Operator.
func (p *pass) report(ctx context.Context, s *subscription) error {
	p.setConditions(s)
	if err := p.writeStatus(ctx, s); err != nil {
		return client.IgnoreNotFound(err)
	}
	label := naming.PackageLabels(s.Spec.Package, s.Namespace)
	parts, latest := []client.Object{s.Subscription}, p.planOf(s)
	if s.installed != nil {
		parts = append(parts, s.installed)
	}
	if latest != nil {
		parts = append(parts, latest)
	}
	for _, earlier := range p.Plans.By(kube.BySubscription, string(s.UID)) {
		if latest == nil || earlier.UID != latest.UID {
			if err := p.SetLabels(ctx, kube.Davit, earlier, nil, naming.ComponentLabel(s.Spec.Package+"."+s.Namespace)); err != nil {
				return err
			}
		}
	}
	for _, part := range parts {
		if err := p.SetLabels(ctx, kube.Davit, part, label); err != nil {
			return err
		}
	}
	return nil
}
