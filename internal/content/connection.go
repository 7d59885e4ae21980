package content

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/image"
	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/registryapi"
)

// rereadServer is how often a server is read again while its connection lasts. The protocol announces no change.
const rereadServer = 5 * time.Minute

// connection is to a catalog's server.
type connection struct {
	*grpc.ClientConn
	// stale is closed when the connection drops or it is time to read again.
	stale chan struct{}
}

func (r *reader) disconnect() {
	if r.server != nil {
		_ = r.server.Close() // It fails only if it is closed already.
		r.server = nil
	}
}

func (r *reader) readServer(ctx context.Context, address string) error {
	if r.server != nil {
		select {
		case <-r.server.stale:
			r.disconnect()
		default:
			return nil
		}
	}
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithContextDialer(r.dial),
		grpc.WithIdleTimeout(0), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(manifest.MaxDocumentBytes)))
	if err != nil {
		return fmt.Errorf("%q is no address", address)
	}
	index, err := catalog.FromRegistry(ctx, registryapi.NewRegistryClient(conn))
	if err != nil {
		_ = conn.Close()
		r.state.Current = false
		// The code alone: a server's words never reach a status.
		if refusal, fromServer := status.FromError(err); fromServer {
			return fmt.Errorf("reading the catalog at %s: %s", address, refusal.Code())
		}
		return err
	}
	r.accept(index)
	server := &connection{ClientConn: conn, stale: make(chan struct{})}
	r.server = server
	go func() {
		defer close(server.stale)
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), rereadServer)
		defer cancel()
		conn.WaitForStateChange(ctx, connectivity.Ready)
		time.Sleep(firstRetry) // A server that hangs up after each read must not be read without pause.
	}()
	return nil
}

// dial connects on a tenant's behalf, and so to nothing that only Davit's own address could reach it for.
func (r *reader) dial(ctx context.Context, address string) (net.Conn, error) {
	conn, err := dialThroughProxy(ctx, image.Dialer(), address)
	if err != nil {
		return nil, err
	}
	if err := r.checkPeer(ctx, conn.RemoteAddr().(*net.TCPAddr).IP.String()); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// checkPeer refuses the Service and the pods of another namespace's private catalog.
func (r *reader) checkPeer(ctx context.Context, ip string) error {
	for _, other := range r.cluster.Catalogs.All() {
		if other.Namespace == r.source.Namespace || !r.Private(other) {
			continue
		}
		pods, err := r.cluster.PodsAt(ctx, other.Namespace, ip)
		if err != nil {
			return err
		}
		var peers []client.Object
		for _, service := range r.cluster.Services.In(other.Namespace) {
			if slices.Contains(service.Spec.ClusterIPs, ip) {
				peers = append(peers, service)
			}
		}
		for i := range pods {
			peers = append(peers, &pods[i])
		}
		if slices.ContainsFunc(peers, func(peer client.Object) bool {
			return peer.GetLabels()[naming.CatalogLabel] == naming.LabelValue(other.Name)
		}) {
			return errors.New("that catalog is private")
		}
	}
	return nil
}
