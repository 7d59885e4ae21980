// Package transcript runs davit's commands in a test, and compares what they print with a file in testdata.
package transcript

import (
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/onsi/gomega"

	"davit.dev/davit/internal/cli"
)

var update = flag.Bool("update", false, "rewrite the transcripts in testdata")

// Result is how a command ended.
type Result struct {
	Out, Progress string
	Code          int
}

// lockedText takes the warnings of requests that run at once.
type lockedText struct {
	sync.Mutex
	text strings.Builder
}

func (l *lockedText) Write(data []byte) (int, error) {
	l.Lock()
	defer l.Unlock()
	return l.text.Write(data)
}

// Run runs a command that reads its answers from in.
func Run(in io.Reader, args ...string) Result {
	var out, progress lockedText
	code := cli.Run(context.Background(), append([]string{"davit"}, args...), in, &out, &progress)
	return Result{out.text.String(), progress.text.String(), code}
}

// Transcript is a test's commands and their output.
type Transcript struct {
	// Flags gives a command further flags, which are not recorded.
	Flags func(args []string) []string
	// Typed is what the next command reads.
	Typed string
	text  strings.Builder
}

// varying are the hashes in names.
var varying = map[string]*regexp.Regexp{
	"install-ID": regexp.MustCompile(`install-[0-9a-z]{5}\b`),
	"${1}HASH":   regexp.MustCompile(`((?:Role|Binding) +[a-z]+\.v\d\S*?-)\S{30,}`),
}

// Begin starts one that is compared when the test has otherwise passed. The pairs are texts that vary, each with its stand-in.
func Begin(t *testing.T, pairs ...string) *Transcript {
	s := &Transcript{Flags: func([]string) []string { return nil }}
	t.Cleanup(func() {
		text, path := strings.NewReplacer(pairs...).Replace(s.text.String()), filepath.Join("testdata", t.Name()+".txt")
		for standIn, pattern := range varying {
			text = pattern.ReplaceAllString(text, standIn)
		}
		if g := gomega.NewWithT(t); t.Failed() {
			t.Log(text)
		} else if *update {
			g.Expect(os.WriteFile(path, []byte(text), 0o644)).To(gomega.Succeed())
		} else {
			want, err := os.ReadFile(path)
			g.Expect(strings.Split(text, "\n"), err).To(gomega.BeComparableTo(strings.Split(string(want), "\n")), "if that is right, pass -update")
		}
	})
	return s
}

// Quietly runs a command, whose words are parted by spaces, and records nothing.
func (s *Transcript) Quietly(line string) Result {
	args, typed := strings.Fields(line), s.Typed
	s.Typed = ""
	return Run(strings.NewReader(typed), slices.Concat(args, s.Flags(args))...)
}

// Run records a command with its results, warnings and errors. Its progress depends on timing, and is left out.
func (s *Transcript) Run(line string) Result {
	if fmt.Fprintf(&s.text, "$ davit %s", line); s.Typed != "" {
		fmt.Fprintf(&s.text, " <<< %s", strings.TrimSpace(s.Typed))
	}
	result := s.Quietly(line)
	s.text.WriteString("\n" + result.Out)
	failed := false
	for text := range strings.Lines(result.Progress) {
		// An answer that is not typed at a terminal leaves its question without a line's end.
		if at := strings.Index(text, "davit: "); at >= 0 && !failed {
			text, failed = text[at:], true
		}
		if failed || strings.HasPrefix(text, "Warning: ") {
			s.text.WriteString(text)
		}
	}
	if result.Code != 0 {
		fmt.Fprintf(&s.text, "[exit %d]\n", result.Code)
	}
	s.text.WriteString("\n")
	return result
}
