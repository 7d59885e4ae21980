package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"

	"davit.dev/davit/test/bench/figures"
	"davit.dev/davit/tools/publish"
)

// corpus times real catalogs one by one. They differ in size, which shows the growth.
func (b *bench) corpus(ctx context.Context, _ int) (measured, error) {
	entries, err := os.ReadDir(b.catalogsDir)
	if err != nil {
		return nil, fmt.Errorf("-catalogs must name a directory of catalogs: %w", err)
	}
	sourceName := func(dir string) string { return b.name + "-" + strings.ReplaceAll(dir, ".", "-") }
	var pushed timings
	for _, entry := range entries {
		if !entry.IsDir() {
			continue
		}
		files, err := publish.ReadDir(os.DirFS(b.catalogsDir), entry.Name())
		if err == nil {
			err = b.pushCatalog(ctx, sourceName(entry.Name()), files)
		}
		if errors.Is(err, errInvalidCatalog) {
			log.Printf("Leaving out %q: %v", entry.Name(), err)
			continue
		} else if err != nil {
			return nil, err
		}
		catalog := figures.Timing{Name: entry.Name()}
		for _, data := range files {
			catalog.Bytes += len(data)
		}
		pushed = append(pushed, catalog)
	}
	if len(pushed) == 0 {
		return nil, fmt.Errorf("%s holds no directory with a valid catalog", b.catalogsDir)
	}
	return func() (timings, error) {
		for i, catalog := range pushed {
			taken, err := b.serve(ctx, sourceName(catalog.Name))
			if err != nil {
				return nil, err
			}
			pushed[i].Seconds = taken.Seconds()
		}
		return pushed, nil
	}, nil
}
