package api_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"

	. "github.com/onsi/gomega"

	. "davit.dev/davit/test/harness"
)

// earlierDavit is the path of the program as an earlier commit builds it.
type earlierDavit string

// buildEarlierDavit skips the test in a clone without that commit, except in CI.
func buildEarlierDavit(t *T, commit string) earlierDavit {
	const root = "../.."
	if err := exec.Command("git", "-C", root, "cat-file", "-e", commit).Run(); err != nil && os.Getenv("CI") == "" {
		t.Skipf("git has no commit %s here (%v); this test needs a clone with the whole history", commit, err)
	}
	source := t.TempDir()
	archive, program := filepath.Join(source, "source.tar"), filepath.Join(source, "davit")
	for _, command := range []*exec.Cmd{
		exec.Command("git", "-C", root, "archive", "--output", archive, commit),
		exec.Command("tar", "-C", source, "-xf", archive),
		exec.Command("go", "-C", source, "build", "-buildvcs=false", "-ldflags=-s -w", "-o", program, "./cmd/davit"),
	} {
		output, err := command.CombinedOutput()
		t.Expect(err).NotTo(HaveOccurred(), "%s\n%s", command, output)
	}
	return earlierDavit(program)
}

// run runs a command that must succeed.
func (e earlierDavit) run(t *T, args ...string) {
	t.Helper()
	output, err := exec.Command(string(e), args...).CombinedOutput()
	t.Expect(err).NotTo(HaveOccurred(), "davit %s\n%s", args, output)
}

// serve puts the program in the place of the present Davit, until returnToPresent is called or the test ends.
func (e earlierDavit) serve(t *T) (returnToPresent func()) {
	options, registry := plane.Davit, string(plane.Registry)
	command := exec.Command(string(e), "serve", "--kubeconfig", options.Kubeconfig,
		"--mirror", "*="+registry, "--plain-http", registry, "--cache-dir", t.TempDir(),
		"--metrics-address", options.MetricsAddress, "--packages-address", options.PackagesAddress,
		"--registry-host", options.RegistryHost)
	command.Env = append(os.Environ(), mutationDetector+"=false")
	var log bytes.Buffer
	command.Stdout, command.Stderr = &log, &log
	stopDavit()
	startErr := command.Start()
	returnToPresent = sync.OnceFunc(func() {
		defer startDavit(options)
		if startErr != nil {
			return
		}
		// As in a rolling update, it gets the time to give up its lease.
		_ = command.Process.Signal(syscall.SIGTERM) // If it has ended already, Wait says why.
		if err := command.Wait(); err != nil || t.Failed() {
			t.Errorf("the earlier Davit ended with %v; its log:\n%s", err, &log)
		}
	})
	t.Cleanup(returnToPresent)
	t.Must(startErr)
	return returnToPresent
}
