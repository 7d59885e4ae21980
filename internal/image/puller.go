// Package image gets files out of OCI images.
package image

import (
	"context"
	"fmt"
	"net/http"
	"path"
	"runtime"
	"slices"
	"strings"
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
	// Allowed lists the only registries, or repository prefixes, that images may name. Empty allows all.
	Allowed []string
}

// ConfigsLabel is the image label that names the directory of a file-based catalog.
const ConfigsLabel = "operators.operatorframework.io.index.configs.v1"

// Puller pulls images directly from their registries.
type Puller struct {
	registries Registries
	transport  http.RoundTripper
	cache      *Cache
}

// NewPuller returns a Puller that shares connections between pulls.
func NewPuller(registries Registries, cache *Cache) *Puller {
	return &Puller{registries: registries, transport: NewTransport(registries.PlainHTTP), cache: cache}
}

// Allows refuses a reference that is malformed, or is not among the allowed registries.
func (p *Puller) Allows(reference string) error {
	given, err := name.ParseReference(reference)
	if err != nil {
		return fmt.Errorf("%q is no image reference", reference)
	}
	covers := func(allowed string) bool {
		host, prefix, _ := strings.Cut(allowed, "/")
		registry, err := name.NewRegistry(host)
		return err == nil && strings.HasPrefix(given.Context().Name()+"/", path.Join(registry.Name(), prefix)+"/")
	}
	if len(p.registries.Allowed) > 0 && !slices.ContainsFunc(p.registries.Allowed, covers) || path.Clean(given.Context().Name()) != given.Context().Name() {
		return fmt.Errorf("%s is not in a registry that this cluster allows", reference)
	}
	return nil
}

// Pin returns a valid reference with a digest in place of its tag.
func Pin(reference, digest string) string {
	given, err := name.ParseReference(reference)
	if err != nil {
		return reference
	}
	return given.Context().Digest(digest).String()
}

// Image is an image whose manifest has been read.
type Image struct {
	reference  string
	descriptor *remote.Descriptor
	cache      *Cache
}

// Pinned is the reference as it was given, but by digest.
func (i *Image) Pinned() string { return Pin(i.reference, i.descriptor.Digest.String()) }

// Close does nothing: a direct pull holds nothing.
func (*Image) Close() {}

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
		remote.WithRetryBackoff(remote.Backoff{Duration: 200 * time.Millisecond, Factor: 3, Steps: 3}),
		remote.WithRetryStatusCodes(http.StatusRequestTimeout, http.StatusTooManyRequests, http.StatusInternalServerError, http.StatusBadGateway,
			http.StatusServiceUnavailable, http.StatusGatewayTimeout))
	if err != nil {
		return nil, pullError(reference, err)
	}
	return &Image{reference: reference, descriptor: descriptor, cache: p.cache}, nil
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

// CatalogDir is the value of ConfigsLabel.
func (i *Image) CatalogDir() (string, error) {
	image, err := i.descriptor.Image()
	if err != nil {
		return "", pullError(i.reference, err)
	}
	config, err := image.ConfigFile()
	if err != nil {
		return "", pullError(i.reference, err)
	}
	return config.Config.Labels[ConfigsLabel], nil
}
