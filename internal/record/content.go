package record

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/naming"
)

// A release's objects are lines of JSON, gzipped and cut into Secrets that are named by their hashes.
// They are Secrets because bundles ship Secrets, and they go with the last record that owns them.
const (
	partKey = "objects.gz"
	// partSize is under the limit of 1 MiB on a Secret.
	partSize = 900 << 10
)

func partName(part []byte) string {
	hash := sha256.Sum256(part)
	return fmt.Sprintf("davit-objects-%x", hash[:16])
}

func pack(objects []*unstructured.Unstructured) (names []string, parts map[string][]byte) {
	var packed bytes.Buffer
	writer := gzip.NewWriter(&packed)
	for _, object := range objects {
		_, _ = writer.Write(naming.JSON(object.Object)) // A buffer takes everything.
	}
	_ = writer.Close()
	parts = map[string][]byte{}
	for part := range slices.Chunk(packed.Bytes(), partSize) {
		names = append(names, partName(part))
		parts[names[len(names)-1]] = part
	}
	return names, parts
}

// keep makes a record an owner of the named parts, and creates those that it has the bytes of.
func keep(ctx context.Context, c *kube.Cluster, stored *corev1.ConfigMap, names []string, parts map[string][]byte) error {
	owners := []metav1.OwnerReference{naming.Reference("v1", "ConfigMap", stored)}
	for _, name := range names {
		var err error
		switch live := c.Secrets.Get(c.Namespace, name); {
		case live == nil && parts[name] != nil:
			err = c.Create(ctx, kube.Davit, &corev1.Secret{
				ObjectMeta: metav1.ObjectMeta{Namespace: c.Namespace, Name: name, Labels: map[string]string{kube.RecordLabel: "objects"}, OwnerReferences: owners},
				Immutable:  new(true), Data: map[string][]byte{partKey: parts[name]},
			})
		case live != nil && !naming.References(live, stored.UID):
			_, err = c.Patch(ctx, kube.Davit, live, types.StrategicMergePatchType, naming.JSON(map[string]any{"metadata": map[string]any{"ownerReferences": owners}}))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Kept reports whether the release's objects can be loaded.
func (r Release) Kept(c *kube.Cluster) bool {
	return len(r.Content) > 0 && !slices.ContainsFunc(r.Content, func(name string) bool { return c.Secrets.Get(c.Namespace, name) == nil })
}

// Load returns the release's objects, generated ones included, as its plan had them.
func (r Release) Load(ctx context.Context, c *kube.Cluster) (*bundle.Bundle, error) {
	loaded, err := r.load(ctx, c.Reader, c.Namespace)
	if err != nil {
		return nil, fmt.Errorf("reading the record of %s: %w", r.Name, err)
	}
	loaded.Image = r.Image
	return loaded, nil
}

// Object returns the release's object of that kind and name, or nil.
func (r Release) Object(ctx context.Context, c *kube.Cluster, kind, name string) (*unstructured.Unstructured, error) {
	if !r.Kept(c) {
		return nil, nil
	}
	loaded, err := r.Load(ctx, c)
	if err != nil {
		return nil, err
	}
	for _, object := range loaded.Objects {
		if object.GetKind() == kind && object.GetName() == name {
			return object, nil
		}
	}
	return nil, nil
}

func (r Release) load(ctx context.Context, reader client.Reader, namespace string) (*bundle.Bundle, error) {
	var packed bytes.Buffer
	for _, name := range r.Content {
		part := &corev1.Secret{}
		if err := reader.Get(ctx, kube.Key{Namespace: namespace, Name: name}, part); err != nil {
			return nil, err
		}
		if partName(part.Data[partKey]) != name {
			return nil, errors.New("Secret " + name + " is damaged")
		}
		packed.Write(part.Data[partKey])
	}
	text, err := gzip.NewReader(&packed)
	if err != nil {
		return nil, err
	}
	documents, err := manifest.All(text)
	if err != nil {
		return nil, err
	}
	return bundle.FromDocuments(documents)
}
