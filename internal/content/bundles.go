package content

import (
	"context"
	"fmt"
	"io/fs"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/image"
)

// DefaultUnpackTimeout bounds the fetch of one bundle.
const DefaultUnpackTimeout = 10 * time.Minute

// keepBundle is long enough for a plan to be made and run from one fetch, and short enough to hold little.
const keepBundle = 10 * time.Second

// fetchKey includes the source, so that what one source's credentials fetched never reaches another's users.
type fetchKey struct {
	source    types.UID
	reference string
}

type fetch struct {
	bundle  *bundle.Bundle
	err     error
	running bool
	// ended is when the last attempt did, and retry how long after that the next may begin.
	ended   time.Time
	retry   time.Duration
	waiters map[string]func()
	forget  *time.Timer
}

// Request asks for a bundle image.
type Request struct {
	// Source lends its pull secrets. It may be nil.
	Source    *Source
	Reference string
	// Timeout is zero for none.
	Timeout time.Duration
	// MinRetry is how long after a failure the next attempt may begin, at the earliest.
	MinRetry time.Duration
	// Wake is called when asking again may give another answer. Of the requests of one Asker, only the last is woken.
	Asker string
	Wake  func()
}

// Bundle returns a bundle, the error of the last attempt to fetch it, or ErrLoading during the first.
func (l *Library) Bundle(ctx context.Context, request Request) (*bundle.Bundle, error) {
	key := fetchKey{reference: request.Reference}
	if request.Source != nil {
		key.source = request.Source.UID
	}
	l.mutex.Lock()
	defer l.mutex.Unlock()
	f := l.fetches[key]
	if f == nil {
		f = &fetch{err: ErrLoading, waiters: map[string]func(){}}
		l.fetches[key] = f
	}
	if f.err == nil {
		return f.bundle, nil
	}
	f.waiters[request.Asker] = request.Wake
	if !f.running && time.Since(f.ended) >= f.retry {
		f.running = true
		go l.fetch(ctx, key, f, request)
	}
	return nil, f.err
}

// Offered returns the content of a catalog's bundle: its image's, for which it fills in the request, or else its own.
func (l *Library) Offered(ctx context.Context, offered *catalog.Bundle, request Request) (*bundle.Bundle, error) {
	if request.Reference = offered.Image; offered.Image == "" {
		return offered.Content()
	}
	return l.Bundle(ctx, request)
}

func (l *Library) fetch(ctx context.Context, key fetchKey, f *fetch, request Request) {
	fetched, err := l.unpack(ctx, request)
	l.mutex.Lock()
	defer l.mutex.Unlock()
	f.bundle, f.err, f.running, f.ended = fetched, err, false, time.Now()
	keys, keep := []fetchKey{key}, keepBundle
	if err == nil {
		pinned := fetchKey{key.source, fetched.Image}
		l.fetches[pinned], keys = f, append(keys, pinned)
	} else {
		f.retry = max(min(max(2*f.retry, firstRetry), maxRetry), request.MinRetry)
		keep += f.retry
		time.AfterFunc(f.retry, func() {
			l.mutex.Lock()
			defer l.mutex.Unlock()
			f.wake()
		})
	}
	if f.forget != nil {
		f.forget.Stop()
	}
	f.forget = time.AfterFunc(keep, func() {
		l.mutex.Lock()
		defer l.mutex.Unlock()
		for _, key := range keys {
			if l.fetches[key] == f && !f.running {
				delete(l.fetches, key)
			}
		}
	})
	f.wake()
}

func (f *fetch) wake() {
	for _, wake := range f.waiters {
		wake()
	}
	clear(f.waiters)
}

func (l *Library) unpack(ctx context.Context, request Request) (*bundle.Bundle, error) {
	if request.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, request.Timeout)
		defer cancel()
	}
	found, err := l.open(ctx, request.Source, request.Reference)
	if err != nil {
		return nil, err
	}
	defer found.Close()
	var unpacked *bundle.Bundle
	err = found.Read("/", image.BundleLimits, func(files fs.FS) error {
		if unpacked, err = bundle.Read(files); err != nil {
			return fmt.Errorf("reading %s: %w", request.Reference, err)
		}
		unpacked.Image = found.Pinned()
		return nil
	})
	return unpacked, err
}
