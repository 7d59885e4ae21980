package install

import (
	"context"
	"fmt"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
)

// rewriter stores a CRD's objects again, at its storage version.
type rewriter struct {
	cluster *kube.Cluster
	crd     *crdcheck.CRD
	// next is the CRD as it will be after the migration.
	next *crdcheck.CRD
}

func (r rewriter) rewrite(ctx context.Context, object *kube.Metadata) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	version := r.writableVersion()
	resource := crdcheck.ListKind(r.crd, version.Name).GroupVersion().WithResource(r.crd.Spec.Names.Plural)
	stored, err := r.moveManagers(ctx, resource, object)
	if !stored && (err == nil || isRefusal(err)) {
		// The whole object is stored either way, and admission webhooks seldom have a say in a status.
		err = r.write(ctx, resource, object, crdcheck.HasStatus(version), nil)
	}
	name := r.crd.Spec.Names.Kind + " " + cache.MetaObjectToName(object).String()
	switch {
	case client.IgnoreNotFound(err) == nil:
		return nil
	case isRefusal(err):
		// A refusal may quote the object, which may be another tenant's.
		return fmt.Errorf("%s, which its schema or an admission webhook does not let anyone write; "+
			"correct or delete it", name)
	}
	return fmt.Errorf("%s: %w", name, err)
}

// write waits for its turn, so that second attempts count towards the pace too.
func (r rewriter) write(
	ctx context.Context, resource schema.GroupVersionResource, object *kube.Metadata, status bool, metadata map[string]any,
) error {
	if err := rewritePace.Wait(ctx); err != nil {
		return err
	}
	return r.cluster.Rewrite(ctx, resource, object, status, metadata)
}

// writableVersion is a served version that is not going, since those refuse writes.
func (r rewriter) writableVersion() *crdcheck.Version {
	if staying := crdcheck.ReadableVersion(r.next); staying != nil {
		if version := crdcheck.VersionOf(r.crd, staying.Name); version != nil && version.Served {
			return version
		}
	}
	return crdcheck.ReadableVersion(r.crd)
}

func isRefusal(err error) bool {
	return apierrors.IsInvalid(err) || apierrors.IsForbidden(err) || apierrors.IsBadRequest(err)
}

// moveManagers rewrites an object whose managed fields name a version that is going.
// The API server refuses every server-side apply to an object that names a version which it does not know.
// It reports whether the object is now known to be stored at the storage version.
func (r rewriter) moveManagers(
	ctx context.Context, resource schema.GroupVersionResource, object *kube.Metadata,
) (stored bool, err error) {
	listedAt := object.ResourceVersion
	err = retry.RetryOnConflict(retry.DefaultRetry, func() error {
		managers := slices.Clone(object.ManagedFields)
		for i, manager := range managers {
			if version := versionNamedBy(r.next, manager); version == nil || !version.Served {
				managers[i].APIVersion = resource.GroupVersion().String()
			}
		}
		if kube.Same(managers, object.ManagedFields) {
			// Whoever wrote the object since it was listed has stored it at the storage version.
			stored = object.ResourceVersion != listedAt
			return nil
		}
		metadata := map[string]any{"resourceVersion": object.ResourceVersion, "managedFields": managers}
		err := r.write(ctx, resource, object, false, metadata)
		if apierrors.IsConflict(err) {
			fresh := &kube.Metadata{}
			fresh.SetGroupVersionKind(resource.GroupVersion().WithKind(r.crd.Spec.Names.Kind))
			if err := r.cluster.Reader.Get(ctx, client.ObjectKeyFromObject(object), fresh); err != nil {
				return err
			}
			object = fresh
		}
		stored = err == nil
		return err
	})
	return stored, err
}

func versionNamedBy(crd *crdcheck.CRD, manager metav1.ManagedFieldsEntry) *crdcheck.Version {
	return crdcheck.VersionOf(crd, schema.FromAPIVersionAndKind(manager.APIVersion, "").Version)
}

// hasManagersAtRemovedVersions reports whether any object was written through a version that the next CRD lacks.
func (r rewriter) hasManagersAtRemovedVersions(ctx context.Context) (found bool, err error) {
	removed := func(version crdcheck.Version) bool { return crdcheck.VersionOf(r.next, version.Name) == nil }
	readable := crdcheck.ReadableVersion(r.crd)
	if readable == nil || !slices.ContainsFunc(r.crd.Spec.Versions, removed) {
		return false, nil
	}
	err = crdcheck.Each(ctx, r.cluster.Reader, r.crd, readable.Name, func(object *unstructured.Unstructured) {
		found = found || slices.ContainsFunc(object.GetManagedFields(), func(manager metav1.ManagedFieldsEntry) bool {
			return versionNamedBy(r.next, manager) == nil
		})
	})
	return found, err
}
