package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing/fstest"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/spf13/pflag"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/image"
	"davit.dev/davit/internal/review"
)

func registryFlags(flags *pflag.FlagSet, registries *image.Registries) {
	flags.StringToStringVar(&registries.Mirrors, "mirror", nil, "pull from another registry, as REGISTRY=MIRROR; * stands for every registry")
	flags.StringSliceVar(&registries.PlainHTTP, "plain-http", nil, "registries, as HOST:PORT, to speak to without TLS")
}

func (c *command) pullFlags() {
	var registries image.Registries
	registryFlags(c.Flags(), &registries)
	dir := c.Flags().String("cache-dir", "", "where image layers are kept (default: davit/layers in your cache directory)")
	c.puller = sync.OnceValue(func() *image.Puller {
		if *dir == "" {
			home, err := os.UserCacheDir()
			if err != nil {
				return image.NewPuller(registries, nil)
			}
			*dir = filepath.Join(home, "davit", "layers")
		}
		return image.NewPuller(registries, &image.Cache{Dir: *dir, MaxBytes: 1 << 30})
	})
}

func (c *command) open(reference string) (*image.Image, error) {
	c.progress.linef("Pulling %s", reference)
	found, err := c.puller().Open(c.Context(), reference, authn.DefaultKeychain)
	if refused, is := errors.AsType[*image.PullError](err); is && refused.NodeMayKnow {
		err = fmt.Errorf("%w (this pull is your own, with the logins of Docker or Podman, --mirror and --plain-http)", err)
	}
	return found, err
}

// withFiles reads a directory, a file, or an image's catalog or bundle. Root is what the files' names follow on this machine.
func (c *command) withFiles(source string, read func(files fs.FS, root string) error) error {
	switch info, err := os.Stat(source); {
	case err == nil && info.IsDir():
		return read(os.DirFS(source), source)
	case err == nil:
		data, err := os.ReadFile(source) // Once, since it may be a pipe.
		if err != nil {
			return err
		}
		return read(fstest.MapFS{filepath.Base(source): {Data: data}}, filepath.Dir(source))
	case errors.Is(err, fs.ErrPermission): // Any other error may only say that it is no path, as on Windows for HOST:PORT.
		return err
	}
	// A mistyped path must not be asked of a public registry.
	if _, err := name.ParseReference(source, name.StrictValidation); err != nil {
		return fmt.Errorf("%s is no directory or file, and no image with its registry and tag", source)
	}
	return c.withImage(source, "", read)
}

func (c *command) withImage(reference, dir string, read func(files fs.FS, root string) error) error {
	found, err := c.open(reference)
	if err == nil && dir == "" {
		dir, err = found.CatalogDir()
	}
	if err != nil {
		return err
	}
	limits := image.CatalogLimits
	if dir == "" {
		limits = image.BundleLimits
	}
	return found.Read(dir, limits, func(files fs.FS) error {
		if _, err := fs.Stat(files, "metadata"); dir == "" && err != nil {
			return fmt.Errorf("%s is no bundle, and has no label %s to name a file-based catalog", reference, image.ConfigsLabel)
		}
		return read(files, dir)
	})
}

func into(index **catalog.Index) func(fs.FS, string) error {
	return func(files fs.FS, _ string) (err error) {
		if *index, err = catalog.FromFiles(files); err != nil {
			return fmt.Errorf(`%w; "davit lint" lists every fault`, err)
		}
		return nil
	}
}

func (c *command) loadCatalog(source string) (index *catalog.Index, err error) {
	err = c.withFiles(source, into(&index))
	return index, err
}

func packageIn(index *catalog.Index, name string) (*catalog.Package, error) {
	pkg := index.Package(name)
	if pkg == nil {
		return nil, exitf(exitNo, `the catalog has no package %s; "davit search" lists those that it has`, name)
	}
	if pkg.Err != nil {
		return nil, fmt.Errorf(`package %s is invalid: %w; "davit lint" lists every fault`, name, pkg.Err)
	}
	return pkg, nil
}

// content reads a bundle from its catalog if that holds it whole, which needs no registry, and otherwise from its image.
func (c *command) content(listed *catalog.Bundle) (*bundle.Bundle, error) {
	embedded, err := listed.Content()
	if listed.Image == "" {
		return embedded, err
	}
	whole := err == nil && len(embedded.Objects) > 0
	if whole {
		for _, owned := range embedded.CSV.Spec.CustomResourceDefinitions.Owned {
			whole = whole && slices.ContainsFunc(embedded.Objects, func(o *review.Object) bool { return o.GetName() == owned.Name })
		}
	}
	if whole {
		return embedded, nil
	}
	return c.pullBundle(listed.Image)
}

func (c *command) pullBundle(reference string) (content *bundle.Bundle, err error) {
	found, err := c.open(reference)
	if err != nil {
		return nil, err
	}
	err = found.Read("/", image.BundleLimits, func(files fs.FS) (err error) {
		content, err = bundle.Read(files)
		return err
	})
	return content, err
}
