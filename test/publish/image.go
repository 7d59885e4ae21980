// Package publish builds images of programs, bundles and catalogs, and pushes them to a development registry.
package publish

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/google/go-containerregistry/pkg/name"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// Registry is the host:port of a registry that speaks plain HTTP and mirrors every other.
type Registry string

// Files maps paths to content.
type Files map[string][]byte

// Push stores an image of the files under the reference's path, whatever registry that names. It returns the image's location by digest.
func (r Registry) Push(ctx context.Context, reference string, files Files, config oci.Config) (string, error) {
	image, err := mutate.ConfigFile(empty.Image, &oci.ConfigFile{OS: "linux", Architecture: runtime.GOARCH, Config: config, RootFS: oci.RootFS{Type: "layers"}})
	if err != nil {
		return "", err
	}
	return r.PushOnto(ctx, reference, image, files)
}

// PushOnto is Push for files that are added to a base image.
func (r Registry) PushOnto(ctx context.Context, reference string, base oci.Image, files Files) (string, error) {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, path := range slices.Sorted(maps.Keys(files)) {
		if err := writer.WriteHeader(&tar.Header{Name: path, Mode: 0o755, Size: int64(len(files[path]))}); err != nil {
			return "", err
		}
		if _, err := writer.Write(files[path]); err != nil {
			return "", err
		}
	}
	if err := writer.Close(); err != nil {
		return "", err
	}
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil }, tarball.WithCompressedCaching)
	if err != nil {
		return "", err
	}
	image, err := mutate.AppendLayers(base, layer)
	if err != nil {
		return "", err
	}
	location, err := r.Locate(reference)
	if err != nil {
		return "", err
	}
	if err := remote.Write(location, image, remote.WithContext(ctx)); err != nil {
		return "", err
	}
	digest, err := image.Digest()
	return location.Context().Digest(digest.String()).String(), err
}

// StandIn pushes a base image with a script that runs as its entry point, and as /manager.
func (r Registry) StandIn(ctx context.Context, reference string, base oci.Image, script string) error {
	base, err := mutate.Config(base, oci.Config{Entrypoint: []string{"/manager"}, User: "1001", Env: []string{"PATH=/bin"}})
	if err == nil {
		_, err = r.PushOnto(ctx, reference, base, Files{"manager": []byte(script)})
	}
	return err
}

// Locate is where the registry keeps a tagged reference.
func (r Registry) Locate(reference string) (name.Tag, error) {
	given, err := name.NewTag(reference)
	if err != nil {
		return given, err
	}
	return name.NewTag(fmt.Sprintf("%s/%s:%s", r, given.RepositoryStr(), given.TagStr()), name.Insecure)
}

// Program builds a Go package and pushes an image that holds nothing else, and runs it unprivileged.
func (r Registry) Program(ctx context.Context, reference, pkg string) (string, error) {
	dir, err := os.MkdirTemp("", "davit-build-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(dir)
	file := filepath.Base(pkg)
	build := exec.CommandContext(ctx, "go", "build", "-ldflags=-s -w", "-o", filepath.Join(dir, file), pkg)
	build.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS=linux")
	if output, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building %s: %w\n%s", pkg, err, output)
	}
	program, err := os.ReadFile(filepath.Join(dir, file))
	if err != nil {
		return "", err
	}
	return r.Push(ctx, reference, Files{file: program}, oci.Config{Entrypoint: []string{"/" + file}, User: "65532:65532"})
}

// Remove deletes an image, so that it cannot be pulled by its digest.
func (r Registry) Remove(ctx context.Context, reference string) error {
	tag, err := r.Locate(reference)
	if err != nil {
		return err
	}
	found, err := remote.Head(tag, remote.WithContext(ctx))
	if err != nil {
		return err
	}
	return remote.Delete(tag.Context().Digest(found.Digest.String()), remote.WithContext(ctx))
}
