package publish

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"testing/fstest"

	oci "github.com/google/go-containerregistry/pkg/v1"
	"sigs.k8s.io/yaml"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/image"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/samples"
)

// Channel is the one channel of each package in a generated catalog.
const Channel = "stable"

// ReadDir reads every file under a directory.
func ReadDir(files fs.FS, dir string) (Files, error) {
	sub, err := fs.Sub(files, dir)
	if err != nil {
		return nil, err
	}
	read := Files{}
	return read, fs.WalkDir(sub, ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			read[name], err = fs.ReadFile(sub, name)
		}
		return err
	})
}

// Bundle lays objects out as a bundle of a package.
func Bundle(pkg string, objects ...any) Files {
	files := Files{"metadata/annotations.yaml": naming.JSON(map[string]any{"annotations": map[string]string{bundle.PackageKey: pkg}})}
	for i, object := range objects {
		text, err := yaml.Marshal(object)
		if err != nil {
			panic(err)
		}
		files[fmt.Sprintf("manifests/%02d.yaml", i)] = text
	}
	return files
}

// Samples returns the named sample bundles, such as "greeter/1.0.0".
func Samples(names ...string) ([]Files, error) {
	var bundles []Files
	for _, name := range names {
		files, err := ReadDir(samples.Bundles, path.Join("bundles", name))
		if err != nil {
			return nil, err
		}
		bundles = append(bundles, files)
	}
	return bundles, nil
}

// Listing is a file-based catalog in the making.
type Listing struct {
	// Repository is the prefix of the bundles' images.
	Repository string
	entries    map[string][]*catalog.Entry
	bundles    map[string][]any
}

// Add lists a bundle with the edges that its CSV declares, and returns the image that it is to be pushed as.
func (l *Listing) Add(files Files) (string, error) {
	tree := fstest.MapFS{}
	for name, data := range files {
		tree[name] = &fstest.MapFile{Data: data}
	}
	read, err := bundle.Read(tree)
	if err != nil {
		return "", err
	}
	pkg, declared, err := bundle.Declared(tree)
	if err != nil {
		return "", err
	}
	properties, err := read.Properties(pkg)
	if err != nil {
		return "", err
	}
	csv := read.CSV
	reference := fmt.Sprintf("%s/%s-bundle:%s", l.Repository, pkg, csv.Spec.Version)
	properties = append(slices.Concat(properties, declared), bundle.NewProperty(bundle.TypeCSVMetadata, map[string]any{
		"displayName": csv.Spec.DisplayName, "description": csv.Spec.Description, "provider": csv.Spec.Provider, "installModes": csv.Spec.InstallModes,
		"crdDescriptions": csv.Spec.CustomResourceDefinitions, "minKubeVersion": csv.Spec.MinKubeVersion,
	}))
	if l.entries == nil {
		l.entries, l.bundles = map[string][]*catalog.Entry{}, map[string][]any{}
	}
	l.entries[pkg] = append(l.entries[pkg], &catalog.Entry{Name: csv.Name, Replaces: csv.Spec.Replaces, Skips: csv.Spec.Skips, SkipRange: csv.Annotations["olm.skipRange"]})
	l.bundles[pkg] = append(l.bundles[pkg], map[string]any{"schema": catalog.SchemaBundle, "package": pkg, "name": csv.Name, "image": reference, "properties": properties})
	return reference, nil
}

// Files are the catalog's, one for each package. Extra fields go on each olm.package.
func (l *Listing) Files(marshal func(any) ([]byte, error), extension string, extra map[string]any) (Files, error) {
	files := Files{}
	for pkg, entries := range l.entries {
		head := map[string]any{"schema": catalog.SchemaPackage, "name": pkg, "defaultChannel": Channel}
		maps.Copy(head, extra)
		channel := map[string]any{"schema": catalog.SchemaChannel, "package": pkg, "name": Channel, "entries": entries}
		var text bytes.Buffer
		for _, document := range append([]any{head, channel}, l.bundles[pkg]...) {
			encoded, err := marshal(document)
			if err != nil {
				return nil, err
			}
			text.Write(encoded)
		}
		files[pkg+extension] = text.Bytes()
	}
	return files, nil
}

// YAMLDocument encodes one document of a stream.
func YAMLDocument(value any) ([]byte, error) {
	text, err := yaml.Marshal(value)
	return append([]byte("---\n"), text...), err
}

// Catalog pushes bundles, beside the reference, and a catalog of them.
func (r Registry) Catalog(ctx context.Context, reference string, bundles ...Files) error {
	return r.CatalogOnto(ctx, reference, nil, bundles...)
}

// CatalogOnto is Catalog for an image that has a base, such as a server of /configs.
func (r Registry) CatalogOnto(ctx context.Context, reference string, base oci.Image, bundles ...Files) error {
	listing := Listing{Repository: path.Dir(reference)}
	for _, files := range bundles {
		located, err := listing.Add(files)
		if err != nil {
			return err
		}
		if err := r.Bundle(ctx, located, files); err != nil {
			return err
		}
	}
	files, err := listing.Files(YAMLDocument, ".yaml", nil)
	if err != nil {
		return err
	}
	if base == nil {
		return r.CatalogFiles(ctx, reference, files)
	}
	_, err = r.PushOnto(ctx, reference, base, files.Under("configs"))
	return err
}

// Bundle pushes the files of a bundle as an image.
func (r Registry) Bundle(ctx context.Context, reference string, files Files) error {
	_, err := r.Push(ctx, reference, files, oci.Config{})
	return err
}

// CatalogFiles pushes the files of a file-based catalog as an image.
func (r Registry) CatalogFiles(ctx context.Context, reference string, files Files) error {
	_, err := r.Push(ctx, reference, files.Under("configs"), oci.Config{Labels: map[string]string{image.ConfigsLabel: "/configs"}})
	return err
}

// Under moves the files into a directory.
func (f Files) Under(dir string) Files {
	moved := Files{}
	for name, data := range f {
		moved[path.Join(dir, name)] = data
	}
	return moved
}
