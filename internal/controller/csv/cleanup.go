package csv

import (
	"context"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// finalize removes what garbage collection cannot, and lets the CSV go.
func (c *controller) finalize(ctx context.Context, csv *kube.CSV) error {
	if !controllerutil.ContainsFinalizer(csv, naming.CSVFinalizer) {
		return nil
	}
	if stopped, err := c.stopConversions(ctx, csv, c.goesWith(csv)); !stopped {
		return err // The pods run for as long as the CSV exists, and the migration needs them.
	}
	writer, owner := c.writer(csv), naming.CSVOwner(csv)
	going := c.outside(owner)
	if c.Successor(csv) != nil {
		// Garbage collection would take whatever else they own with them.
		going = append(going, c.deployments(csv)...)
	}
	if err := writer.Remove(ctx, going...); err != nil {
		return err
	}
	if err := writer.Retire(ctx); err != nil {
		return err
	}
	_, err := kube.Change(ctx, c.Cluster, kube.Davit, csv, func(csv *kube.CSV) { controllerutil.RemoveFinalizer(csv, naming.CSVFinalizer) })
	return client.IgnoreNotFound(err)
}

// outside lists a CSV's objects beyond its namespace, those that route requests first.
func (c *controller) outside(owner naming.Owner) []client.Object {
	readers := slices.DeleteFunc(c.RoleBindings.Untyped().OwnedBy(owner), func(binding client.Object) bool {
		return binding.GetNamespace() != metav1.NamespaceSystem
	})
	return slices.Concat(c.admissionConfigurations(owner), c.APIServices.Untyped().OwnedBy(owner),
		c.ClusterRoleBindings.Untyped().OwnedBy(owner), c.ClusterRoles.Untyped().OwnedBy(owner), readers)
}

// deployments lists those that are the CSV's, and that no other version has taken over.
func (c *controller) deployments(csv *kube.CSV) []client.Object {
	return slices.DeleteFunc(c.Deployments.Untyped().OwnedBy(naming.CSVOwner(csv)), func(live client.Object) bool {
		return naming.OwnerOf(live) != naming.CSVOwner(csv) || !naming.References(live, csv.UID)
	})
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
	writer := install.WriterNamed(c.Cluster, key, install.RightsUnder(c.Groups.In(key.Namespace)...))
	if err := writer.Remove(ctx, orphans...); err != nil {
		return err
	}
	return writer.Retire(ctx)
}
