package csv

import (
	"context"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/render"
)

// finalize removes what garbage collection cannot, and lets the CSV go.
func (c *controller) finalize(ctx context.Context, csv *kube.CSV) error {
	if !controllerutil.ContainsFinalizer(csv, naming.CSVFinalizer) {
		return nil
	}
	var services []string
	for _, webhook := range csv.Spec.WebhookDefinitions {
		services = append(services, render.ServiceName(webhook.DeploymentName))
	}
	others := slices.DeleteFunc(c.Originals(csv.Namespace), func(other *kube.CSV) bool { return other.DeletionTimestamp != nil })
	if err := c.stopConverting(ctx, csv, services, func(crd string) bool { return converts(others, crd) }); err != nil {
		return err
	}
	if err := apply.Prune(ctx, c.Cluster, c.outside(naming.CSVOwner(csv)), nil); err != nil {
		return err
	}
	if err := record.Close(ctx, c.Cluster, client.ObjectKeyFromObject(csv)); err != nil {
		return err
	}
	_, err := kube.Change(ctx, c.Cluster, csv, func(csv *kube.CSV) { controllerutil.RemoveFinalizer(csv, naming.CSVFinalizer) })
	return client.IgnoreNotFound(err)
}

// outside lists a CSV's objects beyond its namespace, those that route requests first.
func (c *controller) outside(owner naming.Owner) []client.Object {
	readers := slices.DeleteFunc(c.RoleBindings.Untyped().OwnedBy(owner), func(binding client.Object) bool {
		return binding.GetNamespace() != metav1.NamespaceSystem
	})
	all := slices.Concat(c.admissionConfigurations(owner), c.APIServices.Untyped().OwnedBy(owner),
		c.ClusterRoleBindings.Untyped().OwnedBy(owner), c.ClusterRoles.Untyped().OwnedBy(owner), readers)
	return slices.DeleteFunc(all, func(object client.Object) bool { return apply.Claimed(object) })
}

// sweep cleans up after a CSV that went without its finalizer having run.
func (c *controller) sweep(ctx context.Context, key kube.Key) error {
	owner := naming.NewOwner(naming.CSVKind, key.Namespace, key.Name)
	if c.Owner(owner) != nil {
		return nil
	}
	// People make labelled RBAC ahead of its CSV, so only Davit's own counts as left behind.
	orphans := slices.DeleteFunc(c.outside(owner), func(object client.Object) bool {
		return object.GetAnnotations()[apply.Stamp] == "" && c.KindOf(object) != apiServiceKind
	})
	if len(orphans) > 0 && key.Namespace != "" {
		// The watch of CSVs may be behind.
		if err := c.Reader.Get(ctx, key, c.Reference(&kube.CSV{})); client.IgnoreNotFound(err) != nil || err == nil {
			return err
		}
	}
	if err := apply.Prune(ctx, c.Cluster, orphans, nil); err != nil {
		return err
	}
	return record.Close(ctx, c.Cluster, key)
}
