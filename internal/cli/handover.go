package cli

import (
	"github.com/spf13/cobra"

	"davit.dev/davit/internal/handover"
)

// handoverCommand is what Davit runs inside the pods of the node route.
func handoverCommand() *cobra.Command {
	command := &cobra.Command{Use: "handover", Hidden: true}
	command.AddCommand(
		&cobra.Command{Use: "install PATH", Args: cobra.ExactArgs(1), RunE: func(_ *cobra.Command, args []string) error { return handover.Install(args[0]) }},
		&cobra.Command{Use: "wait", Run: func(c *cobra.Command, _ []string) { <-c.Context().Done() }},
		&cobra.Command{Use: "archive DIR...", RunE: func(c *cobra.Command, dirs []string) error { return handover.Archive(c.OutOrStdout(), dirs) }},
	)
	return command
}
