package api_test

import (
	"crypto/tls"
	"net/http"
	"testing"

	. "github.com/onsi/gomega"
	"k8s.io/client-go/rest"
)

// Any pod can reach the server, and send the headers with which the API server says who is asking.
func TestThePackagesServerBelievesOnlyTheAPIServerAboutWhoAsks(test *testing.T) {
	t := begin(test)
	administrator, err := rest.TLSConfigFor(plane.Config)
	t.Must(err)
	administrator.InsecureSkipVerify = true
	const api = "/apis/packages.operators.coreos.com/v1"
	for _, config := range []*tls.Config{{InsecureSkipVerify: true}, administrator} {
		status := func(path string) func() (int, error) {
			return func() (int, error) {
				request, _ := http.NewRequestWithContext(t.Ctx, http.MethodGet, "https://"+plane.Davit.PackagesAddress+path, nil)
				request.Header = http.Header{"X-Remote-User": {"root"}, "X-Remote-Group": {"system:masters"}}
				response, err := (&http.Transport{TLSClientConfig: config, DisableKeepAlives: true}).RoundTrip(request)
				if err != nil {
					return 0, err
				}
				return response.StatusCode, response.Body.Close()
			}
		}
		t.Eventually(status(api)).Should(Equal(http.StatusOK))
		for _, path := range []string{"/packagemanifests", "/namespaces/olm/packagemanifests/any", "/namespaces/olm/packagemanifests/any/icon"} {
			t.Expect(status(api+path)()).To(Equal(http.StatusUnauthorized), path)
		}
	}
}
