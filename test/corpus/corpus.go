// Package corpus gives tests real bundles and catalogs, which are kept outside the project.
package corpus

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"
)

// File returns the path of a file of the corpus. It skips the test if there is no corpus, except in CI.
func File(t testing.TB, name string) string {
	t.Helper()
	_, self, _, _ := runtime.Caller(0)
	path := filepath.Join(cmp.Or(os.Getenv("DAVIT_CORPUS"), filepath.Join(self, "../../../../shared/corpus")), name)
	if _, err := os.Stat(path); err != nil && os.Getenv("CI") == "" {
		t.Skipf("no corpus: %v; name its directory in DAVIT_CORPUS", err)
	}
	return path
}

// Unpack extracts "bundles" or "catalogs", or only the named directories of them, and returns where.
func Unpack(t testing.TB, archive string, only ...string) string {
	t.Helper()
	path, dir := File(t, archive+".tar.gz"), t.TempDir()
	arguments := []string{"-C", dir, "-xzf", path, "--no-anchored"}
	if output, err := exec.Command("tar", append(arguments, only...)...).CombinedOutput(); err != nil {
		t.Fatalf("unpacking %s: %v\n%s", path, err, output)
	}
	return dir
}
