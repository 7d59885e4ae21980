package api_test

import (
	"bytes"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"path/filepath"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientapi "k8s.io/client-go/tools/clientcmd/api"

	"davit.dev/davit/internal/serve"
	. "davit.dev/davit/test/harness"
)

// relay passes on the requests that admit accepts, and hangs up on the others.
func relay(t *T, target string, transport http.RoundTripper, admit func(request *http.Request, body []byte) bool) *httptest.Server {
	parsed, err := url.Parse(target)
	t.Must(err)
	proxy := &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(parsed) }, Transport: transport, FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0),
		ErrorHandler: func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) },
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if r.Body = io.NopCloser(bytes.NewReader(body)); err != nil || !admit(r, body) {
			panic(http.ErrAbortHandler)
		}
		proxy.ServeHTTP(w, r)
	}))
	t.Cleanup(func() { server.CloseClientConnections(); server.Close() })
	return server
}

// throughGateway returns settings with which Davit reaches the API server through a relay.
func throughGateway(t *T, options serve.Options, admit func(request *http.Request, body []byte) bool) serve.Options {
	config, err := clientcmd.BuildConfigFromFlags("", options.Kubeconfig)
	t.Must(err)
	transport, err := rest.TransportFor(config)
	t.Must(err)
	options.Kubeconfig = filepath.Join(t.TempDir(), "kubeconfig")
	t.Must(clientcmd.WriteToFile(clientapi.Config{
		Clusters: map[string]*clientapi.Cluster{"gateway": {Server: relay(t, config.Host, transport, admit).URL}},
		Contexts: map[string]*clientapi.Context{"gateway": {Cluster: "gateway"}}, CurrentContext: "gateway",
	}, options.Kubeconfig))
	return options
}

// restartDavit gives it other settings. The usual ones come back when the test ends.
func restartDavit(t *T, options serve.Options) {
	stopDavit()
	startDavit(options)
	t.Cleanup(func() {
		stopDavit()
		startDavit(plane.Davit)
	})
}
