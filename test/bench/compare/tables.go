package main

import (
	"fmt"
	"strings"

	"davit.dev/davit/test/bench/figures"
)

// ratioText is rounded down, so that a near miss does not read as the target.
func ratioText(ratio float64) string {
	if ratio >= 100 {
		return fmt.Sprintf("%d×", int(ratio))
	}
	return fmt.Sprintf("%.1f×", float64(int(ratio*10))/10)
}

func verdict(target string, met bool) string {
	if met {
		return target
	}
	return target + ", **missed**"
}

func table(rows []row) string {
	var text strings.Builder
	text.WriteString("| What | OLM | Davit | Ratio | Target |\n|---|--:|--:|--:|---|\n")
	for _, row := range rows {
		var ratio, target string
		if row.davit > 0 {
			ratio = ratioText(row.ratio())
		}
		if row.target.met != nil {
			target = verdict(row.target.text, row.target.met(row))
		}
		fmt.Fprintf(&text, "| %s | %s | %s | %s | %s |\n", row.label, row.quantity.format(row.olm), row.quantity.format(row.davit), ratio, target)
	}
	return text.String()
}

// limits is a table of Davit's distance from what Kubernetes takes for the same work, where that was measured.
func limits(davit figures.Run) string {
	var text strings.Builder
	for _, pair := range []struct {
		label, workload, limit string
		// within is the target, in seconds, if there is one.
		within float64
	}{
		{"One install, and a bare Deployment", "install", "floor", 0.5},
		{"Many installs, and as many bare Deployments", "fleet", "fleet-limit", 0},
		{"Copies, and their bare writes", "tenants", "tenants-limit", 0},
		{"Slim copies, and their bare writes", "slim", "slim-limit", 0},
	} {
		ours, limit := davit.Last(pair.workload), davit.Last(pair.limit)
		if ours == nil || limit == nil || ours.Size != limit.Size {
			continue
		}
		taken, least, target := duration.of(ours), duration.of(limit), ""
		if pair.within > 0 {
			target = verdict("within "+figures.Seconds(pair.within), taken-least <= pair.within)
		}
		fmt.Fprintf(&text, "| %s | %s | %s | %+.2f s | %s |\n", pair.label, figures.Seconds(taken), figures.Seconds(least), taken-least, target)
	}
	if text.Len() == 0 {
		return ""
	}
	return "\n| What | Davit | Kubernetes alone | Distance | Target |\n|---|--:|--:|--:|---|\n" + text.String()
}
