package bundle

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"fmt"
	"io"
	"testing/fstest"

	corev1 "k8s.io/api/core/v1"
)

// maxUnpacked is far above what a ConfigMap of real manifests expands to.
const maxUnpacked = 256 << 20

// FromUnpacked reads the ConfigMap into which OLM unpacked a bundle's manifests.
func FromUnpacked(unpacked *corev1.ConfigMap) (*Bundle, error) {
	files, left := fstest.MapFS{}, int64(maxUnpacked)
	for name, text := range unpacked.Data {
		files["manifests/"+name] = &fstest.MapFile{Data: []byte(text)}
	}
	for name, encoded := range unpacked.BinaryData {
		var text []byte
		reader, err := gzip.NewReader(base64.NewDecoder(base64.StdEncoding, bytes.NewReader(encoded)))
		if err == nil {
			text, err = io.ReadAll(io.LimitReader(reader, left))
		}
		if left -= int64(len(text)); err == nil && left == 0 {
			err = fmt.Errorf("the bundle is over the limit of %d MiB", maxUnpacked>>20)
		}
		if err != nil {
			return nil, fmt.Errorf("key %s of ConfigMap %s: %w", name, unpacked.Name, err)
		}
		files["manifests/"+name] = &fstest.MapFile{Data: text}
	}
	return Read(files)
}
