package image

import (
	"encoding/pem"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/google/go-containerregistry/pkg/registry"
	. "github.com/onsi/gomega"
)

// Go reads these variables once, so each pull runs in a process of its own.
func TestAPrivateCAAndAProxyComeFromTheEnvironment(t *testing.T) {
	g := NewWithT(t)
	if want := os.Getenv("WANT_CAUSE"); want != "" {
		_, err := NewPuller(Registries{}, nil).Open(t.Context(), "example.com/a/b:1", Credentials{})
		g.Expect(err).To(MatchError(HaveSuffix(want)))
		return
	}
	server := httptest.NewUnstartedServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS() // Its certificate is for example.com.
	defer server.Close()
	// Whatever is asked for, the proxy leads to that server.
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		far, dialErr := net.Dial("tcp", server.Listener.Addr().String())
		near, _, err := http.NewResponseController(w).Hijack()
		if dialErr != nil || err != nil {
			return
		}
		defer near.Close()
		_, _ = io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(far, near); _ = far.Close() }()
		_, _ = io.Copy(near, far)
	}))
	defer proxy.Close()
	ca := filepath.Join(t.TempDir(), "ca.pem")
	g.Expect(os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600)).To(Succeed())

	for file, cause := range map[string]string{ca: "the registry has no such image", os.DevNull: "the registry's certificate is not trusted"} {
		child := exec.Command(os.Args[0], "-test.run", "^"+t.Name()+"$")
		child.Env = []string{"HTTPS_PROXY=" + proxy.URL, "SSL_CERT_FILE=" + file, "WANT_CAUSE=" + cause}
		output, err := child.CombinedOutput()
		g.Expect(err).NotTo(HaveOccurred(), "%s", output)
	}
}
