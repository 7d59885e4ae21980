package cli

import (
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/spf13/cobra"

	"davit.dev/davit/internal/lint"
)

func lintCommand() *cobra.Command {
	c := newCommand("lint DIR|IMAGE...", "List every fault in a catalog or a bundle, with its file and line", cobra.ArbitraryArgs,
		"davit lint ./catalog", "davit lint ./bundles/*/*", "davit lint registry.example/samples/catalog:latest")
	c.ValidArgsFunction = nil
	named := c.catalogFlag()
	return c.does(func(sources []string) error {
		if *named != "" {
			sources = append(sources, *named)
		}
		if len(sources) == 0 {
			return exitf(exitUsage, "name a catalog or a bundle")
		}
		findings, total := []lint.Finding{}, map[string]int{}
		for _, source := range sources {
			err := c.withFiles(source, func(files fs.FS, root string) error {
				found, err := lint.Files(files)
				for _, finding := range found {
					finding.File = filepath.Join(root, finding.File)
					findings = append(findings, finding)
					total[finding.Severity]++
				}
				return err
			})
			if err != nil {
				return err
			}
		}
		err := c.print(findings, func() {
			for _, finding := range findings {
				if finding.Line > 0 {
					finding.File += fmt.Sprint(":", finding.Line)
				}
				c.out.linef("%s: %s: %s", finding.File, finding.Severity, finding.Message)
			}
		})
		summary := count(total[lint.Error], "error") + ", " + count(total[lint.Warning], "warning")
		if total[lint.Error] > 0 {
			return exitf(exitNo, "%s", summary)
		}
		c.progress.linef("%s", summary)
		return err
	})
}
