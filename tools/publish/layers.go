package publish

import (
	"archive/tar"
	"bytes"
	"debug/buildinfo"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"

	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// Files maps paths to content.
type Files map[string][]byte

// Executable is an image that holds nothing but a Go program, and runs it unprivileged. Its platform is the program's.
func Executable(path string) (oci.Image, error) {
	info, err := buildinfo.ReadFile(path)
	if err != nil {
		return nil, err
	}
	settings := map[string]string{}
	for _, setting := range info.Settings {
		settings[setting.Key] = setting.Value
	}
	if settings["GOOS"] != "linux" || settings["CGO_ENABLED"] != "0" {
		return nil, fmt.Errorf("%s was not built with GOOS=linux and CGO_ENABLED=0", path)
	}
	program, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	file := filepath.Base(path)
	base, err := scratch(settings["GOARCH"], oci.Config{Entrypoint: []string{"/" + file}, User: "65532:65532"})
	if err != nil {
		return nil, err
	}
	return withFiles(base, Files{file: program})
}

func scratch(architecture string, config oci.Config) (oci.Image, error) {
	return mutate.ConfigFile(empty.Image, &oci.ConfigFile{OS: "linux", Architecture: architecture, Config: config, RootFS: oci.RootFS{Type: "layers"}})
}

func withFiles(base oci.Image, files Files) (oci.Image, error) {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, path := range slices.Sorted(maps.Keys(files)) {
		if err := writer.WriteHeader(&tar.Header{Name: path, Mode: 0o755, Size: int64(len(files[path]))}); err != nil {
			return nil, err
		}
		if _, err := writer.Write(files[path]); err != nil {
			return nil, err
		}
	}
	if err := writer.Close(); err != nil {
		return nil, err
	}
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil }, tarball.WithCompressedCaching)
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
}
