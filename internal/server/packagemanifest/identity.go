package packagemanifest

import (
	"context"
	"crypto/tls"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/certs"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// Names of the objects in Davit's namespace by which the API server reaches and trusts this one.
const (
	ServiceName = kube.OwnService
	secretName  = kube.OwnCertificate
)

// identity is the serving certificate. The leader issues it, and every replica reads it from its Secret.
type identity struct {
	*kube.Cluster
	loop   *kube.Loop
	issued chan struct{}

	serving atomic.Pointer[tls.Certificate]
}

func newIdentity(cluster *kube.Cluster) *identity {
	i := &identity{Cluster: cluster, issued: make(chan struct{})}
	i.loop = i.NewLoop("packages-certificate", 1, &i.Leading, i.renew)
	i.Leading.OnBegin(func() { i.loop.Wake(kube.Key{}) })
	i.APIServices.OnEach(func(service *registrationv1.APIService) {
		if service.Spec.Group == GroupVersion.Group {
			i.loop.Wake(kube.Key{})
		}
	})
	i.Certificates.OnEach(func(secret *corev1.Secret) {
		if secret.Namespace == i.Namespace && secret.Name == secretName {
			i.loop.Wake(kube.Key{})
			i.load()
		}
	})
	return i
}

func (i *identity) stored() certs.Serving {
	return certs.FromSecret(i.Certificates.Get(i.Namespace, secretName))
}

func (i *identity) load() {
	stored := i.stored()
	pair, err := tls.X509KeyPair(stored.Cert, stored.Key)
	if err != nil || stored.Term(certs.Hosts(ServiceName, i.Namespace), time.Now()).Due.IsZero() {
		return // The last good one serves until the leader has issued the next.
	}
	if i.serving.Swap(&pair) == nil {
		close(i.issued)
	}
}

func (i *identity) certificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	return i.serving.Load(), nil
}

func (i *identity) renew(ctx context.Context, key kube.Key) error {
	stored := i.stored()
	plan, err := stored.Next(certs.Hosts(ServiceName, i.Namespace), certs.InUse{CAHash: certs.Hash(stored.CA), Settled: true}, time.Now())
	if err != nil {
		return err
	}
	i.loop.WakeAfter(key, time.Until(plan.Review))
	// One that points elsewhere belongs to whatever serves it.
	if service := i.APIServices.Get("", naming.PackagesAPIService); service != nil && service.Spec.Service != nil &&
		service.Spec.Service.Namespace == i.Namespace && service.Spec.Service.Name == ServiceName {
		if _, err := kube.Change(ctx, i.Cluster, kube.Davit, service, func(s *registrationv1.APIService) { s.Spec.CABundle = plan.Bundle() }); err != nil {
			return err
		}
	}
	secret := plan.Secret()
	secret.Namespace, secret.Name, secret.Labels = i.Namespace, secretName, map[string]string{naming.Managed: "true"}
	_, err = apply.Ensure(ctx, i.Cluster, kube.Davit, secret)
	return err
}
