// Package cli holds the commands of davit.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"davit.dev/davit/internal/live"
)

// Exit codes.
const (
	// exitFailed says that the command could not do its job.
	exitFailed = 1
	exitUsage  = 2
	// exitNo says that it could, and that the answer is bad news: not ready, not found, faults.
	exitNo      = 3
	exitTimeout = 4
)

// exitError is an error with a code other than exitFailed.
type exitError struct {
	code int
	error
}

func exitf(code int, format string, args ...any) error {
	return exitError{code, fmt.Errorf(format, args...)}
}

// Run runs the program, whose own name is the first of the arguments, and returns its exit code.
func Run(ctx context.Context, args []string, in io.Reader, out, progress io.Writer) int {
	root, program := newRoot(), strings.TrimSuffix(filepath.Base(args[0]), ".exe")
	if args = args[1:]; program == "kubectl_complete-davit" { // What kubectl runs to complete a plug-in's arguments.
		args = append([]string{cobra.ShellCompRequestCmd}, args...)
	}
	if program == "kubectl-davit" {
		root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl davit"}
	}
	root.SetArgs(args)
	root.SetIn(in)
	root.SetOut(out)
	root.SetErr(progress)
	// Whatever cobra refuses before a command begins is a mistake of usage.
	code := exitUsage
	root.PersistentPreRun = func(c *cobra.Command, _ []string) {
		if c.ValidateRequiredFlags() == nil && c.ValidateFlagGroups() == nil { // Cobra checks these next.
			code = exitFailed
		}
	}
	ran, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if exit, is := errors.AsType[exitError](err); is {
		code = exit.code
	} else if errors.As(err, new(live.Timeout)) {
		code = exitTimeout
	}
	report := &console{writer: progress}
	for line := range strings.Lines("davit: " + err.Error()) {
		report.linef("%s", strings.TrimRight(line, "\n"))
	}
	if code == exitUsage {
		report.linef("See: %s --help", ran.CommandPath())
	}
	return code
}

func init() { cobra.EnableCommandSorting = false }

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use: "davit", SilenceUsage: true, SilenceErrors: true,
		Long: `Davit installs, upgrades and removes Kubernetes operators.

A command that uses a cluster takes all of kubectl's connection flags, such as --as and --token.
Exit codes: 1 it could not be done, 2 wrong usage, 3 not ready or faults found, 4 timed out.`,
	}
	group := func(title string, commands ...*cobra.Command) {
		root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
		for _, command := range commands {
			command.GroupID = title
			root.AddCommand(command)
		}
	}
	group("Find and install", catalogCommand(), searchCommand(), showCommand(), installCommand(), uninstallCommand())
	group("Look", listCommand(), whyCommand(), waitCommand(), doctorCommand())
	group("Change versions", diffCommand(), approveCommand(), upgradeCommand(), pinCommand(), rollbackCommand(), pauseCommand(), resumeCommand())
	group("Without a cluster", planCommand(), graphCommand(), lintCommand())
	group("Run Davit", manifestsCommand(), takeoverCommand(), serveCommand(), versionCommand(), handoverCommand())
	return root
}
