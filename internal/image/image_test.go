package image

import (
	"io"
	"io/fs"
	"log"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/google/go-containerregistry/pkg/crane"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	. "github.com/onsi/gomega"
	corev1 "k8s.io/api/core/v1"
)

// serve starts a registry that holds a/b:1, and then wants a password if one is given.
func serve(t *testing.T, password string, files map[string][]byte) string {
	g := NewWithT(t)
	inner, locked := registry.New(registry.Logger(log.New(io.Discard, "", 0))), make(chan struct{})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-locked:
			if _, given, _ := r.BasicAuth(); given != password {
				w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
				http.Error(w, "private words", http.StatusUnauthorized)
				return
			}
		default:
		}
		inner.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	host := server.Listener.Addr().String()
	image, err := crane.Image(files)
	g.Expect(err).NotTo(HaveOccurred())
	tag, err := name.NewTag(host + "/a/b:1")
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(remote.Write(tag, image)).To(Succeed())
	close(locked)
	return host
}

func TestAMirroredImageYieldsOneDirectoryWithinItsLimits(t *testing.T) {
	g := NewWithT(t)
	host := serve(t, "", map[string][]byte{"configs/a/file": []byte("content"), "configs/b": nil, "configs-not/file": nil})
	found, err := NewPuller(Registries{Mirrors: map[string]string{"docker.io": host}, PlainHTTP: []string{host}}, nil).Open(t.Context(), "a/b:1", Credentials{})
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(found.Pinned()).To(ContainSubstring("docker.io/a/b@sha256:"))
	g.Expect(found.Read("/configs", Limits{Bytes: 1000, Files: 2}, func(files fs.FS) error {
		g.Expect(fs.Glob(files, "*")).To(Equal([]string{"a", "b"}))
		g.Expect(fs.ReadFile(files, "a/file")).To(BeEquivalentTo("content"))
		return io.EOF
	})).To(MatchError(io.EOF))
	for _, limits := range []Limits{{Bytes: 6, Files: 2}, {Bytes: 1000, Files: 1}} {
		g.Expect(found.Read("/configs", limits, nil)).To(MatchError(ContainSubstring("over the limit")))
	}
}

func TestPlainHTTPIsRefusedByDefault(t *testing.T) {
	_, err := NewPuller(Registries{}, nil).Open(t.Context(), serve(t, "", nil)+"/a/b:1", Credentials{})
	NewWithT(t).Expect(err).To(MatchError(HaveSuffix(errNeedsTLS.Error())))
}

func TestAPullSecretOpensARegistryWhoseWordsAreNeverRepeated(t *testing.T) {
	g := NewWithT(t)
	host := serve(t, "secret", nil)
	puller, credentials := NewPuller(Registries{PlainHTTP: []string{host}}, nil), Credentials{}
	_, err := puller.Open(t.Context(), host+"/a/b:1", credentials)
	g.Expect(err).To(MatchError("pulling " + host + "/a/b:1: the registry answered 401 Unauthorized"))

	config := `{"auths": {"` + host + `": {"username": "u", "password": "wrong"}, "http://` + host + `/a": {"username": "u", "password": "secret"}}}`
	g.Expect(credentials.Add(&corev1.Secret{Data: map[string][]byte{corev1.DockerConfigJsonKey: []byte(config)}})).To(Succeed())
	g.Expect(puller.Open(t.Context(), host+"/a/b:1", credentials)).NotTo(BeNil())
}

// This calls the check alone, and dials nothing.
func TestLinkLocalAddressesAreRefused(t *testing.T) {
	for address, want := range map[string]error{"169.254.1.1:443": errLinkLocal, "[fe80::1]:443": errLinkLocal, "[::ffff:169.254.1.1]:443": errLinkLocal, "192.0.2.1:443": nil} {
		NewWithT(t).Expect([]error{refuseLinkLocal("tcp", address, nil)}).To(Equal([]error{want}), address)
	}
}

func FuzzCredentials(f *testing.F) {
	f.Add([]byte(`{"auths": {"https://index.docker.io/v1/": {"auth": "dTpw"}, "example.com/a": {"username": "u"}}}`), "example.com/a/b")
	f.Fuzz(func(t *testing.T, config []byte, reference string) {
		credentials := Credentials{}
		repository, err := name.NewRepository(reference)
		if err != nil || credentials.Add(&corev1.Secret{Data: map[string][]byte{corev1.DockerConfigJsonKey: config}}) != nil {
			return
		}
		if found, err := credentials.Resolve(repository); found == nil || err != nil {
			t.Fatalf("got %v, %v", found, err)
		}
	})
}
