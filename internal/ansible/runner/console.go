package runner

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"unicode"

	"github.com/go-logr/logr"
)

// The levels of Console.
const (
	LogNothing    = "nothing"
	LogTasks      = "tasks"
	LogEverything = "everything"
)

// Console prints Ansible's text to stdout, and logs what it is about.
type Console struct {
	Level string
	// WholeOutput adds all that a run printed, after its end.
	WholeOutput bool
}

func (c Console) event(ctx context.Context, job Job, event Event) {
	log := logr.FromContextOrDiscard(ctx)
	action := event.Data.Action[strings.LastIndex(event.Data.Action, ".")+1:]
	switch {
	case event.Name == "playbook_on_stats":
		banner("Ansible Task Status Event StdOut", job, event.Stdout)
		return
	case c.Level == LogNothing:
		return
	case c.Level == LogEverything:
		log.Info("Event", "event", event.Name, "data", event.Data)
	case event.failed():
		log.Error(errors.New("task failed"), "[playbook task failed]", "task", event.Data.Task)
	case event.Name == "playbook_on_task_start" && action != "set_fact" && action != "debug":
		log.Info("[playbook task start]", "task", event.Data.Task)
	case event.Name == "runner_on_ok" && action == "debug", event.Name == "runner_on_failed", strings.HasPrefix(event.Name, "runner_item_"):
	case !job.Verbose:
		return
	}
	banner("Ansible Task StdOut", job, event.Stdout)
}

func (c Console) end(ctx context.Context, job Job, outcome *Outcome, outputFile string) {
	if !c.WholeOutput && !outcome.aborted {
		return
	}
	output, err := os.ReadFile(outputFile)
	if err != nil {
		logr.FromContextOrDiscard(ctx).Error(err, "Cannot read the run's output")
	}
	banner("Ansible Debug Result", job, string(output))
}

// banner makes one write, so that the texts of concurrent runs do not mix.
func banner(title string, job Job, text string) {
	if text != "" {
		fmt.Print(printable(fmt.Sprintf("\n----- %s (%s, %s/%s) -----\n%s\n", title, job.Owner.GroupVersionKind(), job.Owner.Name, job.Owner.Namespace, text)))
	}
}

// printable keeps a resource's text from steering the terminal of whoever reads it.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			return unicode.ReplacementChar
		}
		return r
	}, colour.ReplaceAllString(text, ""))
}

var colour = regexp.MustCompile("\x1b\\[[0-9;]*m")
