package kube

import (
	"context"
	"sync"
)

type (
	rehearsalKey struct{}
	warningsKey  struct{}
)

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
