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

func newTransport(plain []string) http.RoundTripper {
	next := http.DefaultTransport.(*http.Transport).Clone()
	next.DialContext = (&net.Dialer{Timeout: 15 * time.Second, Control: refuseLinkLocal}).DialContext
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

// refuseLinkLocal keeps a tenant's image reference away from a cloud's metadata service.
func refuseLinkLocal(_, address string, _ syscall.RawConn) error {
	target, err := netip.ParseAddrPort(address)
	if err == nil && target.Addr().Unmap().IsLinkLocalUnicast() {
		return errLinkLocal
	}
	return err
}

// PullError is a failure to get an image's content from its registry.
type PullError struct{ Reference, Cause string }

func (e *PullError) Error() string { return fmt.Sprintf("pulling %s: %s", e.Reference, e.Cause) }

// pullError says what went wrong in fixed words: the text of a response never reaches a status.
func pullError(reference string, err error) error {
	var (
		response *transport.Error
		lookup   *net.DNSError
		distrust *tls.CertificateVerificationError
		network  *net.OpError
	)
	cause := "the registry's answer is no image for this platform"
	switch {
	case errors.As(err, &response) && response.StatusCode == http.StatusNotFound:
		cause = "the registry has no such image"
	case errors.As(err, &response):
		cause = fmt.Sprintf("the registry answered %d %s", response.StatusCode, http.StatusText(response.StatusCode))
	case errors.Is(err, errLinkLocal):
		cause = errLinkLocal.Error()
	case errors.As(err, &lookup):
		cause = "the registry's name does not resolve"
	case errors.As(err, &distrust):
		cause = "the registry's certificate is not trusted"
	case errors.Is(err, context.DeadlineExceeded):
		cause = "DeadlineExceeded: the registry took too long"
	case errors.As(err, &network):
		cause = "the registry cannot be reached"
	case errors.Is(err, errNeedsTLS), errors.As(err, new(tls.RecordHeaderError)):
		cause = errNeedsTLS.Error()
	}
	return &PullError{Reference: reference, Cause: cause}
}
