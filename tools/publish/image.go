// Package publish builds images of programs, bundles and catalogs, and pushes them to a development registry.
package publish

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

	"github.com/google/go-containerregistry/pkg/name"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

// Registry is the host:port of a registry that speaks plain HTTP and mirrors every other.
type Registry string

// Push stores an image of the files under the reference's path, whatever registry that names. It returns the image's location by digest.
func (r Registry) Push(ctx context.Context, reference string, files Files, config oci.Config) (string, error) {
	base, err := scratch(runtime.GOARCH, config)
	if err != nil {
		return "", err
	}
	return r.PushOnto(ctx, reference, base, files)
}

// PushOnto is Push for files that are added to a base image.
func (r Registry) PushOnto(ctx context.Context, reference string, base oci.Image, files Files) (string, error) {
	image, err := withFiles(base, files)
	if err != nil {
		return "", err
	}
	return r.write(ctx, reference, image)
}

func (r Registry) write(ctx context.Context, reference string, image oci.Image) (string, error) {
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

// Program builds a Go package and pushes its Executable.
func (r Registry) Program(ctx context.Context, reference, pkg string) (string, error) {
	dir, err := os.MkdirTemp("", "davit-build-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(dir)
	file := filepath.Join(dir, filepath.Base(pkg))
	build := exec.CommandContext(ctx, "go", "build", "-ldflags=-s -w", "-o", file, pkg)
	build.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS=linux")
	if output, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building %s: %w\n%s", pkg, err, output)
	}
	image, err := Executable(file)
	if err != nil {
		return "", err
	}
	return r.write(ctx, reference, image)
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
