package cli

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/image"
	"davit.dev/davit/internal/review"
	"davit.dev/davit/internal/settings"
)

// command is one command with what most have in common. Each method that adds flags fills in the fields for them.
type command struct {
	*cobra.Command
	connection
	// puller gets images with the user's own credentials.
	puller func() *image.Puller
	// out takes results, and progress everything else.
	out, progress *console
	in            *bufio.Reader
	format        string
	formats       []string
	noWait, yes   bool
}

// newCommand gives a command the flag --output.
func newCommand(use, short string, args cobra.PositionalArgs, examples ...string) *command {
	c := &command{Command: &cobra.Command{Use: use, Short: short, Args: args, Example: "  " + strings.Join(examples, "\n  ")}, formats: []string{"json", "yaml"}}
	c.ValidArgsFunction = cobra.NoFileCompletions
	c.Flags().StringVarP(&c.format, "output", "o", "", "json or yaml")
	_ = c.RegisterFlagCompletionFunc("output", func(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
		return c.formats, cobra.ShellCompDirectiveNoFileComp
	})
	return c
}

func (c *command) begin() {
	c.cluster.Ctx, c.in = c.Context(), bufio.NewReader(c.InOrStdin())
	c.out, c.progress = &console{writer: c.OutOrStdout()}, &console{writer: c.ErrOrStderr()}
}

// does completes a command.
func (c *command) does(run func(args []string) error) *cobra.Command {
	c.RunE = func(_ *cobra.Command, args []string) error {
		if c.begin(); c.format != "" && !slices.Contains(c.formats, c.format) {
			return exitf(exitUsage, "--output is one of: %s", strings.Join(c.formats, ", "))
		}
		err := run(args)
		if err != nil && c.Context().Err() != nil {
			return errors.New("interrupted; what was asked of the cluster so far goes ahead")
		}
		return cmp.Or(err, c.out.err)
	}
	return c.Command
}

// completes offers values for the first argument.
func (c *command) completes(list func() ([]string, error)) {
	c.ValidArgsFunction = func(_ *cobra.Command, args []string, prefix string) (names []string, _ cobra.ShellCompDirective) {
		if c.begin(); len(args) == 0 {
			names, _ = list() // A shell has nowhere to show an error.
		}
		return slices.DeleteFunc(names, func(name string) bool { return !strings.HasPrefix(name, prefix) || oneLine(name) != name }), cobra.ShellCompDirectiveNoFileComp
	}
}

// print writes a result in the format that was asked for, or else calls text.
func (c *command) print(result any, text func()) error {
	switch c.format {
	case "json":
		c.out.json(result)
	case "yaml":
		c.out.yaml(result)
	default:
		text()
	}
	return c.out.err
}

// printManifests writes objects as kubectl applies them.
func (c *command) printManifests(objects ...client.Object) error {
	manifests, err := review.Untyped(objects...)
	if c.format == "json" {
		c.out.json(map[string]any{"apiVersion": "v1", "kind": "List", "items": manifests})
		return err
	}
	for _, manifest := range manifests {
		c.out.write("---\n")
		c.out.yaml(manifest)
	}
	return err
}

// notes takes text that belongs to the result for people, and must stay out of JSON or YAML.
func (c *command) notes() *console {
	if c.format == "" {
		return c.out
	}
	return c.progress
}

func (c *command) timeoutFlag() {
	c.Flags().DurationVar(&c.cluster.Timeout, "timeout", 5*time.Minute, "how long to wait; 0 looks once")
}

func (c *command) waitFlags() {
	c.timeoutFlag()
	c.Flags().BoolVar(&c.noWait, "no-wait", false, "return as soon as the change is stored")
}

func (c *command) yesFlag() { c.Flags().BoolVarP(&c.yes, "yes", "y", false, "ask no questions") }

// confirm goes on only if the answer is one of those given.
func (c *command) confirm(question string, answers ...string) error {
	if c.yes {
		return nil
	}
	c.progress.write(oneLine(question) + " ")
	typed := make(chan string, 1)
	go func() { // A read cannot be interrupted.
		line, _ := c.in.ReadString('\n')
		typed <- line
	}()
	select {
	case <-c.Context().Done():
		return c.Context().Err()
	case line := <-typed:
		if !strings.HasSuffix(line, "\n") {
			c.progress.write("\n")
		}
		if !slices.Contains(answers, strings.ToLower(strings.TrimSpace(line))) {
			return errors.New("not confirmed; --yes confirms in advance")
		}
	}
	return nil
}

func (c *command) ask(question string) error { return c.confirm(question+" [y/N]", "y", "yes") }

// splitRange reads NAME[@RANGE].
func splitRange(argument string) (name string, versions *settings.Range, err error) {
	name, text, given := strings.Cut(argument, "@")
	if given {
		versions, err = settings.ParseRange(text)
	}
	if name == "" {
		err = fmt.Errorf("%q names no package", argument)
	}
	if err != nil {
		return "", nil, exitError{exitUsage, err}
	}
	return name, versions, nil
}
