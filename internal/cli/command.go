package cli

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"sigs.k8s.io/yaml"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/settings"
)

// command is one command with what most have in common. Each method that adds flags fills in the fields for them.
type command struct {
	*cobra.Command
	connection
	pulling
	ctx context.Context
	// out takes results, and progress everything else.
	out, progress *console
	in            *bufio.Reader
	format        string
	formats       []string
	timeout       time.Duration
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
	c.ctx, c.in = c.Context(), bufio.NewReader(c.InOrStdin())
	c.out, c.progress = &console{writer: c.OutOrStdout()}, &console{writer: c.ErrOrStderr()}
}

// does completes a command.
func (c *command) does(run func(args []string) error) *cobra.Command {
	c.RunE = func(_ *cobra.Command, args []string) error {
		if c.begin(); c.format != "" && !slices.Contains(c.formats, c.format) {
			return exitf(exitUsage, "--output is one of: %s", strings.Join(c.formats, ", "))
		}
		err := run(args)
		if err != nil && c.ctx.Err() != nil {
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
	var encoded strings.Builder
	switch c.format {
	case "json":
		encoder := json.NewEncoder(&encoded)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		err := encoder.Encode(result)
		c.out.write(spelledOut(encoded.String(), func(r rune) bool { return r != '\n' && steers(r) }))
		return err
	case "yaml":
		return c.printYAML(result)
	}
	text()
	return nil
}

func (c *command) printYAML(value any) error {
	encoded, err := json.Marshal(value)
	if err != nil {
		return err
	}
	// The converter reads JSON as YAML, which has no raw control characters.
	converted, err := yaml.JSONToYAML([]byte(spelledOut(string(encoded), steers)))
	c.out.write(string(converted))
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
	c.Flags().DurationVar(&c.timeout, "timeout", 5*time.Minute, "how long to wait; 0 looks once")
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
	case <-c.ctx.Done():
		return c.ctx.Err()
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

const pollInterval = 200 * time.Millisecond

var errTimeout = exitError{exitTimeout, errors.New("timed out")}

// poll looks until done or --timeout. Unlike a watch it needs no right to watch, and spans objects of several kinds.
func (c *command) poll(look func() (done bool, err error)) error {
	deadline := time.Now().Add(c.timeout)
	for {
		done, err := look()
		if done || err != nil && (!kube.Passing(err) || time.Now().After(deadline)) {
			return err
		}
		if time.Now().After(deadline) {
			return errTimeout
		}
		select {
		case <-c.ctx.Done():
			return c.ctx.Err()
		case <-time.After(pollInterval):
		}
	}
}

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
