// Package proxy stands between playbooks and the API server. It gives new objects their owner, starts the watches that notice
// changes to them, and answers reads from those watches.
package proxy

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httputil"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	apirequest "k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/client-go/rest"

	"davit.dev/davit/internal/ansible/cache"
	"davit.dev/davit/internal/ansible/owner"
)

// Watcher is the controller of one kind of owner.
type Watcher interface {
	// Follow is told of each request of a run before it is served. It returns the stream that may answer reads, if any.
	Follow(ctx context.Context, resource cache.Resource, namespace string) *cache.Stream
}

// Options say what the proxy adds to plain forwarding.
type Options struct {
	Cache       *cache.Cache
	Watchers    map[schema.GroupVersionKind]Watcher
	InjectOwner bool
}

type proxy struct {
	Options
	ownerKinds []schema.GroupKind
	server     httputil.ReverseProxy
}

// call is a request for objects of a known resource.
type call struct {
	*apirequest.RequestInfo
	resource cache.Resource
	owner    *owner.Owner
}

var requestParser = apirequest.RequestInfoFactory{APIPrefixes: sets.NewString("api", "apis"), GrouplessAPIPrefixes: sets.NewString("api")}

// New returns a handler that acts with the identity of the configuration, for anyone who can reach it.
func New(config *rest.Config, options Options) (http.Handler, error) {
	config = rest.CopyConfig(config)
	config.NextProtos = []string{"http/1.1"} // Exec and attach upgrade their connections, which HTTP/2 cannot.
	transport, transportErr := rest.TransportFor(config)
	target, _, urlErr := rest.DefaultServerUrlFor(config)
	p := &proxy{Options: options, server: httputil.ReverseProxy{
		Transport: transport, FlushInterval: -1,
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(target)
			r.Out.Header.Del("Authorization")
			r.Out.Header.Del("Accept-Encoding")
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			refuse(w, apierrors.NewServiceUnavailable(err.Error()))
		},
	}}
	for kind := range options.Watchers {
		p.ownerKinds = append(p.ownerKinds, kind.GroupKind())
	}
	return p, errors.Join(transportErr, urlErr)
}

func (p *proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	c, err := p.parse(r)
	if err != nil {
		refuse(w, err)
		return
	}
	if c == nil {
		p.server.ServeHTTP(w, r)
		return
	}
	stream := p.follow(r.Context(), c)
	if c.Verb == "get" || c.Verb == "list" {
		if !answer(w, r, c, stream) {
			p.server.ServeHTTP(w, r)
		}
		return
	}
	if err := p.addOwner(r, c); err != nil {
		refuse(w, err)
		return
	}
	p.write(w, r, c)
}

// parse returns nil for a request that is only to be forwarded.
func (p *proxy) parse(r *http.Request) (*call, error) {
	info, err := requestParser.NewRequestInfo(r)
	if err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	streaming := r.Header.Get("Upgrade") != "" || info.Subresource == "proxy" || info.Subresource == "log"
	if !info.IsResourceRequest || info.Verb == "watch" || streaming {
		return nil, nil
	}
	c := &call{RequestInfo: info}
	c.resource, err = p.Cache.ByName(schema.GroupVersionResource{Group: info.APIGroup, Version: info.APIVersion, Resource: info.Resource})
	if apierrors.IsNotFound(err) || err == nil && !c.resource.Watchable {
		return nil, nil
	}
	if err != nil { // To forward it could make an object without its owner.
		return nil, err
	}
	if !c.resource.Namespaced {
		c.Namespace = "" // The parser takes a Namespace's name for its namespace.
	}
	if user, _, given := r.BasicAuth(); given {
		parsed, err := owner.Parse(user)
		if err != nil {
			return nil, apierrors.NewBadRequest(err.Error())
		}
		c.owner = &parsed
	}
	return c, nil
}

func (p *proxy) follow(ctx context.Context, c *call) *cache.Stream {
	if c.resource.Namespaced && !p.Cache.Serves(c.Namespace) {
		return nil
	}
	if c.owner != nil && p.Watchers[c.owner.GroupVersionKind()] != nil {
		return p.Watchers[c.owner.GroupVersionKind()].Follow(ctx, c.resource, c.Namespace)
	}
	if !c.resource.Namespaced || c.Verb != "get" && c.Verb != "list" {
		return nil
	}
	stream := p.Cache.Stream(c.resource, c.Namespace)
	stream.Await(ctx)
	return stream
}

func refuse(w http.ResponseWriter, err error) {
	failure, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok {
		failure = apierrors.NewServiceUnavailable(err.Error())
	}
	status := failure.Status()
	status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
	respond(w, int(status.Code), status)
}

func respond(w http.ResponseWriter, code int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	_ = json.NewEncoder(w).Encode(body) // The caller has gone.
}
