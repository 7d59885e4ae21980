// Package cli is the command line of ansible-operator, and the wiring behind it.
package cli

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// New returns the root command.
func New() *cobra.Command {
	root := &cobra.Command{Use: "ansible-operator", Short: "Runs an operator that is written in Ansible", SilenceUsage: true}
	root.CompletionOptions.DisableDefaultCmd = true
	var o options
	run := &cobra.Command{
		Use: "run", Short: "Reconcile the resources that a watches file names", Args: cobra.NoArgs,
		Example: "  WATCH_NAMESPACE=team-a,team-b ansible-operator run --watches-file ./watches.yaml",
		RunE: func(command *cobra.Command, _ []string) error {
			if err := o.complete(command.Flags()); err != nil {
				return err
			}
			return o.run(command.Context())
		},
	}
	o.bind(run)
	root.AddCommand(run, &cobra.Command{
		Use: "version", Short: "Print the version", Args: cobra.NoArgs,
		Run: func(command *cobra.Command, _ []string) {
			commit, version := build()
			fmt.Fprintf(command.OutOrStdout(), "ansible-operator version: %q, commit: %q, go version: %q, GOOS: %q, GOARCH: %q\n",
				version, commit, runtime.Version(), runtime.GOOS, runtime.GOARCH)
		},
	})
	return root
}

func build() (commit, version string) {
	info, _ := debug.ReadBuildInfo() // Every build with modules has it.
	commit = "unknown"
	for _, setting := range info.Settings {
		if setting.Key == "vcs.revision" {
			commit = setting.Value
		}
	}
	return commit, info.Main.Version
}
