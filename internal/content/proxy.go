package content

import (
	"cmp"
	"context"
	"net"
	"net/url"
	"os"

	"golang.org/x/net/http/httpproxy"
	netproxy "golang.org/x/net/proxy"
)

// dialThroughProxy honours a SOCKS5 proxy in GRPC_PROXY, as OLM does. gRPC's own support reads only HTTPS_PROXY, which is for registries.
func dialThroughProxy(ctx context.Context, dialer *net.Dialer, address string) (net.Conn, error) {
	config := httpproxy.Config{HTTPProxy: cmp.Or(os.Getenv("GRPC_PROXY"), os.Getenv("grpc_proxy")), NoProxy: httpproxy.FromEnvironment().NoProxy}
	proxy, err := config.ProxyFunc()(&url.URL{Scheme: "http", Host: address})
	if err != nil {
		return nil, err
	}
	if proxy == nil {
		return dialer.DialContext(ctx, "tcp", address)
	}
	socks, err := netproxy.FromURL(proxy, dialer)
	if err != nil {
		return nil, err
	}
	return socks.(netproxy.ContextDialer).DialContext(ctx, "tcp", address)
}
