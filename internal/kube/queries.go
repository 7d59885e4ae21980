package kube

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
)

// Original returns the named CSV unless it is a copy.
func (c *Cluster) Original(namespace, name string) *CSV {
	if csv := c.CSVs.Get(namespace, name); csv != nil && !csv.IsCopied() {
		return csv
	}
	return nil
}

// Originals returns a namespace's CSVs without the copies.
func (c *Cluster) Originals(namespace string) []*CSV { return WithoutCopies(c.CSVs.In(namespace)) }

// WithoutCopies filters a list from the store of CSVs.
func WithoutCopies(csvs []*CSV) []*CSV { return slices.DeleteFunc(csvs, (*CSV).IsCopied) }

// Owner returns the CSV that owner labels name, or nil.
func (c *Cluster) Owner(owner naming.Owner) *CSV {
	return first(WithoutCopies(c.CSVs.By(ByIdentity, owner.String())))
}

// Predecessor returns the CSV that this one replaces, or nil. Members of a cycle replace nothing.
func (c *Cluster) Predecessor(csv *CSV) *CSV { return first(c.Ancestors(csv)) }

// Ancestors returns the chain of CSVs that this one replaces, nearest first.
func (c *Cluster) Ancestors(csv *CSV) []*CSV {
	var chain []*CSV
	for older := c.Original(csv.Namespace, csv.Spec.Replaces); older != nil && !slices.Contains(chain, older); older = c.Original(csv.Namespace, older.Spec.Replaces) {
		if older.Name == csv.Name {
			return nil
		}
		chain = append(chain, older)
	}
	return chain
}

// Successor returns the CSV that replaces this one and is not being deleted, or nil.
func (c *Cluster) Successor(csv *CSV) *CSV {
	return first(slices.DeleteFunc(WithoutCopies(c.CSVs.By(ByReplaced, csv.Namespace+"/"+csv.Name)), func(newer *CSV) bool {
		return newer.DeletionTimestamp != nil || c.Predecessor(newer) == nil
	}))
}

// Descendants returns the chain of CSVs that replace this one, nearest first.
func (c *Cluster) Descendants(csv *CSV) []*CSV {
	var chain []*CSV
	for newer := c.Successor(csv); newer != nil && !slices.Contains(chain, newer); newer = c.Successor(newer) {
		chain = append(chain, newer)
	}
	return chain
}

func first[T any](objects []*T) *T {
	if len(objects) == 0 {
		return nil
	}
	return objects[0]
}

// SubscriptionOf returns the Subscription that installed a CSV, or is installing it or its successor, or nil.
func (c *Cluster) SubscriptionOf(csv *CSV) *v1alpha1.Subscription {
	for _, member := range append([]*CSV{csv}, c.Descendants(csv)...) {
		if subscription := first(c.Subscriptions.By(ByCSV, member.Namespace+"/"+member.Name)); subscription != nil {
			return subscription
		}
	}
	return nil
}

// CurrentSubscription returns the Subscription whose installed version a CSV is, or nil.
func (c *Cluster) CurrentSubscription(csv *CSV) *v1alpha1.Subscription {
	if subscription := c.SubscriptionOf(csv); subscription != nil && subscription.Status.InstalledCSV == csv.Name {
		return subscription
	}
	return nil
}

// Subscribed returns the CSVs that a Subscription names, and those that they replace.
func (c *Cluster) Subscribed(subscription *v1alpha1.Subscription) (csvs []*CSV) {
	for _, name := range []string{subscription.Status.InstalledCSV, subscription.Status.CurrentCSV} {
		if csv := c.Original(subscription.Namespace, name); csv != nil && !slices.Contains(csvs, csv) {
			csvs = append(append(csvs, csv), slices.DeleteFunc(c.Ancestors(csv), func(older *CSV) bool { return slices.Contains(csvs, older) })...)
		}
	}
	return csvs
}

// Siblings returns the plans that have an owner in common with one, which is among them.
func (c *Cluster) Siblings(of *v1alpha1.InstallPlan) (plans []*v1alpha1.InstallPlan) {
	for _, owner := range of.OwnerReferences {
		plans = append(plans, c.Plans.By(BySubscription, string(owner.UID))...)
	}
	return slices.DeleteFunc(plans, func(p *v1alpha1.InstallPlan) bool { return p.Namespace != of.Namespace })
}

// Superseder returns a later plan that has taken the place of one, or nil.
func (c *Cluster) Superseder(of *v1alpha1.InstallPlan) *v1alpha1.InstallPlan {
	return first(slices.DeleteFunc(c.Siblings(of), func(other *v1alpha1.InstallPlan) bool { return !plan.Supersedes(other, of) }))
}

// Group returns a namespace's one OperatorGroup, or says why nothing can be installed there, in the words that OLM's clients match.
func (c *Cluster) Group(namespace string) (*operatorsv1.OperatorGroup, error) {
	switch groups := c.Groups.In(namespace); {
	case len(groups) == 0:
		return nil, errors.New("no operator group found that is managing this namespace")
	case len(groups) > 1:
		return nil, fmt.Errorf("more than one operator group(s) are managing this namespace count=%d", len(groups))
	case groups[0].Spec.ServiceAccountName != "" && c.ServiceAccounts.Get(namespace, groups[0].Spec.ServiceAccountName) == nil:
		return nil, fmt.Errorf("operator group %s names service account %s; please make sure the service account exists", groups[0].Name, groups[0].Spec.ServiceAccountName)
	case len(groups[0].Status.Namespaces) == 0:
		return nil, fmt.Errorf("no operator group found that is managing this namespace; %s has no target namespaces", groups[0].Name)
	default:
		return groups[0], nil
	}
}

// OnGroupChange reports each change to an OperatorGroup's spec or status. Its claims change with each operator that it gains.
func (c *Cluster) OnGroupChange(changed func(*operatorsv1.OperatorGroup)) {
	c.Groups.OnChange(func(before, after *operatorsv1.OperatorGroup) {
		if before == nil || after == nil || before.UID != after.UID || before.Generation != after.Generation || !Same(before.Status, after.Status) {
			changed(cmp.Or(after, before))
		}
	})
}

// InstallsAs reports whether a service account is the one that a group of its namespace names.
func (c *Cluster) InstallsAs(account Key) bool {
	return slices.ContainsFunc(c.Groups.In(account.Namespace), func(group *operatorsv1.OperatorGroup) bool { return group.Spec.ServiceAccountName == account.Name })
}

// Config returns OLMConfig "cluster", or nil.
func (c *Cluster) Config() *operatorsv1.OLMConfig { return c.Configs.Get("", "cluster") }

// Selector makes a list option of a label selector that is a constant.
func Selector(selector string) client.ListOption {
	parsed, _ := labels.Parse(selector)
	return client.MatchingLabelsSelector{Selector: parsed}
}
