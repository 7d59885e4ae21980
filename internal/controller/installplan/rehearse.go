package installplan

import (
	"context"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/certs"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/render"
)

const rehearsalWidth = 8

// rehearse tries each step that is still to come as a dry run, so that a plan that would be refused changes nothing.
func (r *run) rehearse(ctx context.Context) error {
	if err := r.checkPackagesAgree(); err != nil {
		return err
	}
	failures := make([][]error, len(r.items))
	var group errgroup.Group
	group.SetLimit(rehearsalWidth)
	for i, it := range r.items {
		// Whoever can edit a plan can mark a step as done, and the record would extend its role to other namespaces.
		if !pending(it) && (it.kind() != "Role" || !r.rights().Scoped()) {
			continue
		}
		group.Go(func() error {
			failures[i] = r.rehearseStep(ctx, it)
			return nil
		})
	}
	_ = group.Wait() // The first failure in the plan's order is reported, so that the message holds still.
	var asked questions
	for _, err := range slices.Concat(failures...) {
		more := questionsIn(err)
		if err != nil && more == nil {
			return err
		}
		asked = append(asked, more...)
	}
	if len(asked) > 0 {
		return asked
	}
	return nil
}

func (r *run) rehearseStep(ctx context.Context, it *item) []error {
	_, err := r.write(ctx, it)
	if questionsIn(err) == nil && r.needsEarlierStep(it) {
		return nil
	}
	if err != nil || it.kind() != naming.CSVKind {
		return []error{err}
	}
	return r.rehearseWorkloads(ctx, it)
}

// needsEarlierStep reports whether a dry run would fail only for want of a role or a CRD that the plan has yet to make.
func (r *run) needsEarlierStep(it *item) bool {
	role, _, _ := unstructured.NestedString(it.object.Object, "roleRef", "name")
	return slices.ContainsFunc(r.items, func(other *item) bool {
		switch other.kind() {
		case "Role", "ClusterRole":
			return pending(other) && other.object.GetName() == role && r.rights().Scoped()
		case bundle.CRDKind:
			defines := func(api bundle.API) bool {
				return api.Kind == it.object.GetKind() && api.Group == it.object.GroupVersionKind().Group
			}
			return !plan.Done(other.step) && slices.ContainsFunc(bundle.CRDAPIs(other.object), defines)
		}
		return false
	})
}

// rehearseWorkloads finds the names that the CSV will need and that someone else has. It also protects a running
// version from an upgrade whose Deployments would be refused. A first install has nothing to protect, and its CSV
// reports the refusal.
func (r *run) rehearseWorkloads(ctx context.Context, it *item) (failures []error) {
	csv, writer := it.csv, r.writer(it)
	for _, entry := range csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs {
		var settings render.Settings
		if len(render.Ports(csv, entry.Name)) > 0 {
			settings.CAHash = "rehearsal"
			for _, object := range render.ServingObjects(csv, entry, render.Service(csv, entry, nil), certs.Serving{}) {
				failures = append(failures, writer.CheckName(ctx, object))
			}
		}
		deployment := render.Deployment(csv, entry, settings)
		deployment.OwnerReferences = nil
		if r.Original(r.plan.Namespace, csv.Spec.Replaces) == nil {
			failures = append(failures, writer.CheckName(ctx, deployment))
		} else {
			failures = append(failures, writer.EnsureDeployment(ctx, deployment))
		}
	}
	return failures
}

// checkPackagesAgree refuses a plan whose packages ship one object differently. The dry runs cannot tell, as neither is
// written.
func (r *run) checkPackagesAgree() error {
	type name struct{ kind, name string }
	first := map[name]*item{}
	for _, it := range r.items {
		key := name{it.kind(), it.object.GetName()}
		other, clashes := first[key]
		if !clashes {
			first[key] = it
		} else if other.csv != it.csv && !install.Agree(it.object, other.object) {
			return plan.Lasting(fmt.Errorf("%s and %s each ship %s %s, and differ on it; "+
				"install one of them first, and then hand the object over",
				other.step.Resolving, it.step.Resolving, it.object.GetKind(), key.name))
		}
	}
	return nil
}
