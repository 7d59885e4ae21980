package packagemanifest

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/emicklei/go-restful/v3"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/util/managedfields"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apiserver/pkg/endpoints"
	"k8s.io/apiserver/pkg/endpoints/filters"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/apiserver/pkg/registry/rest"

	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/kube"
)

// Server is the aggregated API server, which runs on every replica. It is made of the handlers and filters of k8s.io/apiserver.
// That library's generic server would add controllers of its own, which wake nine times a second.
type Server struct {
	storage  storage
	identity *identity
	callers  *callers
}

// New must be called before the cluster's stores run.
func New(cluster *kube.Cluster, library *content.Library) *Server {
	return &Server{storage: storage{cluster, library}, identity: newIdentity(cluster), callers: newCallers(cluster)}
}

// Serve answers from when there is a certificate until the context ends, and then finishes the requests that it has.
func (s *Server) Serve(ctx context.Context, address string) error {
	select {
	case <-ctx.Done():
		return nil
	case <-s.identity.issued:
	}
	handler, err := s.handler()
	if err != nil {
		return err
	}
	server := &http.Server{
		Addr: address, Handler: handler, ReadHeaderTimeout: 30 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 90 * time.Second,
		TLSConfig: &tls.Config{GetCertificate: s.identity.certificate, ClientAuth: tls.RequestClientCert},
	}
	failed := make(chan error, 1)
	go func() { failed <- server.ListenAndServeTLS("", "") }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return server.Shutdown(context.WithoutCancel(ctx))
	}
}

func (s *Server) handler() (http.Handler, error) {
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(GroupVersion, &PackageManifest{}, &PackageManifestList{})
	scheme.AddKnownTypes(schema.GroupVersion{Group: GroupVersion.Group, Version: runtime.APIVersionInternal}, &PackageManifest{}, &PackageManifestList{})
	metav1.AddToGroupVersion(scheme, GroupVersion)
	metav1.AddToGroupVersion(scheme, schema.GroupVersion{Version: "v1"})
	codecs := codecFactory{serializer.NewCodecFactory(scheme)}
	api := endpoints.APIGroupVersion{
		Root: "/apis", GroupVersion: GroupVersion, Storage: map[string]rest.Storage{resource: s.storage, resource + "/icon": icons{s.storage}},
		Serializer: codecs, ParameterCodec: metav1.ParameterCodec, Namer: meta.NewAccessor(),
		Typer: scheme, Creater: scheme, Convertor: scheme, UnsafeConvertor: scheme, ConvertabilityChecker: scheme, Defaulter: scheme, //nolint:misspell // The library's.
		TypeConverter: managedfields.NewDeducedTypeConverter(), EquivalentResourceRegistry: runtime.NewEquivalentResourceRegistry(),
	}
	routes := restful.NewContainer()
	_, _, installErr := api.InstallREST(routes)
	authorizer, err := s.callers.authorizer()
	guarded := filters.WithAuthentication(filters.WithAuthorization(routes, authorizer, codecs), s.callers, filters.Unauthorized(codecs), nil, nil)

	mux := http.NewServeMux()
	mux.Handle("/apis/"+GroupVersion.String()+"/", filters.WithCacheControl(compressed(guarded)))
	// Every API server's aggregator asks for discovery each 30 s, which would cost a review each time. The answer is no secret.
	mux.Handle("/apis/"+GroupVersion.String(), routes)
	mux.Handle("/readyz", s.catalogsRead(time.Now()))
	return filters.WithRequestInfo(mux, &request.RequestInfoFactory{APIPrefixes: sets.NewString("apis")}), errors.Join(installErr, err)
}

// catalogPatience bounds how long a slow registry keeps a new replica from serving.
const catalogPatience = 30 * time.Second

// catalogsRead keeps a new replica from answering with packages missing.
func (s *Server) catalogsRead(began time.Time) http.HandlerFunc {
	var done atomic.Bool
	loading := func(source *content.Source) bool {
		return errors.Is(s.storage.library.State(source).Err, content.ErrLoading)
	}
	return func(w http.ResponseWriter, _ *http.Request) {
		if !done.Load() && time.Since(began) < catalogPatience && slices.ContainsFunc(s.storage.cluster.Catalogs.All(), loading) {
			http.Error(w, "catalogs are being read", http.StatusServiceUnavailable)
			return
		}
		done.Store(true)
	}
}
