package cli

import (
	"github.com/spf13/cobra"

	"davit.dev/davit/deploy"
	"davit.dev/davit/internal/serve"
	"davit.dev/davit/internal/takeover"
)

func takeoverCommand() *cobra.Command {
	c := newCommand("takeover", "Swap Davit in for OLM, restarting no operator, or give the cluster back", cobra.NoArgs,
		"davit takeover --dry-run", "davit takeover --image registry.example.com/davit:1", "davit takeover --undo")
	var values deploy.Values
	var dryRun, undo bool
	passed := serveFlags(&serve.Options{})
	c.Flags().AddFlagSet(passed)
	c.Flags().StringVar(&values.Image, "image", deploy.DefaultImage, "Davit's image")
	c.Flags().BoolVar(&dryRun, "dry-run", false, "report, and change nothing")
	c.Flags().BoolVar(&undo, "undo", false, "give the cluster back to OLM")
	c.timeoutFlag()
	c.yesFlag()
	return c.onCluster(func([]string) error {
		survey, err := takeover.Look(&c.cluster)
		if err != nil {
			return err
		}
		values.Args = changedFlags(passed)
		swap := &takeover.Swap{Survey: survey, Client: &c.cluster, Values: values, Say: c.progress.linef}
		report, carryOut, manager := survey.Report(), swap.Take, "Davit"
		if undo {
			report, carryOut, manager = survey.UndoReport(), swap.Undo, "OLM"
		}
		if err := c.print(report, func() { writeReport(c.out, report) }); err != nil {
			return err
		}
		if len(report.Refusals) > 0 {
			return exitf(exitNo, "refused; nothing was changed")
		}
		if dryRun {
			return nil
		}
		if err := c.ask("Give this cluster to " + manager + "?"); err != nil {
			return err
		}
		if err := carryOut(); err != nil {
			return err
		}
		c.progress.linef("%s manages this cluster.", manager)
		return nil
	})
}

func writeReport(out *console, report takeover.Report) {
	out.linef("Found:")
	for i, section := range [][]string{report.Found, report.Differs, report.NotCarried, report.Refusals} {
		if i > 0 && len(section) > 0 {
			out.heading("%s:", []string{"What will differ", "What is not carried over", "Why it cannot go ahead"}[i-1])
		}
		for _, line := range section {
			out.linef("  %s", line)
		}
	}
}
