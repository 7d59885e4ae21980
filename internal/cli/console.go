package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"unicode"

	"sigs.k8s.io/yaml"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/naming"
)

// console writes lines for people. Catalogs and clusters supply much of the text, so none of it may steer a terminal or begin a line.
type console struct {
	writer io.Writer
	// err is the first failure to write.
	err error
}

func steers(r rune) bool {
	return unicode.In(r, unicode.Cc, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

// spelledOut replaces the characters that match by the escapes of JSON.
func spelledOut(text string, matches func(rune) bool) string {
	var safe strings.Builder
	for _, r := range text {
		if matches(r) {
			fmt.Fprintf(&safe, `\u%04x`, r)
		} else {
			safe.WriteRune(r)
		}
	}
	return safe.String()
}

var blanks = strings.NewReplacer("\r\n", " ", "\n", " ", "\t", " ")

func oneLine(text string) string { return spelledOut(blanks.Replace(text), steers) }

func (c *console) write(text string) {
	if c.err == nil {
		_, c.err = io.WriteString(c.writer, text)
	}
}

func (c *console) linef(format string, args ...any) {
	c.write(strings.TrimRight(oneLine(fmt.Sprintf(format, args...)), " ") + "\n")
}

// heading begins a section.
func (c *console) heading(format string, args ...any) {
	c.write("\n")
	c.linef(format, args...)
}

// table aligns rows of equal length.
func (c *console) table(indent string, rows [][]string) {
	var aligned strings.Builder
	columns := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i := range row {
			row[i] = oneLine(row[i])
		}
		fmt.Fprintln(columns, strings.Join(row, "\t"))
	}
	_ = columns.Flush() // A Builder cannot fail.
	for line := range strings.Lines(aligned.String()) {
		c.linef("%s%s", indent, line)
	}
}

func (c *console) json(value any) {
	var encoded strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	c.err = cmp.Or(c.err, encoder.Encode(value))
	c.write(spelledOut(encoded.String(), func(r rune) bool { return r != '\n' && steers(r) }))
}

func (c *console) yaml(value any) {
	// The converter reads JSON as YAML, which has no raw control characters.
	converted, err := yaml.JSONToYAML([]byte(spelledOut(string(naming.JSON(value)), steers)))
	c.err = cmp.Or(c.err, err)
	c.write(string(converted))
}

func (c *console) findings(findings ...explain.Finding) {
	for _, finding := range findings {
		c.linef("  %s", finding.Cause)
		for _, detail := range finding.Details {
			c.linef("    %s", detail)
		}
		if finding.Remedy != "" {
			c.linef("  Remedy: %s", finding.Remedy)
		}
	}
}

// HandleWarningHeader passes on a warning of the API server.
func (c *console) HandleWarningHeader(_ int, _, text string) {
	// Requests run at once, so this leaves c.err alone.
	fmt.Fprintln(c.writer, "Warning:", oneLine(text))
}

func count(n int, thing string) string {
	if n == 1 {
		return "1 " + thing
	}
	return fmt.Sprintf("%d %ss", n, thing)
}
