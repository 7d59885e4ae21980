package catalog

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"runtime"
	"strings"

	ignore "github.com/sabhiram/go-gitignore"
	"golang.org/x/sync/errgroup"

	"davit.dev/davit/internal/manifest"
)

const ignoreFile = ".indexignore"

// FromFiles reads a file-based catalog. A file that does not parse is an error, since nothing says
// which packages it held. An invalid package only has its Err set.
func FromFiles(files fs.FS) (*Index, error) {
	names, err := contentFiles(files)
	if err != nil {
		return nil, err
	}
	spool, err := newSpool()
	if err != nil {
		return nil, err
	}
	parsed := make([][]declaration, len(names))
	failures := make([]error, len(names))
	var workers errgroup.Group
	workers.SetLimit(runtime.GOMAXPROCS(0))
	for i, name := range names {
		workers.Go(func() error {
			parsed[i], failures[i] = readFile(files, name, spool)
			return nil
		})
	}
	_ = workers.Wait() // Failures are reported in file order, so that the message holds still.
	drafts := map[string]*draft{}
	for i, declarations := range parsed {
		if failures[i] != nil {
			return nil, fmt.Errorf("%s: %w", names[i], failures[i])
		}
		for _, declared := range declarations {
			if drafts[declared.pkg] == nil {
				drafts[declared.pkg] = &draft{Package: &Package{Name: declared.pkg, Bundles: map[string]*Bundle{}, spool: spool}}
			}
			declared.addTo(drafts[declared.pkg])
		}
	}
	packages := map[string]*Package{}
	for name, draft := range drafts {
		draft.validate()
		packages[name] = draft.Package
	}
	return newIndex(packages), nil
}

func readFile(files fs.FS, name string, spool *spool) ([]declaration, error) {
	file, err := files.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var declarations []declaration
	for document, err := range manifest.Documents(file) {
		if err != nil {
			return nil, err
		}
		declared, err := declare(document, spool)
		if err != nil {
			return nil, err
		}
		if declared.addTo != nil {
			declarations = append(declarations, declared)
		}
	}
	return declarations, nil
}

// contentFiles lists the files that no .indexignore excludes.
func contentFiles(files fs.FS) ([]string, error) {
	var names []string
	patterns := map[string][]string{}
	matchers := map[string]*ignore.GitIgnore{}
	err := fs.WalkDir(files, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		parent := path.Dir(name)
		if !entry.IsDir() {
			if entry.Name() != ignoreFile && !matchers[parent].MatchesPath(name) {
				names = append(names, name)
			}
			return nil
		}
		patterns[name], matchers[name] = patterns[parent], matchers[parent]
		text, err := fs.ReadFile(files, path.Join(name, ignoreFile))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if len(text) > 0 || name == "." {
			patterns[name] = append(append([]string(nil), patterns[parent]...), rootedPatterns(name, string(text))...)
			matchers[name] = ignore.CompileIgnoreLines(patterns[name]...)
		}
		return nil
	})
	return names, err
}

// rootedPatterns restates the patterns of dir's ignore file from the catalog's root, so that one
// list holds those of all directories and a deeper one can take back a higher one.
func rootedPatterns(dir, text string) []string {
	var rooted []string
	for line := range strings.Lines(strings.TrimPrefix(text, "\uFEFF")) {
		pattern, negated := strings.CutPrefix(strings.TrimSpace(line), "!")
		if pattern == "" || pattern[0] == '#' {
			continue
		}
		if !strings.Contains(strings.TrimSuffix(pattern, "/"), "/") {
			pattern = "**/" + pattern
		}
		pattern = strings.TrimSuffix(path.Join("/", dir), "/") + "/" + strings.TrimPrefix(pattern, "/")
		if negated {
			pattern = "!" + pattern
		}
		rooted = append(rooted, pattern)
	}
	return rooted
}
