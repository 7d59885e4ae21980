package image

import (
	"encoding/json"
	"fmt"
	"path"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	corev1 "k8s.io/api/core/v1"
)

// Credentials are the entries of pull secrets, by registry and optional repository prefix.
type Credentials map[string]authn.AuthConfig

// Add reads a pull secret. Earlier secrets win.
func (c Credentials) Add(secret *corev1.Secret) error {
	var config struct{ Auths map[string]authn.AuthConfig }
	var err error
	if legacy, ok := secret.Data[corev1.DockerConfigKey]; ok {
		err = json.Unmarshal(legacy, &config.Auths)
	} else {
		err = json.Unmarshal(secret.Data[corev1.DockerConfigJsonKey], &config)
	}
	if err != nil {
		return fmt.Errorf("pull secret %s holds no valid %s", secret.Name, corev1.DockerConfigJsonKey)
	}
	for scope, auth := range config.Auths {
		scope = strings.TrimPrefix(strings.TrimPrefix(scope, "https://"), "http://")
		host, prefix, _ := strings.Cut(strings.TrimSuffix(scope, "/"), "/")
		if host == "docker.io" {
			host = name.DefaultRegistry
		}
		if prefix == "v1" || prefix == "v2" {
			prefix = ""
		}
		if _, taken := c[path.Join(host, prefix)]; !taken {
			c[path.Join(host, prefix)] = auth
		}
	}
	return nil
}

// Resolve picks the entry with the longest scope that covers the repository.
func (c Credentials) Resolve(target authn.Resource) (authn.Authenticator, error) {
	for scope := target.String(); scope != "." && scope != "/"; scope = path.Dir(scope) {
		if auth, ok := c[scope]; ok {
			return authn.FromConfig(auth), nil
		}
	}
	return authn.Anonymous, nil
}
