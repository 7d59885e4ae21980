package main

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"time"

	"k8s.io/client-go/rest"

	"davit.dev/davit/test/bench/figures"
)

// The forms in which programs and kubectl ask for a list.
const (
	asJSON  = "application/json"
	asTable = "application/json;as=Table;v=v1;g=meta.k8s.io"
)

// sample repeats something quick 200 times, and something slow for ten seconds but at least five times.
func sample(name string, do func(i int) error) (figures.Timing, error) {
	var samples []time.Duration
	for first := time.Now(); len(samples) < 5 || len(samples) < 200 && time.Since(first) < 10*time.Second; {
		began := time.Now()
		if err := do(len(samples)); err != nil {
			return figures.Timing{}, fmt.Errorf("%s: %w", name, err)
		}
		samples = append(samples, time.Since(began))
	}
	return figures.Time(name, samples...), nil
}

// response is a list as it came over the wire.
type response struct {
	body       bytes.Buffer
	compressed bool
}

// fetchManifests lists the generated catalog's PackageManifests. It accepts gzip, as clients do, and leaves the answer packed.
func (b *bench) fetchManifests(ctx context.Context, form string, into *response) error {
	server, err := rest.HTTPClientFor(b.config)
	if err != nil {
		return err
	}
	address := fmt.Sprintf("%s/apis/packages.operators.coreos.com/v1/namespaces/%s/packagemanifests?labelSelector=catalog%%3D%s", b.config.Host, b.managerNamespace, b.name)
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return err
	}
	request.Header = http.Header{"Accept": {form}, "Accept-Encoding": {"gzip"}}
	answer, err := server.Do(request)
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	if answer.StatusCode != http.StatusOK {
		return fmt.Errorf("listing PackageManifests: status %d", answer.StatusCode)
	}
	into.body.Reset()
	into.compressed = answer.Header.Get("Content-Encoding") == "gzip"
	_, err = into.body.ReadFrom(answer.Body)
	return err
}

// holds checks the number of items or rows.
func (r *response) holds(count int) (err error) {
	var text io.Reader = bytes.NewReader(r.body.Bytes())
	if r.compressed {
		if text, err = gzip.NewReader(text); err != nil {
			return err
		}
	}
	var list struct{ Items, Rows []struct{} }
	if err := json.NewDecoder(text).Decode(&list); err != nil {
		return err
	}
	if found := len(list.Items) + len(list.Rows); found != count {
		return fmt.Errorf("%d of %d PackageManifests are listed", found, count)
	}
	return nil
}

// awaitListed outlasts errors too: the API is unavailable while its server starts.
func (b *bench) awaitListed(ctx context.Context) error {
	var last error
	var list response
	err := poll(ctx, func(ctx context.Context) (bool, error) {
		if last = b.fetchManifests(ctx, asTable, &list); last == nil {
			last = list.holds(b.packages)
		}
		return last == nil, nil
	})
	if err != nil {
		return fmt.Errorf("%w: %w", err, last)
	}
	return nil
}

func (b *bench) list(ctx context.Context, _ int) (measured, error) {
	return func() (all timings, err error) {
		for _, form := range []struct{ name, accept string }{{"JSON", asJSON}, {"Table", asTable}} {
			var list response
			timing, err := sample(form.name, func(int) error { return b.fetchManifests(ctx, form.accept, &list) })
			if err == nil {
				err = list.holds(b.packages)
			}
			if err != nil {
				return nil, err
			}
			all = append(all, timing.Of(b.packages, list.body.Len()))
		}
		return all, nil
	}, b.needCatalog(ctx)
}
