package installplan

import (
	"cmp"
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/access"
	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/settings"
)

func (c *controller) watchForPlans() {
	wake := func(plans []*v1alpha1.InstallPlan) { kube.WakeAll(c.loop, slices.DeleteFunc(plans, plan.Finished)) }
	c.Plans.OnChange(func(before, after *v1alpha1.InstallPlan) {
		if after != nil {
			wake(append(c.Siblings(after), after))
		}
	})
	c.CSVs.OnChange(func(before, after *kube.CSV) {
		if before == nil { // A step of someone else's plan may name it as an owner.
			wake(slices.DeleteFunc(c.Plans.In(after.Namespace), plan.Own))
		} else if after == nil || after.Status.Phase != before.Status.Phase {
			// A CRD's change may wait for this release to run, or for this user of the CRD to go.
			for _, crd := range bundle.UsedCRDs(before) {
				_, group, _ := strings.Cut(crd, ".")
				wake(slices.DeleteFunc(c.Plans.By(kube.ByAwaitedGroup, group), func(p *v1alpha1.InstallPlan) bool {
					return p.Namespace != before.Namespace && after != nil
				}))
			}
		}
	})
	c.OnGroupChange(func(group *operatorsv1.OperatorGroup) { wake(c.Plans.In(group.Namespace)) })
	c.Subscriptions.OnChange(func(before, after *v1alpha1.Subscription) {
		if before != nil && settings.IsPaused(before) && (after == nil || !settings.IsPaused(after)) {
			wake(c.Plans.In(before.Namespace))
		}
	})
	access.OnChange(c.Cluster, func(account kube.Key) {
		plans := c.Plans.In(account.Namespace)
		if !c.InstallsAs(account) {
			plans = slices.DeleteFunc(plans, plan.Own) // Only someone else's plan can name an account of its own.
		}
		wake(plans)
	})
	c.CRDs.OnEach(func(crd *kube.Metadata) {
		_, group, _ := strings.Cut(crd.Name, ".")
		wake(c.Plans.By(kube.ByAwaitedGroup, group))
	})
}

func (c *controller) watchForRepair() {
	c.OnAny(func(kind schema.GroupKind, object client.Object) {
		c.ledger.eachShipper(idOf(kind, object), c.repairs.Wake)
	})
	c.CSVs.OnChange(func(before, after *kube.CSV) {
		if before == nil {
			c.repairs.WakeFor(after)
		} else if after == nil {
			c.repairs.WakeFor(before)
			c.repairs.Wake(kube.Key{Namespace: before.Namespace, Name: before.Spec.Replaces})
			kube.WakeAll(c.repairs, c.CSVs.By(kube.ByReplaced, before.Namespace+"/"+before.Name))
		}
	})
	c.Plans.OnEach(func(p *v1alpha1.InstallPlan) {
		for _, name := range p.Spec.ClusterServiceVersionNames {
			c.repairs.Wake(kube.Key{Namespace: p.Namespace, Name: name})
		}
	})
	c.OnGroupChange(func(group *operatorsv1.OperatorGroup) { kube.WakeAll(c.repairs, c.CSVs.In(group.Namespace)) })
	record.OnChange(c.Cluster, c.repairs.Wake)
	c.Subscriptions.OnChange(func(before, after *v1alpha1.Subscription) {
		// Ready changes when a pause ends, and when the catalog has been read, which adopting may need.
		if before == nil || after == nil || !kube.Same(before.Status.GetCondition(settings.Ready), after.Status.GetCondition(settings.Ready)) {
			kube.WakeAll(c.repairs, c.Subscribed(cmp.Or(after, before)))
		}
	})
}
