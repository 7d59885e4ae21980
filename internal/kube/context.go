package kube

import (
	"context"
	"net/http"
	"sync"

	"k8s.io/client-go/transport"
)

type (
	userKey      struct{}
	rehearsalKey struct{}
	warningsKey  struct{}
)

// As makes the requests of a context in a user's name. The empty user is Davit.
func As(ctx context.Context, user string) context.Context {
	return context.WithValue(ctx, userKey{}, user)
}

// Rehearse makes the writes of a context dry runs.
func Rehearse(ctx context.Context) context.Context {
	return context.WithValue(ctx, rehearsalKey{}, true)
}

// InEarnest undoes Rehearse.
func InEarnest(ctx context.Context) context.Context {
	return context.WithValue(ctx, rehearsalKey{}, nil)
}

// Rehearsing reports whether the writes of a context are dry runs.
func Rehearsing(ctx context.Context) bool { return ctx.Value(rehearsalKey{}) != nil }

// CollectWarnings returns a context, and a function that lists the API server's warnings about its requests.
func CollectWarnings(ctx context.Context) (context.Context, func() []string) {
	collected := &warnings{}
	return context.WithValue(ctx, warningsKey{}, collected), func() []string { return collected.texts }
}

type warnings struct {
	sync.Mutex
	texts []string
}

type warningCollector struct{}

func (warningCollector) HandleWarningHeaderWithContext(ctx context.Context, _ int, _, text string) {
	if collected, ok := ctx.Value(warningsKey{}).(*warnings); ok {
		collected.Lock()
		defer collected.Unlock()
		collected.texts = append(collected.texts, text)
	}
}

type impersonator struct{ next http.RoundTripper }

func (i impersonator) RoundTrip(request *http.Request) (*http.Response, error) {
	if user, _ := request.Context().Value(userKey{}).(string); user != "" {
		return transport.NewImpersonatingRoundTripper(transport.ImpersonationConfig{UserName: user}, i.next).RoundTrip(request)
	}
	return i.next.RoundTrip(request)
}
