// Package api_test runs Davit against a real API server and controller manager. No pod runs: see nodes_test.go.
package api_test

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/go-logr/logr"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
	runtimelog "sigs.k8s.io/controller-runtime/pkg/log"

	"davit.dev/davit/internal/serve"
	"davit.dev/davit/test/audit"
	"davit.dev/davit/test/controlplane"
	"davit.dev/davit/test/harness"
)

const (
	mutationDetector   = "KUBE_CACHE_MUTATION_DETECTOR"
	protectedNamespace = "protected"
)

var (
	davitLog = flag.String("davit-log", os.DevNull, "write Davit's log to this file")

	plane     *controlplane.ControlPlane
	auditLog  string
	stopDavit func()
)

func TestMain(m *testing.M) {
	// client-go reads the variable before any code of ours runs.
	if os.Getenv(mutationDetector) != "true" {
		log.Fatal(errors.Join(os.Setenv(mutationDetector, "true"), syscall.Exec(os.Args[0], os.Args, os.Environ())))
	}
	// Tests mostly wait, so more of them fit than there are cores.
	_ = flag.Set("test.parallel", "6")
	flag.Parse()
	if err := run(m); err != nil {
		log.Fatal(err)
	}
}

func run(m *testing.M) (err error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	output, err := os.Create(*davitLog)
	if err != nil {
		return err
	}
	logger := logr.FromSlogHandler(slog.NewTextHandler(io.MultiWriter(output, &panicked), nil))
	runtimelog.SetLogger(logger)
	klog.SetLogger(logger)

	dir, err := os.MkdirTemp("", "davit-api-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	auditLog = filepath.Join(dir, "audit.log")
	policy := fmt.Sprintf(`{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
		"rules": [{"level": "Metadata", "users": [%q], "verbs": ["create", "update", "patch", "delete"]}]}`, controlplane.DavitUser)
	socket, egress := filepath.Join(dir, "egress.sock"), filepath.Join(dir, "egress.json")
	if err := errors.Join(os.WriteFile(egress, egressConfig(socket), 0o600), os.WriteFile(filepath.Join(dir, "audit.json"), []byte(policy), 0o600)); err != nil {
		return err
	}
	plane, err = controlplane.Start(ctx, map[string]string{
		"egress-selector-config-file": egress, "audit-policy-file": filepath.Join(dir, "audit.json"), "audit-log-path": auditLog,
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, plane.Stop()) }()
	if _, err := envtest.InstallCRDs(plane.Config, envtest.CRDInstallOptions{CRDs: []*extensionsv1.CustomResourceDefinition{
		harness.OpenCRD("config.openshift.io", "Proxy", "proxies", extensionsv1.ClusterScoped),
	}}); err != nil {
		return err
	}
	if err := errors.Join(standInForNodes(ctx), serveServices(ctx, socket)); err != nil {
		return err
	}
	plane.Davit.ProtectedNamespaces = []string{protectedNamespace}
	startDavit(plane.Davit)
	defer func() { stopDavit(); cancel() }()
	m.Run()
	return panicked.first()
}

// panicked reads the log for what a loop has recovered from, which would otherwise go unseen.
var panicked panics

type panics struct{ line atomic.Pointer[string] }

func (p *panics) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte("panic: ")) {
		p.line.CompareAndSwap(nil, new(string(line)))
	}
	return len(line), nil
}

func (p *panics) first() error {
	if line := p.line.Load(); line != nil {
		return errors.New(strings.ReplaceAll(*line, `\n`, "\n"))
	}
	return nil
}

func startDavit(options serve.Options) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := serve.Run(ctx, options); err != nil && ctx.Err() == nil {
			log.Fatal(errors.Join(err, plane.Stop()))
		}
	}()
	stopDavit = func() { cancel(); <-done }
}

// alone begins a test that changes something for the whole cluster.
func alone(test *testing.T) *harness.T {
	return harness.Cluster{Client: plane.Client, Registry: plane.Registry}.Begin(test)
}

func begin(test *testing.T) *harness.T {
	test.Parallel()
	return alone(test)
}

// beginWithGroup begins a test whose namespace targets itself.
func beginWithGroup(test *testing.T) *harness.T {
	t := begin(test)
	t.Group(t.NS)
	return t
}

var audited struct {
	sync.Mutex
	offset      int64
	byNamespace map[string][]string
}

// writes lists Davit's write requests in the test's namespace, without dry runs and reports of catalog polls, as "verb resource/name".
func writes(t *harness.T) []string {
	t.Helper()
	audited.Lock()
	defer audited.Unlock()
	events, offset, err := audit.Read(auditLog, audited.offset)
	t.Must(err)
	if audited.offset = offset; audited.byNamespace == nil {
		audited.byNamespace = map[string][]string{}
	}
	for _, event := range events {
		if target := event.ObjectRef; !strings.Contains(event.RequestURI, "dryRun") && target.Resource != "catalogsources" {
			audited.byNamespace[target.Namespace] = append(audited.byNamespace[target.Namespace], event.Verb+" "+target.Resource+"/"+target.Name)
		}
	}
	return slices.Clone(audited.byNamespace[t.NS])
}
