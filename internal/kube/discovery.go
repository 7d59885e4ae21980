package kube

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/blang/semver/v4"
	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/version"
	"k8s.io/client-go/discovery"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Discovery answers what the API server is and serves.
type Discovery struct {
	client discovery.DiscoveryInterface
	// served remembers kinds that were found, until Forget. Absence is never remembered.
	served sync.Map

	mutex   sync.Mutex
	version *version.Info
	asked   time.Time
}

const (
	// VersionMaxAge is how long the API server's version is remembered.
	VersionMaxAge    = time.Minute
	discoveryTimeout = 5 * time.Second
)

// KubeVersion is the API server's version without any pre-release part.
func (d *Discovery) KubeVersion() (semver.Version, error) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	if time.Since(d.asked) > VersionMaxAge {
		info, err := d.client.ServerVersion()
		if err != nil {
			return semver.Version{}, err
		}
		d.version, d.asked = info, time.Now()
	}
	release, _, _ := strings.Cut(strings.TrimPrefix(d.version.GitVersion, "v"), "-")
	return semver.Parse(release)
}

// Serves reports whether a kind is in discovery.
func (d *Discovery) Serves(ctx context.Context, kind schema.GroupVersionKind) (bool, error) {
	if _, known := d.served.Load(kind); known {
		return true, nil
	}
	if kind.Version == "" || strings.ContainsAny(kind.Group+kind.Version, "/%") || strings.Contains(kind.Group+kind.Version, "..") {
		return false, nil
	}
	var list metav1.APIResourceList
	err := d.client.RESTClient().Get().AbsPath(apiPath(kind)).Timeout(discoveryTimeout).MaxRetries(0).Do(ctx).Into(&list)
	if apierrors.IsNotFound(err) {
		return false, nil
	}
	found := slices.ContainsFunc(list.APIResources, func(r metav1.APIResource) bool { return r.Kind == kind.Kind })
	if found {
		d.served.Store(kind, true)
	}
	return found, err
}

// Forget drops what is known of a group's kinds.
func (d *Discovery) Forget(group string) {
	d.served.Range(func(kind, _ any) bool {
		if kind.(schema.GroupVersionKind).Group == group {
			d.served.Delete(kind)
		}
		return true
	})
}

// CRD returns a CRD without its schemas, or nil. It asks the API server only after the CRD's spec has changed.
func (c *Cluster) CRD(ctx context.Context, name string) (*extensionsv1.CustomResourceDefinition, error) {
	watched := c.CRDs.Get("", name)
	if watched == nil {
		return nil, nil
	}
	known, _ := c.crds.Load(name)
	crd, _ := known.(*extensionsv1.CustomResourceDefinition)
	if crd == nil || crd.UID != watched.UID || crd.Generation != watched.Generation || !Established(crd) && crd.ResourceVersion != watched.ResourceVersion {
		crd = &extensionsv1.CustomResourceDefinition{}
		if err := c.Reader.Get(ctx, client.ObjectKey{Name: name}, crd); err != nil {
			return nil, client.IgnoreNotFound(err)
		}
		for i, v := range crd.Spec.Versions {
			crd.Spec.Versions[i] = extensionsv1.CustomResourceDefinitionVersion{Name: v.Name, Served: v.Served, Storage: v.Storage}
		}
		crd.ObjectMeta = metav1.ObjectMeta{Name: name, UID: crd.UID, Generation: crd.Generation, ResourceVersion: crd.ResourceVersion}
		c.crds.Store(name, crd)
	}
	current := *crd
	current.ObjectMeta = watched.ObjectMeta
	return &current, nil
}

// Established reports whether a CRD's resources can be used.
func Established(crd *extensionsv1.CustomResourceDefinition) bool {
	return apihelpers.IsCRDConditionTrue(crd, extensionsv1.Established) && apihelpers.IsCRDConditionTrue(crd, extensionsv1.NamesAccepted)
}
