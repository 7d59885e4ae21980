package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing/fstest"

	"github.com/google/go-containerregistry/pkg/name"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"davit.dev/davit/internal/image"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/tools/publish"
)

// errInvalidCatalog marks a catalog that could not have been published.
var errInvalidCatalog = errors.New("opm refuses the catalog")

func (b *bench) repository() string { return "registry.example/" + b.name }

func (b *bench) catalogImage(catalog string) string {
	return b.repository() + "/" + catalog + ":latest"
}

// pushBundle stores a bundle where a catalog of the run would name it.
func (b *bench) pushBundle(ctx context.Context, files publish.Files) error {
	reference, err := (&publish.Listing{Repository: b.repository()}).Add(files)
	if err != nil {
		return err
	}
	return b.registry.Bundle(ctx, reference, files)
}

// pushListing pushes a catalog of count bundles, and none of the bundles.
func (b *bench) pushListing(ctx context.Context, catalog string, count int, bundle func(i int) publish.Files) error {
	listing := publish.Listing{Repository: b.repository()}
	for i := range count {
		if _, err := listing.Add(bundle(i)); err != nil {
			return err
		}
	}
	line := func(value any) ([]byte, error) { return append(naming.JSON(value), '\n'), nil }
	files, err := listing.Files(line, ".json", map[string]any{"icon": icon(b.name)})
	if err != nil {
		return err
	}
	return b.pushCatalog(ctx, catalog, files)
}

// pushCatalog lays an image out as published ones are, if there is an opm: a layer each for it, the files and its cache of them.
func (b *bench) pushCatalog(ctx context.Context, catalog string, files publish.Files) error {
	reference := b.catalogImage(catalog)
	if b.opm == "" {
		return b.registry.CatalogFiles(ctx, reference, files)
	}
	program, err := os.ReadFile(b.opm)
	if err != nil {
		return err
	}
	cache, err := b.opmCache(ctx, files)
	if err != nil {
		return err
	}
	pushed, err := b.registry.Push(ctx, reference, publish.Files{"bin/opm": program}, oci.Config{
		Entrypoint: []string{"/bin/opm"}, Cmd: []string{"serve", "/configs", "--cache-dir=/tmp/cache"}, Labels: map[string]string{image.ConfigsLabel: "/configs"},
	})
	for _, layer := range []publish.Files{files.Under("configs"), cache.Under("tmp/cache")} {
		if err == nil {
			pushed, err = b.addLayer(ctx, reference, pushed, layer)
		}
	}
	return err
}

func (b *bench) addLayer(ctx context.Context, reference, base string, files publish.Files) (string, error) {
	digest, err := name.NewDigest(base, name.Insecure)
	if err != nil {
		return "", err
	}
	below, err := remote.Image(digest, remote.WithContext(ctx))
	if err != nil {
		return "", err
	}
	return b.registry.PushOnto(ctx, reference, below, files)
}

func (b *bench) opmCache(ctx context.Context, files publish.Files) (publish.Files, error) {
	dir, err := os.MkdirTemp("", "davit-bench-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	tree, configs := fstest.MapFS{}, filepath.Join(dir, "configs")
	for path, data := range files {
		tree[path] = &fstest.MapFile{Data: data}
	}
	if err := os.CopyFS(configs, tree); err != nil {
		return nil, err
	}
	output, err := exec.CommandContext(ctx, b.opm, "serve", configs, "--cache-dir", filepath.Join(dir, "cache"), "--cache-only",
		"--pprof-addr=", "--termination-log", filepath.Join(dir, "log")).CombinedOutput()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
		return nil, fmt.Errorf("%w: %q", errInvalidCatalog, output)
	} else if err != nil {
		return nil, err
	}
	return publish.ReadDir(os.DirFS(dir), "cache")
}
