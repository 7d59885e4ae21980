package csv

import (
	"context"
	"slices"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/tenancy"
)

// join gives the CSV its finalizer and its group's annotations, and claims its APIs for that group.
func (p *pass) join(ctx context.Context) (refusal *tenancy.Refusal, err error) {
	groups := p.Groups.In(p.csv.Namespace)
	p.csv, err = kube.Change(ctx, p.Cluster, kube.Davit, p.csv, func(csv *kube.CSV) {
		controllerutil.AddFinalizer(csv, naming.CSVFinalizer)
		if len(groups) == 1 {
			delete(csv.Annotations, operatorsv1.OperatorGroupTargetsAnnotationKey)
			csv.Annotations = naming.Merge(csv.Annotations, tenancy.MemberAnnotations(groups[0]))
		}
	})
	if refusal = tenancy.Admit(p.csv, groups); refusal != nil || err != nil {
		return refusal, err
	}
	p.group = groups[0]
	if refusal, claimed := p.claim(); claimed.Equal(tenancy.Claimed(p.group)) {
		return refusal, nil
	}
	p.claiming.Lock()
	defer p.claiming.Unlock()
	refusal, claimed := p.claim()
	p.group, err = kube.Change(ctx, p.Cluster, kube.Davit, p.group, func(group *operatorsv1.OperatorGroup) { tenancy.SetClaimed(group, claimed) })
	return refusal, err
}

func (p *pass) claim() (*tenancy.Refusal, tenancy.APIs) {
	apis := tenancy.Provided(p.csv)
	var rivals []*operatorsv1.OperatorGroup
	for api := range apis {
		rivals = append(rivals, p.Groups.By(kube.ByClaim, api)...)
	}
	claimed, refusal := tenancy.Claim(p.group, apis, rivals)
	return refusal, claimed
}

// groupIsBehind reports whether the status of a namespace's group is about to change. That change wakes its CSVs.
func (c *controller) groupIsBehind(namespace string) bool {
	groups := c.Groups.In(namespace)
	if len(groups) != 1 {
		return false
	}
	if account := groups[0].Spec.ServiceAccountName; account != "" && c.ServiceAccounts.Get(namespace, account) == nil {
		return false
	}
	targets, err := tenancy.Select(groups[0], c.Namespaces.All)
	return err == nil && !slices.Equal(targets, tenancy.TargetsOf(groups[0]))
}

// withdraw takes from a refused CSV what it has no claim to any more.
func (p *pass) withdraw(ctx context.Context, refusal *tenancy.Refusal) error {
	if refusal.Reason == v1alpha1.CSVReasonTooManyOperatorGroups {
		return nil // A stray second group must not break what runs under the first.
	}
	if err := p.keepPromoted(ctx, nil); err != nil || !tenancy.LostClaim(refusal.Reason) {
		return err
	}
	// Webhooks would otherwise block requests on behalf of pods that are gone.
	return p.writer(p.csv).Remove(ctx, append(p.admissionConfigurations(naming.CSVOwner(p.csv)), p.deployments(p.csv)...)...)
}
