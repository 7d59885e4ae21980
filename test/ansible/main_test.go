// Package ansible_test runs the real program, with real Ansible, against a real API server. Run it with "make test".
package ansible_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"davit.dev/davit/test/controlplane"
)

var (
	cluster *controlplane.ControlPlane
	// dir holds the program and the API server's audit log.
	dir string
)

func TestMain(m *testing.M) {
	if err := run(m); err != nil {
		log.Fatal(err)
	}
}

func run(m *testing.M) (err error) {
	if _, err := exec.LookPath("ansible-playbook"); err != nil {
		return fmt.Errorf("%w; 'make test' installs it and puts it on PATH", err)
	}
	if dir, err = os.MkdirTemp("", "davit-ansible-"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	if output, err := exec.Command("go", "build", "-ldflags=-s -w", "-o", dir, "davit.dev/davit/cmd/ansible-operator").CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, output)
	}
	policy := filepath.Join(dir, "audit.yaml")
	err = os.WriteFile(policy, []byte(`{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
		"rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}]}`), 0o600)
	if err != nil {
		return err
	}
	cluster, err = controlplane.Start(context.Background(), map[string]string{"audit-policy-file": policy, "audit-log-path": filepath.Join(dir, "audit.log")})
	if err != nil {
		return err
	}
	m.Run()
	return cluster.Stop()
}
