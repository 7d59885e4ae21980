package catalog

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"runtime"
	"slices"
	"strings"

	ignore "github.com/sabhiram/go-gitignore"
	"golang.org/x/sync/errgroup"

	"davit.dev/davit/internal/manifest"
)

const ignoreFile = ".indexignore"

// FromFiles reads a file-based catalog. A file that does not parse is an error, since nothing says
// which packages it held. An invalid package only has its Err set.
func FromFiles(files fs.FS) (*Index, error) {
	report, err := Inspect(files)
	if err != nil {
		return nil, err
	}
	if len(report.Unread) > 0 {
		return nil, fmt.Errorf("%s: %w", report.Unread[0].File, report.Unread[0].Err)
	}
	return report.Index, nil
}

// Report is a file-based catalog with everything that is wrong with it.
type Report struct {
	// Index holds what could be read.
	Index *Index
	// Unread are the files and documents that do not parse, and Invalid is what makes packages invalid.
	Unread, Invalid []manifest.Fault
	// Places says where each bundle is declared.
	Places map[*Bundle]manifest.Place
}

// Inspect is FromFiles for someone who wants every fault.
func Inspect(files fs.FS) (*Report, error) {
	names, err := contentFiles(files)
	if err != nil {
		return nil, err
	}
	spool, err := newSpool()
	if err != nil {
		return nil, err
	}
	parsed := make([][]declaration, len(names))
	unread := make([][]manifest.Fault, len(names))
	var workers errgroup.Group
	workers.SetLimit(runtime.GOMAXPROCS(0))
	for _, i := range largestFirst(files, names) {
		workers.Go(func() (err error) {
			parsed[i], unread[i], err = readFile(files, names[i], spool)
			return err
		})
	}
	if err := workers.Wait(); err != nil {
		return nil, err
	}
	// All is gathered in file order, so that the messages hold still.
	report := &Report{Unread: slices.Concat(unread...), Places: map[*Bundle]manifest.Place{}}
	drafts := map[string]*draft{}
	for _, declared := range slices.Concat(parsed...) {
		if drafts[declared.pkg] == nil {
			drafts[declared.pkg] = newDraft(declared, spool, report)
		}
		declared.addTo(drafts[declared.pkg], declared.place)
	}
	packages := map[string]*Package{}
	for name, draft := range drafts {
		draft.validate()
		packages[name] = draft.Package
	}
	report.Index = newIndex(packages)
	return report, nil
}

// largestFirst orders files so that no core is left alone with a large one at the end.
func largestFirst(files fs.FS, names []string) []int {
	order, sizes := make([]int, len(names)), make([]int64, len(names))
	for i, name := range names {
		order[i] = i
		if info, err := fs.Stat(files, name); err == nil { // Reading it reports the error.
			sizes[i] = info.Size()
		}
	}
	slices.SortFunc(order, func(a, b int) int { return cmp.Compare(sizes[b], sizes[a]) })
	return order
}

// maxUnread bounds the faults that are kept of one file.
const maxUnread = 100

func readFile(files fs.FS, name string, spool *spool) (declarations []declaration, unread []manifest.Fault, _ error) {
	file, err := files.Open(name)
	if err != nil {
		return nil, []manifest.Fault{{Place: manifest.Place{File: name}, Err: err}}, nil
	}
	defer file.Close()
	for document, err := range manifest.Located(file) {
		var declared declaration
		if err == nil {
			declared, err = declare(document.JSON, spool)
		}
		switch declared.place = (manifest.Place{File: name, Line: document.Line}); {
		case errors.Is(err, errSpool):
			return nil, nil, err
		case err != nil && len(unread) == maxUnread:
			return declarations, append(unread, declared.place.Faultf("", "after %d documents that do not parse, the rest of the file is not read", maxUnread)), nil
		case err != nil:
			unread = append(unread, manifest.Fault{Place: declared.place, Err: err})
		case declared.addTo != nil:
			declarations = append(declarations, declared)
		}
	}
	return declarations, unread, nil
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
