package image

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/partial"

	"davit.dev/davit/internal/naming"
)

// Cache keeps layers on disk. Each is checked against its digest whenever it is used, and a cache that cannot be written is passed by.
type Cache struct {
	Dir      string
	MaxBytes int64

	mutex sync.Mutex
}

// cachedImage reads its layers through a cache.
type cachedImage struct {
	oci.Image
	cache *Cache
	// repository is part of each key. The caller's credentials have just been accepted for it, and for no other:
	// a manifest of someone else's that names the same digest must get nothing.
	repository string
}

func (i cachedImage) Layers() ([]oci.Layer, error) {
	layers, err := i.Image.Layers()
	for n, layer := range layers {
		if layers[n], err = partial.CompressedToLayer(cachedLayer{layer, i}); err != nil {
			break
		}
	}
	return layers, err
}

type cachedLayer struct {
	partial.CompressedLayer
	image cachedImage
}

func (l cachedLayer) Compressed() (io.ReadCloser, error) {
	digest, digestErr := l.Digest()
	size, sizeErr := l.Size()
	if err := errors.Join(digestErr, sizeErr); err != nil {
		return nil, err
	}
	cache := l.image.cache
	path := filepath.Join(cache.Dir, naming.Hash([]byte(l.image.repository+"@"+digest.String())))
	if file := openIntact(path, digest); file != nil {
		return file, nil
	}
	if size <= cache.MaxBytes {
		var diskFault *fs.PathError
		if err := cache.store(path, size, l.CompressedLayer); err != nil && !errors.As(err, &diskFault) {
			return nil, err
		}
		if file := openIntact(path, digest); file != nil {
			return file, nil
		}
	}
	return l.CompressedLayer.Compressed()
}

func openIntact(path string, digest oci.Hash) *os.File {
	file, err := os.Open(path)
	if err != nil {
		return nil
	}
	found, _, hashErr := oci.SHA256(file)
	if _, err := file.Seek(0, io.SeekStart); err != nil || hashErr != nil || found != digest {
		_ = errors.Join(file.Close(), os.Remove(path))
		return nil
	}
	_ = os.Chtimes(path, time.Time{}, time.Now()) // Only the order of eviction depends on it.
	return file
}

func (c *Cache) store(path string, size int64, layer partial.CompressedLayer) error {
	file, err := c.reserve(size)
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	content, err := layer.Compressed()
	if err != nil {
		return err
	}
	defer content.Close()
	if _, err := io.Copy(file, content); err != nil {
		return err
	}
	// Windows renames no open file. If this one was evicted meanwhile, the layer is read directly.
	_ = errors.Join(file.Close(), os.Rename(file.Name(), path))
	return nil
}

// reserve evicts the least recently used files until one of that size fits, and creates it.
func (c *Cache) reserve(size int64) (*os.File, error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if err := os.MkdirAll(c.Dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(c.Dir)
	if err != nil {
		return nil, err
	}
	var files []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			files = append(files, info)
		}
	}
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	total := size
	for _, file := range files {
		if total += file.Size(); total > c.MaxBytes {
			_ = os.Remove(filepath.Join(c.Dir, file.Name()))
		}
	}
	file, err := os.CreateTemp(c.Dir, "partial-")
	if err == nil {
		err = file.Truncate(size)
	}
	return file, err
}
