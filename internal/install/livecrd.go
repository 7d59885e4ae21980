package install

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/utils/keymutex"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
)

// crdLocks lets one change of a CRD run at a time, whichever namespaces the plans are in.
var crdLocks = keymutex.NewHashed(1024)

func lockCRD(name string) (unlock func()) {
	crdLocks.LockKey(name)
	return func() { _ = crdLocks.UnlockKey(name) } // It never fails.
}

// liveCRD is a CRD in both of the forms that are worked with.
type liveCRD struct {
	*crdcheck.CRD
	untyped *unstructured.Unstructured
}

func typedCRD(object *unstructured.Unstructured) (*crdcheck.CRD, error) {
	crd := &crdcheck.CRD{}
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, crd); err != nil {
		return nil, err
	}
	if crdcheck.StorageVersion(crd) == nil {
		return nil, errors.New("spec.versions must have exactly one version marked as storage version")
	}
	return crd, nil
}

// fetchCRD returns nil if there is none.
func fetchCRD(ctx context.Context, c *kube.Cluster, name string) (*liveCRD, error) {
	if c.CRDs.Get("", name) == nil {
		return nil, nil
	}
	untyped := kube.Empty(kube.CRDKind)
	if err := c.Reader.Get(ctx, kube.Key{Name: name}, untyped); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	typed, err := typedCRD(untyped)
	if err != nil {
		return nil, err
	}
	return &liveCRD{typed, untyped}, nil
}

// readCRD is fetchCRD for the holder of the CRD's lock, who has first to undo a pause that an interrupted change left.
func readCRD(ctx context.Context, c *kube.Cluster, name string) (*liveCRD, error) {
	live, err := fetchCRD(ctx, c, name)
	if live == nil || !WritesArePaused(live) {
		return live, err
	}
	if err := resumeWrites(kube.InEarnest(ctx), c, live); err != nil {
		return nil, err
	}
	return fetchCRD(ctx, c, name)
}

// rereadCRD fails if the CRD's spec is not of that generation.
func rereadCRD(ctx context.Context, c *kube.Cluster, earlier *liveCRD, generation int64) (*liveCRD, error) {
	live, err := fetchCRD(ctx, c, earlier.Name)
	if err == nil && (live == nil || live.UID != earlier.UID || live.Generation != generation) {
		err = conflict(earlier.CRD, "someone else has changed the CRD")
	}
	return live, err
}
