package csv

import (
	"context"
	"errors"
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/projection"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/tenancy"
)

// promote gives an operator that targets all namespaces its rights in all of them.
func (p *pass) promote(ctx context.Context) error {
	var promoted []client.Object
	if tenancy.TargetsOf(p.group).All() {
		var err error
		promoted, err = projection.Ensure(ctx, p.Cluster, p.csv, p.group, "", func(grant render.Grant) []client.Object { return grant.Promote(p.csv) })
		if err != nil {
			return err
		}
	}
	return p.keepPromoted(ctx, promoted)
}

func (p *pass) keepPromoted(ctx context.Context, wanted []client.Object) error {
	owner := naming.CSVOwner(p.csv)
	live := slices.Concat(p.ClusterRoleBindings.Untyped().OwnedBy(owner), p.ClusterRoles.Untyped().OwnedBy(owner))
	live = slices.DeleteFunc(live, func(object client.Object) bool { return !projection.Promoted(p.Cluster, object) })
	return p.writer(p.csv).Remove(ctx, apply.Unwanted(p.Cluster, live, wanted)...)
}

// publishUserRoles makes the roles by which people get to use the CSV's APIs.
func (p *pass) publishUserRoles(ctx context.Context) error {
	writer := p.writer(p.csv)
	var apis []render.OwnedAPI
	for _, described := range p.csv.Spec.CustomResourceDefinitions.Owned {
		if crd := p.CRDs.Get("", described.Name); crd != nil && writer.MayPublish(p.Cluster, p.csv, crd.Name) {
			plural, _, _ := strings.Cut(described.Name, ".")
			definition := naming.Reference(kube.CRDKind.GroupVersion().String(), kube.CRDKind.Kind, crd)
			apis = append(apis, render.OwnedAPI{API: bundle.CRDAPI(described), Name: described.Name, Resource: plural, Definition: definition})
		}
	}
	for _, described := range p.csv.Spec.APIServiceDefinitions.Owned {
		if service := p.APIServices.Get("", described.GetName()); service != nil && described.Name != "" {
			apis = append(apis, render.OwnedAPI{
				API:  bundle.API{Group: described.Group, Version: described.Version, Kind: described.Kind},
				Name: described.Name, Resource: described.Name,
				Definition: naming.Reference(apiServiceKind.GroupVersion().String(), apiServiceKind.Kind, service),
			})
		}
	}
	for _, api := range apis {
		api.Aggregate = aggregates(p.Config(), api.API)
		err := writer.Ensure(ctx, install.Publish, render.UserRoles(api))
		if errors.As(err, new(*install.ConsentNeeded)) {
			// The operator runs without them.
			p.Event(p.csv, corev1.EventTypeWarning, install.ObjectNotOwned, err.Error())
		} else if err != nil {
			return err
		}
	}
	return nil
}

func aggregates(config *operatorsv1.OLMConfig, api bundle.API) bool {
	if config == nil || config.Spec.Features == nil {
		return true
	}
	setting := config.Spec.Features.RoleAggregation
	return !setting.Disable || slices.Contains(setting.EnableAPIs, operatorsv1.GroupKind{Group: api.Group, Kind: api.Kind})
}
