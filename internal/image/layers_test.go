package image

import (
	"archive/tar"
	"bytes"
	"io"
	"io/fs"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/compression"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	. "github.com/onsi/gomega"
)

// archive holds entries such as "file", "link->target" and "hard=>target". A file's content is its name.
func archive(entries ...string) []byte {
	var buffer bytes.Buffer
	writer := tar.NewWriter(&buffer)
	for _, entry := range entries {
		header := &tar.Header{Name: entry, Size: int64(len(entry))}
		for arrow, kind := range map[string]byte{"->": tar.TypeSymlink, "=>": tar.TypeLink} {
			if from, to, is := strings.Cut(entry, arrow); is {
				header = &tar.Header{Name: from, Linkname: to, Typeflag: kind}
			}
		}
		_ = writer.WriteHeader(header)
		_, _ = writer.Write([]byte(entry)[:header.Size])
	}
	_ = writer.Close()
	return buffer.Bytes()
}

func contents(into map[string]string) func(fs.FS) error {
	return func(files fs.FS) error {
		return fs.WalkDir(files, ".", func(name string, _ fs.DirEntry, err error) error {
			if data, err := fs.ReadFile(files, name); err == nil {
				into[name] = string(data)
			}
			return err
		})
	}
}

var roomy = Limits{Bytes: 1 << 20, Files: 100}

func TestLayersOfAnIndexAreMergedCachedAndCheckedDespiteABusyRegistry(t *testing.T) {
	g := NewWithT(t)
	var blobReads, refusals atomic.Int32
	inner := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.URL.Path, "/manifests/") && refusals.Load() > 0 {
			w.WriteHeader([]int{http.StatusTooManyRequests, http.StatusServiceUnavailable}[refusals.Add(-1)])
			return
		}
		if r.Method == http.MethodGet && strings.Contains(r.URL.Path, "/blobs/") {
			blobReads.Add(1)
		}
		inner.ServeHTTP(w, r)
	}))
	defer server.Close()
	host := server.Listener.Addr().String()

	image := empty.Image
	for i, data := range [][]byte{
		archive("c/kept", "c/removed", "c/opaque/old"), archive("c/.wh.removed", "c/opaque/.wh..wh..opq", "c/opaque/new", "c/soft->/c/kept", "c/hard=>c/opaque/new"),
	} {
		layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil },
			tarball.WithCompression([]compression.Compression{compression.GZip, compression.ZStd}[i]))
		g.Expect(err).NotTo(HaveOccurred())
		image, _ = mutate.AppendLayers(image, layer)
	}
	index := mutate.AppendManifests(empty.Index,
		mutate.IndexAddendum{Add: empty.Image, Descriptor: oci.Descriptor{Platform: &oci.Platform{OS: "plan9", Architecture: "mips"}}},
		mutate.IndexAddendum{Add: image, Descriptor: oci.Descriptor{Platform: &oci.Platform{OS: "linux", Architecture: runtime.GOARCH}}})
	for _, repository := range []string{"/one:1", "/other:1"} {
		tag, _ := name.NewTag(host + repository)
		g.Expect(remote.WriteIndex(tag, index)).To(Succeed())
	}

	cache := &Cache{Dir: t.TempDir(), MaxBytes: 1 << 20}
	reads := func(repository string) int32 {
		blobReads.Store(0)
		found, err := NewPuller(Registries{PlainHTTP: []string{host}}, cache).Open(t.Context(), host+repository, Credentials{})
		g.Expect(err).NotTo(HaveOccurred())
		files := map[string]string{}
		g.Expect(found.Read("/c", roomy, contents(files))).To(Succeed())
		g.Expect(files).To(Equal(map[string]string{"kept": "c/kept", "opaque/new": "c/opaque/new", "soft": "c/kept", "hard": "c/opaque/new"}))
		return blobReads.Load()
	}
	refusals.Store(2)
	g.Expect(reads("/one:1")).To(BeEquivalentTo(2))
	g.Expect(reads("/one:1")).To(BeZero())
	g.Expect(reads("/other:1")).To(BeEquivalentTo(2), "one repository's layers must not serve another")

	cached, _ := filepath.Glob(cache.Dir + "/*")
	for _, file := range cached {
		g.Expect(os.WriteFile(file, []byte("damaged"), 0o600)).To(Succeed())
	}
	cache.MaxBytes = 300
	g.Expect(reads("/one:1")).To(BeEquivalentTo(2))
	var total int64
	entries, _ := os.ReadDir(cache.Dir)
	for _, entry := range entries {
		info, _ := entry.Info()
		total += info.Size()
	}
	g.Expect(total).To(BeNumerically("<=", cache.MaxBytes))

	cache.Dir = filepath.Join(os.DevNull, "unwritable")
	g.Expect(reads("/one:1")).To(BeEquivalentTo(2))
}

func TestNoEntryReachesOutsideItsDirectory(t *testing.T) {
	outside := filepath.Join(t.TempDir(), "outside")
	g := NewWithT(t)
	g.Expect(os.WriteFile(outside, []byte("secret"), 0o600)).To(Succeed())
	files := map[string]string{}
	g.Expect(Unpack("image", bytes.NewReader(archive("c/file", "c/../../.."+outside, "c/link->"+outside, "c/up->../.."+outside)), "/c", roomy, contents(files))).To(Succeed())
	g.Expect(files).To(Equal(map[string]string{"file": "c/file"}))
	g.Expect(os.ReadFile(outside)).To(BeEquivalentTo("secret"))
}

func TestOnlyAllowedRegistriesAreAccepted(t *testing.T) {
	puller := NewPuller(Registries{Allowed: []string{"docker.io", "example.com/team"}}, nil)
	for reference, allowed := range map[string]bool{
		"busybox": true, "example.com/team/a:1": true, "example.com/teammate/a": false, "example.com/team/../other/a": false, "example.org/team/a": false,
	} {
		NewWithT(t).Expect(puller.Allows(reference) == nil).To(Equal(allowed), reference)
	}
}

func FuzzUnpack(f *testing.F) {
	f.Add(archive("c/a", "c/b->a", "c/d=>c/a", "other"))
	f.Fuzz(func(t *testing.T, data []byte) {
		files := map[string]string{}
		_ = Unpack("image", bytes.NewReader(data), "/c", roomy, contents(files)) // An error is an answer.
		if len(files) > roomy.Files {
			t.Fatalf("%d files", len(files))
		}
	})
}
