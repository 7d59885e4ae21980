package content

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"davit.dev/davit/internal/handover"
	"davit.dev/davit/internal/image"
	"davit.dev/davit/internal/kube"
)

// Routes are the ways to an image's files.
type Routes struct {
	Puller *image.Puller
	// Helper is Davit's own image. Without it there is no route through a node.
	Helper string
	// NodeOnly leaves every pull to the nodes, where pod admission and their own policy apply.
	NodeOnly bool
}

// artifact is an image that has been found, by either route.
type artifact interface {
	Pinned() string
	// CatalogDir is empty if the image is known to hold no file-based catalog.
	CatalogDir() (string, error)
	Read(dir string, limits image.Limits, read func(fs.FS) error) error
	Close()
}

// open finds an image with a source's own credentials, and else through a node. The source may be nil.
func (l *Library) open(ctx context.Context, source *Source, reference string) (artifact, error) {
	if err := l.routes.Puller.Allows(reference); err != nil {
		return nil, err
	}
	viaNode := source != nil && l.routes.Helper != ""
	if l.routes.NodeOnly {
		if !viaNode {
			return nil, fmt.Errorf("%s can be pulled only through a node, which needs its CatalogSource", reference)
		}
		return l.throughNode(ctx, source, reference, false)
	}
	credentials, err := l.credentials(ctx, source)
	if err != nil {
		return nil, err
	}
	direct, err := l.routes.Puller.Open(ctx, reference, credentials)
	var failure *image.PullError
	if !viaNode || !errors.As(err, &failure) || !failure.NodeMayKnow {
		return direct, err
	}
	pulled, nodeErr := l.throughNode(ctx, source, reference, failure.Refused)
	if nodeErr != nil {
		return nil, fmt.Errorf("%w; through a node: %w", err, nodeErr)
	}
	return pulled, nil
}

// throughNode takes an image that a node holds already only where that cannot be another tenant's private one.
func (l *Library) throughNode(ctx context.Context, source *Source, reference string, refused bool) (artifact, error) {
	secretsElsewhere := slices.ContainsFunc(l.cluster.Catalogs.All(), func(other *Source) bool { return other.Namespace != source.Namespace && l.Private(other) })
	return handover.Open(ctx, l.cluster, l.routes.Helper, source, reference, refused || secretsElsewhere)
}

func (l *Library) credentials(ctx context.Context, source *Source) (image.Credentials, error) {
	credentials := image.Credentials{}
	if source == nil {
		return credentials, nil
	}
	for _, name := range source.Spec.Secrets {
		secret := &corev1.Secret{}
		err := l.cluster.Reader.Get(ctx, kube.Key{Namespace: source.Namespace, Name: name}, secret)
		if name == "" || apierrors.IsNotFound(err) {
			continue // As the kubelet does: the image may need no secret.
		}
		if err == nil {
			err = credentials.Add(secret)
		}
		if err != nil {
			return nil, err
		}
	}
	return credentials, nil
}

// Private reports whether a catalog is for its own namespace alone. One in the global namespace is for all.
func (l *Library) Private(source *Source) bool {
	return len(source.Spec.Secrets) > 0 && source.Namespace != l.GlobalNamespace
}
