// Package image gets files out of OCI images.
package image

import (
	"context"
	"fmt"
	"net/http"
	"runtime"
	"slices"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

// Registries says how registries are reached. The zero value verifies TLS and mirrors nothing.
type Registries struct {
	// Mirrors maps a registry, or "*" for all, to the one that is asked in its place.
	Mirrors map[string]string
	// PlainHTTP lists the registries, as host:port, that are spoken to without TLS.
	PlainHTTP []string
}

// Puller pulls images directly from their registries.
type Puller struct {
	registries Registries
	transport  http.RoundTripper
}

// NewPuller returns a Puller that shares connections between pulls.
func NewPuller(registries Registries) *Puller {
	return &Puller{registries: registries, transport: newTransport(registries.PlainHTTP)}
}

// Image is an image whose manifest has been read.
type Image struct {
	// Pinned is the reference as it was given, but by digest.
	Pinned string

	reference  string
	descriptor *remote.Descriptor
}

// Open reads an image's manifest. The context also bounds later reads of its content.
func (p *Puller) Open(ctx context.Context, reference string, credentials authn.Keychain) (*Image, error) {
	given, err := name.ParseReference(reference)
	if err != nil {
		return nil, fmt.Errorf("%q is no image reference", reference)
	}
	location, err := p.locate(given)
	if err != nil {
		return nil, err
	}
	descriptor, err := remote.Get(location,
		remote.WithContext(ctx), remote.WithTransport(p.transport), remote.WithAuthFromKeychain(credentials),
		remote.WithPlatform(oci.Platform{OS: "linux", Architecture: runtime.GOARCH}),
		remote.WithRetryBackoff(remote.Backoff{Duration: 200 * time.Millisecond, Factor: 2, Steps: 2}))
	if err != nil {
		return nil, pullError(reference, err)
	}
	return &Image{Pinned: given.Context().Digest(descriptor.Digest.String()).String(), reference: reference, descriptor: descriptor}, nil
}

func (p *Puller) locate(given name.Reference) (name.Reference, error) {
	host := given.Context().RegistryStr()
	mirror := p.registries.Mirrors["*"]
	for from, to := range p.registries.Mirrors {
		if registry, err := name.NewRegistry(from); err == nil && registry.RegistryStr() == host {
			mirror = to
		}
	}
	if mirror != "" {
		host = mirror
	}
	var options []name.Option
	if slices.Contains(p.registries.PlainHTTP, host) {
		options = append(options, name.Insecure)
	}
	separator := ":"
	if _, pinned := given.(name.Digest); pinned {
		separator = "@"
	}
	return name.ParseReference(host+"/"+given.Context().RepositoryStr()+separator+given.Identifier(), options...)
}

// Label returns a label of the image's configuration.
func (i *Image) Label(key string) (string, error) {
	image, err := i.descriptor.Image()
	if err != nil {
		return "", pullError(i.reference, err)
	}
	config, err := image.ConfigFile()
	if err != nil {
		return "", pullError(i.reference, err)
	}
	return config.Config.Labels[key], nil
}
