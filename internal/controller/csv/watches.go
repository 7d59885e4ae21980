package csv

import (
	"maps"
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	operatorsv2 "github.com/operator-framework/api/pkg/operators/v2"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/access"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/tenancy"
)

func (c *controller) watch() {
	c.CSVs.OnChange(c.csvChanged)
	c.watchGroups()
	c.CRDs.OnChange(c.crdChanged)
	c.APIServices.OnEach(func(service *registrationv1.APIService) {
		c.Forget(service.Spec.Group)
		kube.WakeAll(c.loop, c.CSVs.By(kube.ByAPIService, service.Name))
	})
	for _, store := range []kube.AnyStore{
		c.Deployments.Untyped(), c.Services.Untyped(), c.Certificates.Untyped(), c.Validating.Untyped(), c.Mutating.Untyped(), c.APIServices.Untyped(),
		c.Roles.Untyped(), c.RoleBindings.Untyped(), c.ClusterRoles.Untyped(), c.ClusterRoleBindings.Untyped(),
	} {
		store.OnEach(c.ownedChanged)
	}
	c.ClusterRoles.OnChange(func(before, after *rbacv1.ClusterRole) {
		if after == nil && len(before.OwnerReferences) > 0 { // Perhaps one of the roles for users.
			definition := before.OwnerReferences[0].Name
			kube.WakeAll(c.loop, append(c.CSVs.By(kube.ByCRD, definition), c.CSVs.By(kube.ByAPIService, definition)...))
		}
	})
	access.OnChange(c.Cluster, c.rightsChanged)
	c.Conditions.OnEach(func(condition *operatorsv2.OperatorCondition) {
		kube.WakeAll(c.loop, c.CSVs.By(kube.ByReplaced, condition.Namespace+"/"+condition.Name))
	})
	c.Subscriptions.OnChange(c.subscriptionChanged)
	record.OnChange(c.Cluster, func(csv kube.Key) {
		c.loop.Wake(csv)
		c.orphans.Wake(csv)
	})
	c.Configs.OnChange(func(before, after *operatorsv1.OLMConfig) {
		if before == nil || after == nil || before.Generation != after.Generation {
			kube.WakeAll(c.loop, c.CSVs.All())
		}
	})
	if c.Proxies != nil {
		c.Proxies.Untyped().OnEach(func(client.Object) { kube.WakeAll(c.loop, c.CSVs.All()) })
	}
}

func (c *controller) csvChanged(before, after *kube.CSV) {
	for _, csv := range []*kube.CSV{before, after} {
		if csv == nil {
			continue
		}
		c.loop.WakeFor(csv)
		kube.WakeAll(c.loop, append(c.Ancestors(csv), c.CSVs.By(kube.ByReplaced, csv.Namespace+"/"+csv.Name)...))
		if after == nil || before != nil && (before.Generation != after.Generation || before.Status.Phase != after.Status.Phase) {
			c.wakeWhere(c.CSVs.In(csv.Namespace), func(other *kube.CSV) bool { return other.Status.Reason == v1alpha1.CSVReasonOwnerConflict })
			for _, api := range csv.Spec.APIServiceDefinitions.Owned {
				kube.WakeAll(c.loop, c.CSVs.By(kube.ByAPIService, api.GetName()))
			}
		}
	}
	if after == nil {
		c.orphans.WakeFor(before)
	}
}

func (c *controller) wakeWhere(csvs []*kube.CSV, affected func(*kube.CSV) bool) {
	for _, csv := range csvs {
		if affected(csv) {
			c.loop.WakeFor(csv)
		}
	}
}

func (c *controller) watchGroups() {
	wakeProviders := func(apis tenancy.APIs) {
		for api := range apis {
			kube.WakeAll(c.loop, c.CSVs.By(kube.ByClaim, api))
		}
	}
	c.OnGroupChange(func(group *operatorsv1.OperatorGroup) {
		kube.WakeAll(c.loop, c.CSVs.In(group.Namespace))
		wakeProviders(tenancy.Claimed(group))
	})
	c.Groups.OnChange(func(before, after *operatorsv1.OperatorGroup) {
		if before != nil && after != nil {
			wakeProviders(tenancy.Claimed(before).SymmetricDifference(tenancy.Claimed(after)))
		}
	})
}

func (c *controller) crdChanged(before, after *kube.Metadata) {
	crd := after
	if crd == nil {
		crd = before
	}
	kube.WakeAll(c.loop, c.CSVs.By(kube.ByCRD, crd.Name))
	_, group, _ := strings.Cut(crd.Name, ".")
	c.Forget(group)
	for _, csv := range c.CSVs.By(kube.ByNativeGroup, group) {
		c.loop.WakeFor(csv)
		// Discovery follows a CRD a moment later, and announces nothing.
		c.loop.WakeAfter(client.ObjectKeyFromObject(csv), discoveryInterval)
	}
}

func (c *controller) ownedChanged(object client.Object) {
	for _, owner := range naming.OwnersOf(object) {
		if csv := c.Owner(owner); csv != nil {
			c.loop.WakeFor(csv)
		} else if owner.Kind == naming.CSVKind && (object.GetNamespace() == "" || object.GetNamespace() == metav1.NamespaceSystem) {
			c.orphans.Wake(kube.Key{Namespace: owner.Namespace, Name: owner.Name})
		}
	}
}

func (c *controller) rightsChanged(account kube.Key) {
	c.wakeWhere(c.CSVs.In(account.Namespace), func(csv *kube.CSV) bool {
		return csv.Status.Phase == v1alpha1.CSVPhaseFailed || slices.Contains(render.ServiceAccounts(csv), account.Name)
	})
}

func (c *controller) subscriptionChanged(before, after *v1alpha1.Subscription) {
	if before != nil && after != nil && before.Generation == after.Generation && maps.Equal(before.Annotations, after.Annotations) &&
		before.Status.InstalledCSV == after.Status.InstalledCSV && before.Status.CurrentCSV == after.Status.CurrentCSV {
		return
	}
	for _, subscription := range []*v1alpha1.Subscription{before, after} {
		if subscription != nil {
			kube.WakeAll(c.loop, c.Subscribed(subscription))
		}
	}
}
