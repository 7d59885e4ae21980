package csv

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/blang/semver/v4"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	registration "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1/helper"

	"davit.dev/davit/internal/access"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
)

const (
	present            = v1alpha1.RequirementStatusReasonPresent
	notPresent         = v1alpha1.RequirementStatusReasonNotPresent
	notSatisfied       = v1alpha1.RequirementStatusReasonPresentNotSatisfied
	deploymentFound    = v1alpha1.StatusReason("DeploymentFound")
	deploymentNotFound = v1alpha1.StatusReason("DeploymentNotFound")

	versionNotServed = "CRD version not served"
)

type requirement = v1alpha1.RequirementStatus

func newRequirement(kind schema.GroupVersionKind, name string, status v1alpha1.StatusReason, message string) requirement {
	return requirement{Group: kind.Group, Version: kind.Version, Kind: kind.Kind, Name: name, Status: status, Message: message}
}

func isMet(r requirement) bool { return r.Status == present || r.Status == deploymentFound }

// unmet names each requirement that is not met.
func unmet(requirements []requirement) string {
	var names []string
	for _, r := range requirements {
		if !isMet(r) {
			names = append(names, fmt.Sprintf("%s %s is %s", r.Kind, r.Name, r.Status))
		}
	}
	return strings.Join(names, ", ")
}

func invalidStrategy(csv *kube.CSV) string {
	strategy := csv.Spec.InstallStrategy
	if strategy.StrategyName != v1alpha1.InstallStrategyNameDeployment {
		return fmt.Sprintf("%q is not %q", strategy.StrategyName, v1alpha1.InstallStrategyNameDeployment)
	}
	names := sets.New[string]()
	for _, entry := range strategy.StrategySpec.DeploymentSpecs {
		if names.Has(entry.Name) {
			return fmt.Sprintf("deployment %s is listed twice", entry.Name)
		}
		names.Insert(entry.Name)
	}
	for _, permission := range slices.Concat(strategy.StrategySpec.Permissions, strategy.StrategySpec.ClusterPermissions) {
		for _, rule := range permission.Rules {
			if err := access.Check(rule); err != nil {
				return fmt.Sprintf("service account %s: %v", permission.ServiceAccountName, err)
			}
		}
	}
	return ""
}

func (p *pass) requirements(ctx context.Context) ([]requirement, error) {
	var all []requirement
	for _, check := range []func(context.Context) ([]requirement, error){p.kubeVersion, p.crds, p.apiServices, p.nativeAPIs} {
		some, err := check(ctx)
		if err != nil {
			return nil, err
		}
		all = append(all, some...)
	}
	for _, name := range sets.List(sets.New(render.ServiceAccounts(p.csv)...)) {
		all = append(all, p.serviceAccount(name))
	}
	return all, nil
}

func (p *pass) kubeVersion(context.Context) ([]requirement, error) {
	wanted := p.csv.Spec.MinKubeVersion
	if wanted == "" {
		return nil, nil
	}
	server, err := p.KubeVersion()
	if err != nil {
		return nil, err
	}
	status, message := present, fmt.Sprintf("CSV minKubeVersion (%s) less than server version (v%s)", wanted, server)
	if minimum, err := semver.Parse(strings.TrimPrefix(wanted, "v")); err != nil {
		status, message = notSatisfied, "CSV version parsing error"
	} else if minimum.GT(server) {
		status, message = notSatisfied, fmt.Sprintf("CSV version requirement not met: minKubeVersion (%s) > server version (v%s)", wanted, server)
		p.lookAgainAt(p.now.Add(kube.VersionMaxAge)) // Nothing announces an upgrade of the cluster.
	}
	return []requirement{newRequirement(kube.CSVKind, p.csv.Name, status, message)}, nil
}

func (p *pass) crds(ctx context.Context) ([]requirement, error) {
	versions := map[string]string{}
	for _, described := range slices.Concat(p.csv.Spec.CustomResourceDefinitions.Required, p.csv.Spec.CustomResourceDefinitions.Owned) {
		versions[described.Name] = described.Version
	}
	var all []requirement
	for _, name := range slices.Sorted(maps.Keys(versions)) {
		crd, err := p.CRD(ctx, name)
		if err != nil {
			return nil, err
		}
		r := newRequirement(kube.CRDKind, name, notPresent, "CRD is not present")
		switch {
		case crd == nil || crd.DeletionTimestamp != nil:
		case p.csv.OwnsCRD(name) && len(p.awaitedUpdate(crd)) > 0:
			r.Status, r.Message = notSatisfied, "CRD installed alongside other CSV(s): "+strings.Join(p.awaitedUpdate(crd), ", ")
		case !apihelpers.HasServedCRDVersion(crd, versions[name]):
			r.Message = versionNotServed
		case !kube.Established(crd):
			r.Status, r.Message = v1alpha1.RequirementStatusReasonNotAvailable, "CRD is present but the Established condition is False (not available)"
		default:
			r.Status, r.Message, r.UUID = present, "CRD is present and Established condition is true", string(crd.UID)
		}
		all = append(all, r)
	}
	return all, nil
}

