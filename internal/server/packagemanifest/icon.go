package packagemanifest

import (
	"context"
	"encoding/base64"
	"fmt"
	"net/http"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/registry/rest"
)

const placeholder = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 16 16"><rect x="2" y="2" width="12" height="12" rx="3" fill="#8a8d90"/></svg>`

// icons is the subresource packagemanifests/icon.
type icons struct{ manifests storage }

func (icons) New() runtime.Object                               { return &PackageManifest{} }
func (icons) Destroy()                                          {}
func (icons) ConnectMethods() []string                          { return []string{http.MethodGet} }
func (icons) NewConnectOptions() (runtime.Object, bool, string) { return nil, false, "" }

func (i icons) Connect(ctx context.Context, name string, _ runtime.Object, _ rest.Responder) (http.Handler, error) {
	found, err := i.manifests.Get(ctx, name, &metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	manifest := found.(*PackageManifest)
	head := manifest.pkg.Channel(manifest.Status.DefaultChannel).Order[0]
	csv, err := manifest.pkg.Display(head.Bundle)
	if err != nil {
		return nil, err
	}
	mediaType, picture := "image/svg+xml", []byte(placeholder)
	if len(csv.Spec.Icon) > 0 {
		if decoded, err := base64.StdEncoding.DecodeString(csv.Spec.Icon[0].Data); err == nil && len(decoded) > 0 {
			mediaType, picture = csv.Spec.Icon[0].MediaType, decoded
		}
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("If-None-Match") != "" && r.URL.Query().Get("resourceVersion") != "" {
			w.WriteHeader(http.StatusNotModified)
			return
		}
		// A catalog's author chooses these bytes and their type, and a console serves them from its own origin.
		w.Header().Set("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'; img-src data:; sandbox")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Content-Type", mediaType)
		w.Header().Set("Etag", fmt.Sprintf("%q", name+"."+head.Channel.Name+"."+head.Name))
		_, _ = w.Write(picture) // The client has gone.
	}), nil
}
