package copiedcsv

import (
	"context"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
)

// digest identifies the two parts of a copy that are written apart, at one resourceVersion.
// Only the metadata of copies is watched, so a version that Davit did not write is the sign of an edit.
type digest struct{ version, content, status string }

func digestOf(csv *kube.CSV) digest {
	return digest{
		version: csv.ResourceVersion,
		content: naming.HashJSON([]any{csv.Labels, csv.Annotations, csv.Spec, len(csv.OwnerReferences), len(csv.Finalizers)}),
		status:  naming.HashJSON(csv.Status),
	}
}

// wanted is the digest of an original's copies, worked out once for all of them.
func (c *controller) wanted(original *kube.CSV) digest {
	known, _ := c.digests.Load(original.UID)
	wanted, _ := known.(digest)
	if wanted.version != original.ResourceVersion {
		wanted = digestOf(render.Copy(original, "", c.slim))
		wanted.version = original.ResourceVersion
		c.digests.Store(original.UID, wanted)
	}
	return wanted
}

// write brings a copy up to date in as few requests as it can, and returns it.
func (c *controller) write(ctx context.Context, original *kube.CSV, key kube.Key, live client.Object) (client.Object, error) {
	known, _ := c.written.Load(key)
	have, _ := known.(digest)
	if live != nil && have.version != live.GetResourceVersion() {
		whole := &kube.CSV{}
		if err := c.Reader.Get(ctx, key, whole); err != nil {
			return nil, err
		}
		live, have = whole, digestOf(whole)
	}
	want := c.wanted(original)
	if have.content != want.content || have.status != want.status {
		copied := render.Copy(original, key.Namespace, c.slim)
		status := copied.Status
		copied.Status = v1alpha1.ClusterServiceVersionStatus{} // The API server would read it, and drop it.
		var err error
		switch {
		case live == nil:
			live, err = copied, c.Create(ctx, kube.Davit, copied)
		case have.content != want.content:
			copied.ResourceVersion = live.GetResourceVersion()
			live, err = copied, c.Update(ctx, kube.Davit, copied)
		}
		if err == nil && have.status != want.status {
			// The metadata is all that it needs beside the status.
			written := c.Reference(live)
			written.ResourceVersion = live.GetResourceVersion()
			live, err = c.SetStatus(ctx, written, status)
		}
		if err != nil {
			return nil, err
		}
	}
	want.version = live.GetResourceVersion()
	c.written.Store(key, want)
	return live, nil
}
