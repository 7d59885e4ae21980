package packagemanifest

import (
	"context"
	"errors"
	"net"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/endpoints/openapi"
	"k8s.io/apiserver/pkg/registry/rest"
	generic "k8s.io/apiserver/pkg/server"
	"k8s.io/apiserver/pkg/server/healthz"
	"k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/util/compatibility"
	clientrest "k8s.io/client-go/rest"
	"k8s.io/kube-openapi/pkg/common"

	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/kube"
)

// Server is the aggregated API server. It runs on every replica.
type Server struct {
	Cluster *kube.Cluster
	Library *content.Library
	Address string
	// Kubeconfig names the cluster that authenticates and authorizes requests. It is empty in a pod.
	Kubeconfig string

	identity *identity
}

// Register adds the loop that keeps the server's certificate.
func (s *Server) Register() { s.identity = newIdentity(s.Cluster) }

// Start serves from when there is a certificate until the context ends.
func (s *Server) Start(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return nil
	case <-s.identity.issued:
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", s.Address)
	if err != nil {
		return err
	}
	server, err := s.build(listener)
	if err != nil {
		return errors.Join(err, listener.Close())
	}
	return server.PrepareRun().RunWithContext(ctx)
}

func (s *Server) build(listener net.Listener) (*generic.GenericAPIServer, error) {
	scheme := runtime.NewScheme()
	scheme.AddKnownTypes(GroupVersion, &PackageManifest{}, &PackageManifestList{})
	scheme.AddKnownTypes(schema.GroupVersion{Group: GroupVersion.Group, Version: runtime.APIVersionInternal}, &PackageManifest{}, &PackageManifestList{})
	metav1.AddToGroupVersion(scheme, GroupVersion)
	metav1.AddToGroupVersion(scheme, schema.GroupVersion{Version: "v1"})
	codecs := serializer.NewCodecFactory(scheme)

	config := generic.NewConfig(codecs)
	config.EffectiveVersion = compatibility.DefaultBuildEffectiveVersion()
	config.SecureServing = &generic.SecureServingInfo{Listener: listener, Cert: s.identity}
	config.LoopbackClientConfig = &clientrest.Config{}
	config.ExternalAddress = listener.Addr().String()
	config.EnableProfiling, config.EnableMetrics, config.SkipOpenAPIInstallation = false, false, true
	// The library wants a schema for server-side apply, which a read-only API has no use for.
	config.OpenAPIV3Config = generic.DefaultOpenAPIV3Config(func(common.ReferenceCallback) map[string]common.OpenAPIDefinition { return nil }, openapi.NewDefinitionNamer(scheme))
	config.OpenAPIV3Config.IgnorePrefixes = []string{"/apis"}

	authentication, authorization := options.NewDelegatingAuthenticationOptions(), options.NewDelegatingAuthorizationOptions()
	authentication.RemoteKubeConfigFile, authorization.RemoteKubeConfigFile = s.Kubeconfig, s.Kubeconfig
	// Every API server's aggregator asks for discovery each 30 s, which would cost a review each time. The answer is no secret.
	authorization.WithAlwaysAllowPaths("/apis", "/apis/"+GroupVersion.Group, "/apis/"+GroupVersion.String(), "/openapi/*")
	if err := errors.Join(authentication.ApplyTo(&config.Authentication, config.SecureServing, nil), authorization.ApplyTo(&config.Authorization)); err != nil {
		return nil, err
	}
	config.AddReadyzChecks(healthz.NamedCheck("catalogs", s.catalogsRead(time.Now())))
	server, err := config.Complete(nil).New("davit-packages", generic.NewEmptyDelegate())
	if err != nil {
		return nil, err
	}
	group := generic.NewDefaultAPIGroupInfo(GroupVersion.Group, scheme, metav1.ParameterCodec, codecs)
	group.NegotiatedSerializer = jsonOnly{codecs}
	group.VersionedResourcesStorageMap[GroupVersion.Version] = map[string]rest.Storage{
		resource: storage{s.Cluster, s.Library}, resource + "/icon": icons{storage{s.Cluster, s.Library}},
	}
	return server, server.InstallAPIGroup(&group)
}

// catalogPatience bounds how long a slow registry keeps a new replica from serving.
const catalogPatience = 30 * time.Second

// catalogsRead keeps a new replica from answering with packages missing.
func (s *Server) catalogsRead(began time.Time) func(*http.Request) error {
	var done atomic.Bool
	return func(*http.Request) error {
		if !done.Load() && time.Since(began) < catalogPatience &&
			slices.ContainsFunc(s.Cluster.Catalogs.All(), func(source *content.Source) bool { return errors.Is(s.Library.State(source).Err, content.ErrLoading) }) {
			return content.ErrLoading
		}
		done.Store(true)
		return nil
	}
}

// jsonOnly keeps clients that prefer protobuf from being offered it for types that have none.
type jsonOnly struct{ serializer.CodecFactory }

func (j jsonOnly) SupportedMediaTypes() []runtime.SerializerInfo {
	var supported []runtime.SerializerInfo
	for _, info := range j.CodecFactory.SupportedMediaTypes() {
		if info.MediaType != runtime.ContentTypeProtobuf {
			supported = append(supported, info)
		}
	}
	return supported
}
