package image

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/google/go-containerregistry/pkg/v1/mutate"
)

// Limits bound what is taken from an image.
type Limits struct {
	Bytes int64
	Files int
}

// The limits of the two kinds of image, far above the largest that people publish.
var (
	CatalogLimits = Limits{Bytes: 8 << 30, Files: 500_000}
	BundleLimits  = Limits{Bytes: 256 << 20, Files: 10_000}
)

// ErrNoFiles says that an image has nothing in the directory that was asked for.
var ErrNoFiles = errors.New("has no files")

// Read unpacks one directory of the image into a temporary one, which lasts while read runs.
func (i *Image) Read(dir string, limits Limits, read func(fs.FS) error) error {
	image, err := i.descriptor.Image()
	if err != nil {
		return pullError(i.reference, err)
	}
	manifest, err := image.Manifest()
	if err != nil {
		return pullError(i.reference, err)
	}
	for _, layer := range manifest.Layers {
		if layer.Size > limits.Bytes {
			return fmt.Errorf("a layer of %s is over the limit of %d MiB", i.reference, limits.Bytes>>20)
		}
	}
	if i.cache != nil {
		image = cachedImage{Image: image, cache: i.cache, repository: Pin(i.reference, "")}
	}
	content := mutate.Extract(image)
	defer content.Close()
	return Unpack(i.reference, content, dir, limits, read)
}

// Unpack is Read for an image's files as a tar stream.
func Unpack(reference string, content io.Reader, dir string, limits Limits, read func(fs.FS) error) error {
	scratch, err := os.MkdirTemp("", "davit-image-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	// A Root keeps every path, and every link that is followed, inside the directory.
	root, err := os.OpenRoot(scratch)
	if err != nil {
		return err
	}
	defer root.Close()
	unpacker := unpacker{root: root, prefix: strings.TrimSuffix(path.Join("/", dir), "/") + "/", limits: limits}
	// Most of an image is skipped, which would otherwise cross the pipe that it comes through 8 KiB at a time.
	content = bufio.NewReaderSize(content, 64<<10)
	archive := tar.NewReader(content)
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return pullError(reference, err)
		}
		if err := unpacker.add(header, archive); err != nil {
			return fmt.Errorf("unpacking %s: %w", reference, err)
		}
	}
	// A layer's checksum fails only at its end, which may lie past the archive's.
	if _, err := io.Copy(io.Discard, content); err != nil {
		return pullError(reference, err)
	}
	if unpacker.files == 0 {
		return fmt.Errorf("%s %w under %s", reference, ErrNoFiles, unpacker.prefix)
	}
	if err := unpacker.link(); err != nil {
		return fmt.Errorf("unpacking %s: %w", reference, err)
	}
	return read(root.FS())
}

type unpacker struct {
	root   *os.Root
	prefix string
	limits Limits
	bytes  int64
	files  int
	links  [][2]string
}

func (u *unpacker) add(header *tar.Header, content io.Reader) error {
	full := path.Join("/", header.Name)
	name, wanted := strings.CutPrefix(full, u.prefix)
	// What is skipped must be read through as well.
	if u.bytes += header.Size; u.bytes <= u.limits.Bytes && (!wanted || header.Typeflag == tar.TypeDir) {
		return nil
	}
	u.files++
	if u.files > u.limits.Files || u.bytes > u.limits.Bytes {
		return fmt.Errorf("it is over the limit of %d files or %d MiB", u.limits.Files, u.limits.Bytes>>20)
	}
	if err := u.root.MkdirAll(path.Dir(name), 0o700); err != nil {
		return err
	}
	switch header.Typeflag {
	case tar.TypeReg:
		file, err := u.root.Create(name)
		if err != nil {
			return err
		}
		_, err = io.Copy(file, content)
		return errors.Join(err, file.Close())
	case tar.TypeLink, tar.TypeSymlink:
		target := path.Join("/", header.Linkname)
		if header.Typeflag == tar.TypeSymlink && !path.IsAbs(header.Linkname) {
			target = path.Join(path.Dir(full), header.Linkname)
		}
		u.links = append(u.links, [2]string{full, target})
	}
	return nil
}

// link makes the links last, so that no file is written through one.
func (u *unpacker) link() error {
	for _, link := range u.links {
		relative, err := filepath.Rel(path.Dir(link[0]), link[1])
		if err != nil {
			return err
		}
		if err := u.root.Symlink(relative, strings.TrimPrefix(link[0], u.prefix)); err != nil {
			return err
		}
	}
	return nil
}
