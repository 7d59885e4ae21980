package image

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

var (
	errNeedsTLS  = errors.New("the registry does not speak TLS, and is not listed in --plain-http")
	errLinkLocal = errors.New("link-local addresses are refused")
	errPlainOnly = errors.New("the registry is listed in --plain-http")
)

// schemeGuard holds each registry to one scheme. Left alone, the library falls back to plain HTTP on private addresses.
type schemeGuard struct {
	next  http.RoundTripper
	plain []string
}

// NewTransport speaks TLS to every registry but the plain ones.
func NewTransport(plain []string) http.RoundTripper {
	next := http.DefaultTransport.(*http.Transport).Clone()
	next.DialContext = Dialer().DialContext
	next.ResponseHeaderTimeout = time.Minute
	next.MaxIdleConnsPerHost = 16
	return schemeGuard{next: next, plain: plain}
}

func (g schemeGuard) RoundTrip(request *http.Request) (*http.Response, error) {
	switch plain := slices.Contains(g.plain, request.URL.Host); {
	case plain && request.URL.Scheme == "https":
		return nil, errPlainOnly
	case !plain && request.URL.Scheme != "https":
		return nil, errNeedsTLS
	}
	return g.next.RoundTrip(request)
}

// Dialer connects to an address that a tenant may have named.
func Dialer() *net.Dialer { return &net.Dialer{Timeout: 15 * time.Second, Control: refuseLinkLocal} }

// refuseLinkLocal keeps a tenant's image reference away from a cloud's metadata service.
func refuseLinkLocal(_, address string, _ syscall.RawConn) error {
	target, err := netip.ParseAddrPort(address)
	if err == nil && target.Addr().Unmap().IsLinkLocalUnicast() {
		return errLinkLocal
	}
	return err
}

// PullError is a failure to get an image's content from its registry.
type PullError struct {
	Reference, Cause string
	// NodeMayKnow says that the cause may be a credential, a mirror or a CA that only the nodes have.
	NodeMayKnow bool
	// Refused says that the registry wants other credentials.
	Refused bool
}

func (e *PullError) Error() string { return fmt.Sprintf("pulling %s: %s", e.Reference, e.Cause) }

// pullError says what went wrong in fixed words: the text of a response never reaches a status.
func pullError(reference string, err error) error {
	response, _ := errors.AsType[*transport.Error](err)
	lookup, _ := errors.AsType[*net.DNSError](err)
	distrust, _ := errors.AsType[*tls.CertificateVerificationError](err)
	network, _ := errors.AsType[*net.OpError](err)
	cause := "the registry's answer is no image for this platform"
	switch {
	case response != nil && response.StatusCode == http.StatusNotFound:
		cause = "the registry has no such image"
	case response != nil:
		cause = fmt.Sprintf("the registry answered %d %s", response.StatusCode, http.StatusText(response.StatusCode))
	case errors.Is(err, errLinkLocal):
		cause = errLinkLocal.Error()
	case lookup != nil:
		cause = "the registry's name does not resolve"
	case distrust != nil:
		cause = "the registry's certificate is not trusted"
	case errors.Is(err, context.DeadlineExceeded):
		cause = "DeadlineExceeded: the registry took too long"
	case network != nil:
		cause = "the registry cannot be reached"
	case errors.Is(err, errNeedsTLS), errors.As(err, new(tls.RecordHeaderError)):
		cause = errNeedsTLS.Error()
	}
	refused := response != nil && (response.StatusCode == http.StatusUnauthorized || response.StatusCode == http.StatusForbidden)
	unknown := response == nil && (lookup != nil || distrust != nil || network != nil || errors.Is(err, errNeedsTLS))
	return &PullError{Reference: reference, Cause: cause, Refused: refused, NodeMayKnow: !errors.Is(err, errLinkLocal) && (refused || unknown)}
}
