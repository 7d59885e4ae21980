// Package certs issues and judges the certificates of Services that the API server calls.
package certs

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"encoding/pem"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"davit.dev/davit/internal/naming"
)

const (
	// Lifetime is how long a CA and its leaf are valid.
	Lifetime = 730 * 24 * time.Hour
	// RenewBefore is how long before its expiry a certificate is replaced.
	RenewBefore = 24 * time.Hour
	// Overlap is how long, at least, the CA of a replaced certificate stays trusted.
	Overlap = 10 * time.Minute
	// backdate allows for a client whose clock is behind.
	backdate = 5 * time.Minute

	// CAKey is the Secret's key for the CA certificate.
	CAKey = "olmCAKey"
	// PreviousCA is the Secret's annotation for CAs that running pods may still serve under.
	PreviousCA = "davit.dev/previous-ca"
)

// Serving is a leaf with its key and its CA, in PEM. The CA's key is never kept.
type Serving struct {
	Cert, Key, CA []byte
	// Previous holds the CAs that are still trusted beside CA.
	Previous []byte
}

// FromSecret reads a Secret, which may be nil.
func FromSecret(secret *corev1.Secret) Serving {
	if secret == nil {
		return Serving{}
	}
	return Serving{
		Cert: secret.Data[corev1.TLSCertKey], Key: secret.Data[corev1.TLSPrivateKeyKey], CA: secret.Data[CAKey],
		Previous: []byte(secret.Annotations[PreviousCA]),
	}
}

// Secret holds the certificate, and has no name yet.
func (s Serving) Secret() *corev1.Secret {
	secret := &corev1.Secret{
		Type: corev1.SecretTypeTLS,
		Data: map[string][]byte{corev1.TLSCertKey: s.Cert, corev1.TLSPrivateKeyKey: s.Key, CAKey: s.CA},
	}
	secret.Annotations = map[string]string{naming.CAHash: Hash(s.CA)}
	if len(s.Previous) > 0 {
		secret.Annotations[PreviousCA] = string(s.Previous)
	}
	return secret
}

// Bundle is what clients are to trust.
func (s Serving) Bundle() []byte { return slices.Concat(s.CA, s.Previous) }

// Hash is the value of olmcahash for a CA.
func Hash(ca []byte) string {
	sum := sha256.Sum256(ca)
	return hex.EncodeToString(sum[:])
}

// Hosts are the names of a Service.
func Hosts(service, namespace string) []string {
	host := service + "." + namespace
	return []string{host, host + ".svc", host + ".svc.cluster.local"}
}

// Issue makes a new CA and a leaf for the hosts.
func Issue(hosts []string, now, expiry time.Time) (Serving, error) {
	ca := &x509.Certificate{
		Subject: pkix.Name{CommonName: "davit-ca-" + rand.Text()}, NotBefore: now.Add(-backdate), NotAfter: expiry,
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	leaf := &x509.Certificate{
		Subject: pkix.Name{CommonName: hosts[0]}, DNSNames: hosts, NotBefore: ca.NotBefore, NotAfter: expiry,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	caKey, caPEM, err := sign(ca, ca, nil)
	if err != nil {
		return Serving{}, err
	}
	key, leafPEM, err := sign(leaf, ca, caKey)
	if err != nil {
		return Serving{}, err
	}
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	return Serving{Cert: leafPEM, Key: keyPEM, CA: caPEM}, err
}

// sign makes a key and its certificate. Without an issuer's key the certificate signs itself.
func sign(subject, issuer *x509.Certificate, issuerKey *ecdsa.PrivateKey) (*ecdsa.PrivateKey, []byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	if issuerKey == nil {
		issuerKey = key
	}
	der, err := x509.CreateCertificate(rand.Reader, subject, issuer, &key.PublicKey, issuerKey)
	return key, pem.EncodeToMemory(&pem.Block{Type: certutil.CertificateBlockType, Bytes: der}), err
}

// Term is when a certificate was issued and when it is due to be replaced.
type Term struct{ Issued, Due time.Time }

// Term is zero, and so long past due, for a certificate that does not serve all the hosts now.
func (s Serving) Term(hosts []string, now time.Time) Term {
	pair, pairErr := tls.X509KeyPair(s.Cert, s.Key)
	roots, caErr := certutil.NewPoolFromBytes(s.CA)
	if pairErr != nil || caErr != nil {
		return Term{}
	}
	chains, err := pair.Leaf.Verify(x509.VerifyOptions{Roots: roots, CurrentTime: now})
	if err != nil || slices.ContainsFunc(hosts, func(host string) bool { return pair.Leaf.VerifyHostname(host) != nil }) {
		return Term{}
	}
	first := slices.MinFunc(chains[0], func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) })
	return Term{Issued: pair.Leaf.NotBefore.Add(backdate), Due: first.NotAfter.Add(-RenewBefore)}
}

// InUse is what is known of the servers behind a certificate.
type InUse struct {
	// CAHash identifies the CA that they were started with, which is among Trusted if clients can reach them.
	CAHash  string
	Trusted []byte
	// Settled says that all of them have been started with that CA.
	Settled bool
}

// Plan is the certificate that a Secret should hold.
type Plan struct {
	Serving
	Term
	// Renewed says that the certificate was issued just now.
	Renewed bool
	// Review is when the plan will change by itself.
	Review time.Time
}

// Next keeps a certificate that is good and replaces one that is not. Old CAs stay trusted until their servers are gone.
func (s Serving) Next(hosts []string, inUse InUse, now time.Time) (Plan, error) {
	plan := Plan{Serving: s, Term: s.Term(hosts, now)}
	if !now.Before(plan.Due) {
		fresh, err := Issue(hosts, now, now.Add(Lifetime))
		if err != nil {
			return plan, err
		}
		plan = Plan{Serving: fresh, Term: fresh.Term(hosts, now), Renewed: true}
	}
	plan.Previous, plan.Review = nil, plan.Due
	overlapEnds := plan.Issued.Add(Overlap)
	if inUse.Settled && inUse.CAHash == Hash(plan.CA) && !now.Before(overlapEnds) {
		return plan, nil
	}
	running := slices.DeleteFunc(validCAs(inUse.Trusted, now), func(ca string) bool { return Hash([]byte(ca)) != inUse.CAHash })
	old := slices.Concat(validCAs(s.Bundle(), now), running)
	slices.Sort(old)
	current := validCAs(plan.CA, now)
	for _, ca := range slices.Compact(old) {
		if !slices.Contains(current, ca) {
			plan.Previous = append(plan.Previous, ca...)
		}
	}
	if len(plan.Previous) > 0 && now.Before(overlapEnds) && overlapEnds.Before(plan.Due) {
		plan.Review = overlapEnds
	}
	return plan, nil
}

func validCAs(bundle []byte, now time.Time) []string {
	var valid []string
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		if ca, err := x509.ParseCertificate(block.Bytes); err == nil && now.Before(ca.NotAfter) {
			valid = append(valid, string(pem.EncodeToMemory(block)))
		}
	}
	return valid
}
