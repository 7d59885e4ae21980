package copiedcsv

import (
	"slices"
	"time"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/access"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
)

const (
	// restatusDelay lets the phases that an original passes in quick succession cost each copy one write.
	restatusDelay = 500 * time.Millisecond
	// summaryDelay lets a burst of changes cost OLMConfig one write.
	summaryDelay = time.Second
)

func (c *controller) watch() {
	summarise := func() { c.config.WakeAfter(kube.Key{}, summaryDelay) }
	c.CSVs.OnChange(func(before, after *kube.CSV) {
		summarise()
		switch {
		case after == nil:
			c.wakeCopies(before, 0)
			c.copies.WakeFor(before) // Its name may be free for a copy now.
		case after.IsCopied():
			c.copies.WakeFor(after)
		case before != nil && copiable(before):
			c.wakeCopies(after, restatusDelay)
		default:
			c.wakeCopies(after, 0)
		}
	})
	c.CSVs.OnDelete(func(uid types.UID) { c.digests.Delete(uid) })
	c.Copies.OnEach(func(copied *kube.Metadata) {
		c.copies.WakeFor(copied)
		summarise()
	})
	c.OnGroupChange(func(group *operatorsv1.OperatorGroup) {
		for _, csv := range c.Originals(group.Namespace) {
			c.wakeCopies(csv, 0)
		}
	})
	c.Namespaces.OnChange(func(before, after *corev1.Namespace) {
		if summarise(); before != nil {
			return
		}
		for _, csv := range slices.Concat(c.CSVs.By(kube.ByTarget, ""), c.CSVs.By(kube.ByTarget, after.Name)) {
			c.copies.Wake(kube.Key{Namespace: after.Name, Name: csv.Name})
		}
	})
	c.Configs.OnChange(func(before, after *operatorsv1.OLMConfig) {
		if summarise(); before.CopiedCSVsAreEnabled() != after.CopiedCSVsAreEnabled() {
			for _, csv := range c.CSVs.By(kube.ByTarget, "") {
				c.wakeCopies(csv, 0)
			}
		}
	})
	c.Roles.Untyped().OnEach(c.roleChanged)
	c.RoleBindings.Untyped().OnEach(c.roleChanged)
	access.OnChange(c.Cluster, func(account kube.Key) {
		for _, csv := range c.Originals(account.Namespace) {
			if !c.targetsOf(csv).All() && slices.Contains(render.ServiceAccounts(csv), account.Name) {
				c.wakeCopies(csv, restatusDelay)
			}
		}
	})
}

// wakeCopies wakes each copy of that name that exists or should.
func (c *controller) wakeCopies(csv *kube.CSV, delay time.Duration) {
	namespaces := slices.Clone(c.targetsOf(csv))
	if namespaces.All() {
		namespaces = nil
		for _, namespace := range c.Namespaces.All() {
			namespaces = append(namespaces, namespace.Name)
		}
	}
	for _, copied := range c.Copies.By(kube.ByOrigin, csv.Namespace+"/"+csv.Name) {
		namespaces = append(namespaces, copied.Namespace)
	}
	for _, namespace := range namespaces {
		c.copies.WakeAfter(kube.Key{Namespace: namespace, Name: csv.Name}, delay)
	}
}

func (c *controller) roleChanged(object client.Object) {
	if object.GetLabels()[naming.CopiedFrom] != "" {
		for _, ref := range object.GetOwnerReferences() {
			c.copies.Wake(kube.Key{Namespace: object.GetNamespace(), Name: ref.Name})
		}
	} else if csv := c.Owner(naming.OwnerOf(object)); csv != nil && !c.targetsOf(csv).All() {
		c.wakeCopies(csv, 0)
	}
}
