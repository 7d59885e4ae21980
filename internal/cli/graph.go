package cli

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/blang/semver/v4"
	"github.com/spf13/cobra"

	"davit.dev/davit/internal/catalog"
)

type channelGraph struct {
	Name    string `json:"name"`
	Default bool   `json:"default,omitempty"`
	// Versions run from the head down its chain, each followed by those off the chain that upgrade to it.
	Versions []graphNode `json:"versions"`
}

type graphNode struct {
	Name    string `json:"name"`
	Version string `json:"version"`
	// Skipped says that no upgrade leads to it.
	Skipped    bool `json:"skipped,omitempty"`
	Deprecated bool `json:"deprecated,omitempty"`
	// Next is the CSV that Davit upgrades it to, and By the kind of edge that allows that.
	Next string `json:"next,omitempty"`
	By   string `json:"by,omitempty"`
}

// maxGraphEntries bounds a channel, since each version may have to be tried against every skipRange.
const maxGraphEntries = 2000

func graphCommand() *cobra.Command {
	c := newCommand("graph PACKAGE --catalog DIR|IMAGE", "Draw the upgrades that Davit would take through a package's channels", cobra.ExactArgs(1),
		"davit graph greeter --catalog ./catalog", "davit graph greeter --catalog ./catalog --channel stable -o mermaid")
	c.formats, c.Flag("output").Usage = append(c.formats, "mermaid"), "mermaid, json or yaml"
	source := c.catalogFlag()
	_ = c.MarkFlagRequired("catalog")
	only := c.Flags().String("channel", "", "draw this channel alone")
	return c.does(func(args []string) error {
		index, err := c.loadCatalog(*source)
		if err != nil {
			return err
		}
		pkg, err := packageIn(index, args[0])
		if err != nil {
			return err
		}
		var graphs []channelGraph
		for _, channel := range pkg.Channels {
			if *only != "" && *only != channel.Name {
				continue
			}
			if len(channel.Entries) > maxGraphEntries {
				return fmt.Errorf("channel %s is over the limit of %d entries for a graph", channel.Name, maxGraphEntries)
			}
			graphs = append(graphs, channelGraph{channel.Name, channel.Name == pkg.DefaultChannel, nodesOf(channel)})
		}
		if len(graphs) == 0 {
			return exitf(exitNo, "%s has no channel %s", pkg.Name, *only)
		}
		draw := drawText
		if c.format == "mermaid" {
			draw = drawMermaid
		}
		return c.print(graphs, func() { draw(c.out, graphs) })
	})
}

func nodesOf(channel *catalog.Channel) []graphNode {
	var edges []func(string, semver.Version) string
	for _, entry := range channel.Order {
		edges = append(edges, entry.Edges())
	}
	node := func(entry *catalog.Entry) graphNode {
		n := graphNode{Name: entry.Name, Version: entry.Bundle.Version.String(), Deprecated: entry.Bundle.Deprecated || entry.Bundle.Deprecation != ""}
		for i, next := range channel.Order {
			if by := edges[i](entry.Name, entry.Bundle.Version); by != "" && !next.Bundle.Deprecated {
				n.Next, n.By = next.Name, by
				break
			}
		}
		return n
	}
	skipped := map[string][]graphNode{}
	for _, entry := range channel.NewestFirst() {
		if !slices.Contains(channel.Order, entry) {
			n := node(entry)
			n.Skipped = true
			skipped[n.Next] = append(skipped[n.Next], n)
		}
	}
	var nodes []graphNode
	for _, entry := range channel.Order {
		nodes = append(append(nodes, node(entry)), skipped[entry.Name]...)
	}
	return append(nodes, skipped[""]...)
}

func (g channelGraph) title() string {
	if g.Default {
		return g.Name + " (default)"
	}
	return g.Name
}

func (g channelGraph) positions() map[string]int {
	at := map[string]int{}
	for i, n := range g.Versions {
		at[n.Name] = i
	}
	return at
}

func drawText(out *console, graphs []channelGraph) {
	for i, g := range graphs {
		if i > 0 {
			out.write("\n")
		}
		out.linef("%s", g.title())
		var rows [][]string
		at := g.positions()
		for j, n := range g.Versions {
			row := []string{"* " + n.Version, "no upgrade", ""}
			if n.Skipped {
				row[0] = "|-o " + n.Version
			}
			if n.Next != "" {
				row[1], row[2] = "-> "+g.Versions[at[n.Next]].Version, n.By
			} else if j == 0 {
				row[1] = "head"
			}
			if n.Deprecated {
				row[2] = strings.TrimPrefix(row[2]+", deprecated", ", ")
			}
			rows = append(rows, row)
		}
		out.table("  ", rows)
	}
}

var notPlain = regexp.MustCompile(`[^A-Za-z0-9 .+-]`)

// mermaidText quotes a label, in which Mermaid would otherwise read HTML, Markdown and directives.
func mermaidText(text string) string {
	return `"` + notPlain.ReplaceAllStringFunc(oneLine(text), func(character string) string { return fmt.Sprintf("#%d;", []rune(character)[0]) }) + `"`
}

func drawMermaid(out *console, graphs []channelGraph) {
	out.linef("flowchart BT")
	for i, g := range graphs {
		out.linef("  subgraph c%d[%s]", i, mermaidText(g.title()))
		for j, n := range g.Versions {
			if n.Deprecated {
				n.Version += " deprecated"
			}
			out.linef("    c%dv%d[%s]", i, j, mermaidText(n.Version))
		}
		at, arrows := g.positions(), map[string]string{"replaces": "-->", "skips": "-.->|skips|", "skipRange": "-.->|skipRange|"}
		for j, n := range g.Versions {
			if n.Next != "" {
				out.linef("    c%dv%d %s c%dv%d", i, j, arrows[n.By], i, at[n.Next])
			}
		}
		out.linef("  end")
	}
}
