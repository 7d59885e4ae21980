package manifest

import (
	"fmt"
	"io/fs"
	"strconv"
	"strings"

	yamlnode "go.yaml.in/yaml/v3"
)

// Place is a document of a file, or with line 0 the whole file.
type Place struct {
	File string
	Line int
}

// Fault is something wrong in a document.
type Fault struct {
	Place
	// Field leads to the wrong part of the document, as in "entries.2.name". It may be empty.
	Field string
	Err   error
}

// Faultf describes a fault at a field of the document.
func (p Place) Faultf(field, format string, args ...any) Fault {
	return Fault{Place: p, Field: field, Err: fmt.Errorf(format, args...)}
}

// Pinpoint moves each fault from the start of its document to the line of its field, or of as much of that as exists.
// It reads the files again, so that reading a sound file need keep no lines.
func Pinpoint(files fs.FS, faults []*Fault) {
	byFile := map[string]map[int][]*Fault{}
	for _, fault := range faults {
		if fault.Field == "" {
			continue
		}
		if byFile[fault.File] == nil {
			byFile[fault.File] = map[int][]*Fault{}
		}
		byFile[fault.File][fault.Line] = append(byFile[fault.File][fault.Line], fault)
	}
	for name, byLine := range byFile {
		file, err := files.Open(name)
		if err != nil {
			continue // The start of the document is still true.
		}
		for document, err := range Located(file) {
			var root yamlnode.Node
			if err != nil || byLine[document.Line] == nil || yamlnode.Unmarshal(document.text, &root) != nil || len(root.Content) == 0 {
				continue
			}
			for _, fault := range byLine[document.Line] {
				fault.Line = document.Line - 1 + lineOf(root.Content[0], fault.Field)
			}
		}
		_ = file.Close()
	}
}

func lineOf(node *yamlnode.Node, field string) int {
	line := node.Line
	for step := range strings.SplitSeq(field, ".") {
		var next *yamlnode.Node
		if i, err := strconv.Atoi(step); err == nil && node.Kind == yamlnode.SequenceNode && i < len(node.Content) {
			next, line = node.Content[i], node.Content[i].Line
		}
		for i := 0; node.Kind == yamlnode.MappingNode && i+1 < len(node.Content); i += 2 {
			if strings.EqualFold(node.Content[i].Value, step) {
				next, line = node.Content[i+1], node.Content[i].Line
			}
		}
		if node = next; node == nil {
			break
		}
	}
	return line
}
