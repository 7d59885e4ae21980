package content

import (
	"io"
	"net"
	"testing"

	. "github.com/onsi/gomega"
)

func TestCatalogServersAreDialledThroughGRPCProxy(t *testing.T) {
	g := NewWithT(t)
	proxy, err := net.Listen("tcp", "127.0.0.1:0")
	g.Expect(err).NotTo(HaveOccurred())
	defer proxy.Close()
	t.Setenv("GRPC_PROXY", "socks5://"+proxy.Addr().String())
	t.Setenv("NO_PROXY", "other.test")
	const host = "catalog.test"
	asked := make(chan []byte, 1)
	go func() {
		client, err := proxy.Accept()
		if err != nil {
			return
		}
		defer client.Close()
		// RFC 1928: a greeting with one method, then a request to connect to a name and a port.
		greeting, request := make([]byte, 3), make([]byte, 5+len(host)+2)
		_, _ = io.ReadFull(client, greeting)
		_, _ = client.Write([]byte{5, 0})
		_, _ = io.ReadFull(client, request)
		_, _ = client.Write([]byte{5, 0, 0, 1, 0, 0, 0, 0, 0, 0})
		asked <- request[5:]
	}()
	connection, err := dialThroughProxy(t.Context(), &net.Dialer{}, host+":80")
	g.Expect(err).NotTo(HaveOccurred())
	defer connection.Close()
	g.Expect(<-asked).To(Equal([]byte(host + "\x00\x50")))
}