// awaitedUpdate names the replaced CSVs that a CRD still belongs to, unless it has been updated for this one.
func (p *pass) awaitedUpdate(crd metav1.Object) []string {
	alongside := sets.New[string]()
	for _, csv := range naming.InstalledAlongside(crd) {
		if csv.Namespace == p.csv.Namespace {
			alongside.Insert(csv.Name)
		}
	}
	var names []string
	for _, older := range p.ancestors {
		if alongside.Has(p.csv.Name) || !alongside.Has(older.Name) {
			break
		}
		names = append(names, older.Name)
	}
	return names
}

var apiServiceKind = registrationv1.SchemeGroupVersion.WithKind("APIService")

func (p *pass) apiServices(ctx context.Context) ([]requirement, error) {
	var all []requirement
	for _, api := range p.csv.GetRequiredAPIServiceDescriptions() {
		r := newRequirement(apiServiceKind, api.GetName(), notPresent, "")
		if served, _ := p.answers(ctx, api); served {
			r.Status, r.UUID = present, string(p.APIServices.Get("", api.GetName()).GetUID())
		}
		all = append(all, r)
	}
	for _, api := range p.csv.GetOwnedAPIServiceDescriptions() {
		status := deploymentNotFound
		if deploys(p.csv, api.DeploymentName) {
			status = deploymentFound
		}
		all = append(all, newRequirement(apiServiceKind, api.GetName(), status, ""))
	}
	return all, nil
}

// answers reports whether an APIService is available and lists the described kind.
func (p *pass) answers(ctx context.Context, api v1alpha1.APIServiceDescription) (bool, error) {
	live := p.APIServices.Get("", api.GetName())
	if live == nil || !registration.IsAPIServiceConditionTrue(live, registrationv1.Available) {
		return false, nil
	}
	served, err := p.Serves(ctx, schema.GroupVersionKind{Group: api.Group, Version: api.Version, Kind: api.Kind})
	if !served {
		p.lookAgainAt(p.now.Add(discoveryInterval))
	}
	return served, err
}

func (p *pass) nativeAPIs(ctx context.Context) ([]requirement, error) {
	var all []requirement
	for _, api := range p.csv.Spec.NativeAPIs {
		kind := schema.GroupVersionKind(api)
		r := newRequirement(kind, api.Version+"."+api.Group, notPresent, "Native API does not exist")
		served, err := p.Serves(ctx, kind)
		if err != nil {
			return nil, err
		}
		if served {
			r.Status, r.Message = present, "Native API exists"
		}
		all = append(all, r)
	}
	return all, nil
}

func (p *pass) serviceAccount(name string) requirement {
	r := newRequirement(schema.GroupVersionKind{Version: "v1", Kind: rbacv1.ServiceAccountKind}, name, present, "")
	account := p.ServiceAccounts.Get(p.csv.Namespace, name)
	if account == nil {
		r.Status, r.Message = notPresent, "Service account does not exist"
		return r
	}
	ownedByCSV := slices.ContainsFunc(account.OwnerReferences, func(ref metav1.OwnerReference) bool { return ref.Kind == naming.CSVKind })
	if ownedByCSV && !naming.References(account, p.csv.UID) {
		r.Status, r.Message = notSatisfied, "Service account is owned by another ClusterServiceVersion"
		return r
	}
	check := func(scope, namespace string, permissions []v1alpha1.StrategyDeploymentPermissions) {
		rights := access.Of(p.Cluster, kube.Key{Namespace: p.csv.Namespace, Name: name}, namespace, nil)
		for _, permission := range permissions {
			if permission.ServiceAccountName != name {
				continue
			}
			for _, rule := range permission.Rules {
				dependent := v1alpha1.DependentStatus{
					Group: rbacv1.GroupName, Version: "v1", Kind: "PolicyRule",
					Status: v1alpha1.DependentStatusReasonSatisfied, Message: scope + " rule:" + string(naming.JSON(rule)),
				}
				if !rights.Allow(rule) {
					dependent.Status = v1alpha1.DependentStatusReasonNotSatisfied
					r.Status, r.Message = notSatisfied, "Policy rule not satisfied for service account"
				}
				r.Dependents = append(r.Dependents, dependent)
			}
		}
	}
	check("namespaced", p.csv.Namespace, p.csv.Spec.InstallStrategy.StrategySpec.Permissions)
	check("cluster", "", p.csv.Spec.InstallStrategy.StrategySpec.ClusterPermissions)
	return r
}
