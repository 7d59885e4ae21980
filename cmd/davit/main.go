// Command davit installs, upgrades and removes Kubernetes operators.
package main

import (
	"os"
	"runtime/debug"
	"slices"

	_ "golang.org/x/crypto/x509roots/fallback" // The image holds nothing but this program.
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"davit.dev/davit/internal/cli"
)

func main() {
	// Reading a catalog makes much garbage and keeps little, so collecting less often saves a third of a command's time.
	if !slices.Contains(os.Args, "serve") {
		debug.SetGCPercent(400)
	}
	os.Exit(cli.Run(signals.SetupSignalHandler(), os.Args, os.Stdin, os.Stdout, os.Stderr))
}
