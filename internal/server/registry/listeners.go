package registry

import (
	"context"
	"errors"
	"net"
	"slices"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
)

// peerMemory is how long the namespace behind an address is believed. Addresses pass to other pods.
const peerMemory = 2 * time.Second

// listeners gives each catalog the port that its Service names, since the protocol itself names no catalog.
type listeners struct {
	*kube.Cluster
	library *content.Library
	host    string
	loop    *kube.Loop
	peers   *cache.LRUExpireCache

	servers map[binding]*grpc.Server
}

type binding struct {
	source kube.Key
	uid    types.UID
	port   int32
}

// Register serves the catalogs on every replica, on the given host's addresses.
func Register(cluster *kube.Cluster, library *content.Library, host string) {
	l := &listeners{Cluster: cluster, library: library, host: host, peers: cache.NewLRUExpireCache(1024), servers: map[binding]*grpc.Server{}}
	l.loop = l.NewLoop("registry-listeners", 1, nil, l.reconcile)
	l.Catalogs.OnDelete(func(types.UID) { l.loop.Wake(kube.Key{}) })
	l.Catalogs.OnChange(func(before, _ *content.Source) {
		if before == nil {
			l.loop.Wake(kube.Key{})
		}
	})
	l.Services.OnEach(func(service *corev1.Service) {
		if service.Labels[naming.CatalogLabel] != "" {
			l.loop.Wake(kube.Key{})
		}
	})
}

func (l *listeners) reconcile(ctx context.Context, _ kube.Key) error {
	var wanted []binding
	for _, source := range l.Catalogs.All() {
		if port := render.AssignedPort(source, l.Services.Get(source.Namespace, render.CatalogServiceName(source))); port != 0 {
			wanted = append(wanted, binding{client.ObjectKeyFromObject(source), source.UID, port})
		}
	}
	for held, server := range l.servers {
		if !slices.Contains(wanted, held) {
			server.Stop()
			delete(l.servers, held)
		}
	}
	var failures []error
	for _, b := range wanted {
		if l.servers[b] == nil {
			failures = append(failures, l.listen(ctx, b))
		}
	}
	return errors.Join(failures...)
}

func (l *listeners) listen(ctx context.Context, b binding) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(l.host, strconv.Itoa(int(b.port))))
	if err != nil {
		return err
	}
	server := NewServer(
		func() *catalog.Index {
			if source := l.source(b); source != nil {
				return l.library.State(source).Index
			}
			return nil
		},
		grpc.UnaryInterceptor(func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
			if err := l.admit(ctx, b); err != nil {
				return nil, err
			}
			return handle(ctx, request)
		}),
		grpc.StreamInterceptor(func(service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
			if err := l.admit(stream.Context(), b); err != nil {
				return err
			}
			return handle(service, stream)
		}))
	l.servers[b] = server
	forget := context.AfterFunc(ctx, server.Stop)
	go func() {
		defer forget()
		_ = server.Serve(listener) // It returns when the server is stopped.
	}()
	return nil
}

func (l *listeners) source(b binding) *content.Source {
	if source := l.Catalogs.Get(b.source.Namespace, b.source.Name); source != nil && source.UID == b.uid {
		return source
	}
	return nil
}

// admit keeps a private catalog to the pods of its namespace. The protocol has no authentication, so an address is all there is.
func (l *listeners) admit(ctx context.Context, b binding) error {
	source := l.source(b)
	if source == nil || !l.library.Private(source) {
		return nil
	}
	caller, _ := peer.FromContext(ctx)
	key := [2]string{source.Namespace, caller.Addr.(*net.TCPAddr).IP.String()}
	if _, known := l.peers.Get(key); known {
		return nil
	}
	pods, err := l.PodsAt(ctx, key[0], key[1])
	if err != nil {
		return status.Error(codes.Unavailable, "the caller cannot be identified")
	}
	// Davit calls on behalf of any tenant who names an address.
	if !slices.ContainsFunc(pods, func(pod corev1.Pod) bool { return pod.Labels["app.kubernetes.io/name"] != "davit" }) {
		return status.Error(codes.PermissionDenied, "this catalog is served only to pods of its own namespace")
	}
	l.peers.Add(key, true, peerMemory)
	return nil
}
