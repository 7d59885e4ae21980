package kube

import (
	"context"
	"path"

	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"davit.dev/davit/internal/naming"
)

// Rewrite makes the API server store an object again, at its CRD's storage version, by a patch of nothing but this
// metadata. That is the API server's own upkeep and grants nobody anything, so it is always Davit's write.
func (c *Cluster) Rewrite(ctx context.Context, resource schema.GroupVersionResource, object metav1.Object, throughStatus bool, metadata map[string]any) error {
	patch := map[string]any{}
	if metadata != nil {
		patch["metadata"] = metadata
	}
	request := c.writer.Patch(types.MergePatchType).AbsPath(path.Join("/apis", resource.Group, resource.Version)).
		NamespaceIfScoped(object.GetNamespace(), object.GetNamespace() != "").
		Resource(resource.Resource).Name(object.GetName())
	if throughStatus {
		request.SubResource("status")
	}
	return request.SetHeader("Accept", answerWithMetadata).Body(naming.JSON(patch)).Do(Davit.requests(ctx)).Error()
}

// SetStoredVersions says that a CRD's objects are all stored at one version. It fails if the CRD's spec has changed
// since it was read.
func (c *Cluster) SetStoredVersions(ctx context.Context, crd *extensionsv1.CustomResourceDefinition, version string) error {
	patch := []map[string]any{
		{"op": "test", "path": "/metadata/uid", "value": crd.UID},
		{"op": "test", "path": "/metadata/generation", "value": crd.Generation},
		{"op": "replace", "path": "/status/storedVersions", "value": []string{version}},
	}
	target := c.Reference(crd)
	request := c.writer.Patch(types.JSONPatchType).Name(crd.Name).SubResource("status")
	err := c.send(ctx, Davit, request.Body(naming.JSON(patch)), target)
	if apierrors.IsInvalid(err) { // That is how the API server reports a failed test.
		return apierrors.NewConflict(extensionsv1.Resource("customresourcedefinitions"), crd.Name, err)
	}
	return err
}
