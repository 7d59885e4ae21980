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
	// Reading a catalog makes much garbage and keeps little, so collecting seldom saves a third of a command's time.
	// A server lives long with what it keeps, which lies the denser the less garbage is made between collections.
	percent := 400
	if slices.Contains(os.Args, "serve") {
		percent = 50
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(percent)
	}
	os.Exit(cli.Run(signals.SetupSignalHandler(), os.Args, os.Stdin, os.Stdout, os.Stderr))
}
