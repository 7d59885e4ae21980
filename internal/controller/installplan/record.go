package installplan

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/render"
)

// record notes what is about to be installed for a CSV, before anything exists that only the record can remove.
func (r *run) record(ctx context.Context, csvItem *item) (err error) {
	csv := r.Original(r.plan.Namespace, csvItem.object.GetName())
	if csv == nil || csv.DeletionTimestamp != nil {
		return plan.Lasting(fmt.Errorf("ClusterServiceVersion %s was deleted during the install", csvItem.object.GetName()))
	}
	installed := record.Record{Namespace: csv.Namespace, UID: csv.UID, Unvouched: !csvItem.vouched}
	if installed.Lineage, err = r.lineage(csv, csvItem); err != nil {
		return err
	}
	var shipped, own []*unstructured.Unstructured
	for _, it := range r.itemsOf(csvItem) {
		shipped = append(shipped, it.object)
		object, tie, err := r.prepare(it)
		if err != nil || it == csvItem {
			// A kind that the plan has yet to define is recorded by a later attempt.
			continue
		}
		if installed.Objects = append(installed.Objects, r.Reference(object)); tie == install.ByClaim {
			installed.Claims = append(installed.Claims, r.Reference(object))
		}
		if naming.OwnerOf(object) == naming.CSVOwner(csv) {
			object.SetOwnerReferences(nil)
			own = append(own, object)
		}
	}
	roles, rolesErr := ofKind[rbacv1.Role](own, "Role")
	bindings, bindingsErr := ofKind[rbacv1.RoleBinding](own, "RoleBinding")
	if err := errors.Join(rolesErr, bindingsErr); err != nil {
		return plan.Lasting(err)
	}
	installed.Grants = render.Grants(roles, bindings)
	return record.Write(ctx, r.Cluster, installed, shipped)
}

// itemsOf lists a CSV's item and those of its bundle.
func (r *run) itemsOf(csvItem *item) []*item {
	return slices.DeleteFunc(slices.Clone(r.items), func(it *item) bool {
		return it.csv != csvItem.csv || it.kind() == v1alpha1.SubscriptionKind || it.kind() == "Secret" || it.kind() == naming.CSVKind && it != csvItem
	})
}

func ofKind[T any](objects []*unstructured.Unstructured, kind string) (typed []*T, err error) {
	for _, object := range objects {
		if object.GetKind() == kind {
			typed = append(typed, new(T))
			err = errors.Join(err, runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, typed[len(typed)-1]))
		}
	}
	return typed, err
}

// lineage carries over from the replaced CSV what a rollback needs to know.
func (r *run) lineage(csv *kube.CSV, csvItem *item) (record.Lineage, error) {
	release := record.ReleaseOf(csvItem.csv)
	release.Name, release.Image, release.Vouched = csv.Name, csvItem.image, csvItem.vouched
	earlier, err := record.Of(r.Cluster, csv)
	if err != nil {
		return record.Lineage{}, err
	}
	lineage, back := record.Lineage{Release: release}, plan.GoesBackTo(r.plan, csv.Name)
	if replaced := r.Predecessor(csv); replaced != nil {
		before, err := record.LineageOf(r.Cluster, replaced)
		if err != nil {
			return lineage, err
		}
		if lineage = before.Upgraded(release); back {
			lineage = before.Downgraded(release)
		}
	} else if earlier != nil {
		lineage.Failed = earlier.Failed
	}
	if earlier != nil {
		lineage.Healthy, lineage.LastHealthy = earlier.Healthy, earlier.LastHealthy
	}
	return lineage, nil
}
