package packagemanifest

import (
	"crypto/x509"
	"encoding/json"
	"net/http"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/request/headerrequest"
	x509request "k8s.io/apiserver/pkg/authentication/request/x509"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/authorization/authorizerfactory"
	"k8s.io/client-go/util/retry"

	"davit.dev/davit/internal/kube"
)

// decisionAge is how long the cluster's answer about a caller's rights is remembered.
const decisionAge = 10 * time.Second

// callers believes the API server, and nobody else, about who is asking.
type callers struct {
	cluster *kube.Cluster
	current atomic.Pointer[authenticator.Request]
}

func newCallers(cluster *kube.Cluster) *callers {
	c := &callers{cluster: cluster}
	cluster.FrontProxy.OnChange(func(_, published *corev1.ConfigMap) {
		if published != nil {
			c.current.Store(new(frontProxy(published.Data)))
		}
	})
	return c
}

// frontProxy trusts headers that come with a certificate of the API server's.
func frontProxy(published map[string]string) authenticator.Request {
	list := func(key string) (values headerrequest.StaticStringSlice) {
		_ = json.Unmarshal([]byte(published["requestheader-"+key]), &values) // The API server leaves out what it does not use.
		return values
	}
	options := x509request.DefaultVerifyOptions()
	options.Roots = x509.NewCertPool()
	options.Roots.AppendCertsFromPEM([]byte(published["requestheader-client-ca-file"]))
	return headerrequest.NewDynamicVerifyOptionsSecure(x509request.StaticVerifierFn(options),
		list("allowed-names"), list("username-headers"), list("uid-headers"), list("group-headers"), list("extra-headers-prefix"))
}

// AuthenticateRequest implements authenticator.Request.
func (c *callers) AuthenticateRequest(request *http.Request) (*authenticator.Response, bool, error) {
	if current := c.current.Load(); current != nil {
		return (*current).AuthenticateRequest(request)
	}
	return nil, false, nil
}

func (c *callers) authorizer() (authorizer.Authorizer, error) {
	return authorizerfactory.DelegatingAuthorizerConfig{
		SubjectAccessReviewClient: c.cluster.Reviews, AllowCacheTTL: decisionAge, DenyCacheTTL: decisionAge, WebhookRetryBackoff: &retry.DefaultBackoff,
	}.New()
}
