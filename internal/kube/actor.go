package kube

import (
	"context"
	"errors"
	"net/http"

	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/client-go/transport"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Actor is whose rights a write is made with. Every write takes one, and the zero value is refused.
type Actor struct{ user string }

// Davit is the actor with Davit's own rights, which are those of a cluster administrator.
var Davit = Actor{user: FieldManager}

// Account is the actor with the rights of a service account.
func Account(namespace, name string) Actor {
	return Actor{user: serviceaccount.MakeUsername(namespace, name)}
}

// GetAs reads an object with an actor's rights. All other reads are Davit's own.
func (c *Cluster) GetAs(ctx context.Context, actor Actor, key Key, into client.Object) error {
	return c.Reader.Get(actor.requests(ctx), key, into)
}

type actorKey struct{}

// requests returns the context for one of the actor's requests.
func (a Actor) requests(ctx context.Context) context.Context {
	return context.WithValue(ctx, actorKey{}, a)
}

// impersonator makes each request in the name of its actor.
type impersonator struct{ next http.RoundTripper }

func (i impersonator) RoundTrip(request *http.Request) (*http.Response, error) {
	actor, named := request.Context().Value(actorKey{}).(Actor)
	switch {
	case !named, actor == Davit:
		return i.next.RoundTrip(request)
	case actor == Actor{}:
		return nil, errors.New("the request has no actor")
	}
	config := transport.ImpersonationConfig{UserName: actor.user}
	return transport.NewImpersonatingRoundTripper(config, i.next).RoundTrip(request)
}
