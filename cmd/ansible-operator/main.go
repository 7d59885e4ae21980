// Command ansible-operator runs an operator that is made of a watches.yaml and Ansible roles.
package main

import (
	"os"

	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"davit.dev/davit/internal/ansible/cli"
)

func main() {
	if cli.New().ExecuteContext(signals.SetupSignalHandler()) != nil {
		os.Exit(1)
	}
}
