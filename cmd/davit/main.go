// Command davit installs, upgrades and removes Kubernetes operators.
package main

import (
	"os"

	_ "golang.org/x/crypto/x509roots/fallback" // The image holds nothing but this program.
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"davit.dev/davit/internal/cli"
)

func main() {
	if cli.New().ExecuteContext(signals.SetupSignalHandler()) != nil {
		os.Exit(1)
	}
}
