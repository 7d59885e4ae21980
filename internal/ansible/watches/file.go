package watches

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"sort"
	"strings"

	"go.yaml.in/yaml/v3"
	kubeyaml "sigs.k8s.io/yaml"
)

const maxFileSize = 1 << 20

// entry is one item of the list: its node for the lines, and its values as Kubernetes reads YAML, where "no" is false.
type entry struct {
	node   *yaml.Node
	values map[string]json.RawMessage
}

func readEntries(path string) ([]entry, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxFileSize {
		return nil, errors.New("is larger than 1 MiB")
	}
	expanded := os.Expand(string(text), func(name string) string {
		if value, set := os.LookupEnv(name); set {
			return value
		}
		return "${" + name + "}"
	})
	list, err := onlyDocument(expanded)
	if err != nil {
		return nil, locate(expanded, err)
	}
	if list == nil {
		return nil, nil
	}
	if list.Kind != yaml.SequenceNode {
		return nil, fmt.Errorf("line %d: expected a list of watches, each starting with \"- \"", list.Line)
	}
	if err := list.Decode(new(any)); err != nil { // This finds repeated keys and runaway aliases.
		return nil, err
	}
	var items []json.RawMessage
	if text, err = yaml.Marshal(list); err == nil {
		err = kubeyaml.Unmarshal(text, &items)
	}
	if err != nil {
		return nil, fmt.Errorf("line %d: %w", list.Line, err)
	}
	entries := make([]entry, len(items))
	for i, item := range items {
		entries[i].node = list.Content[i]
		if json.Unmarshal(item, &entries[i].values) != nil {
			return nil, fmt.Errorf("line %d: expected a watch, with keys such as kind and role", list.Content[i].Line)
		}
	}
	return entries, nil
}

func onlyDocument(text string) (found *yaml.Node, err error) {
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF):
			return found, nil
		case err != nil:
			return nil, err
		case document.Content[0].Tag == "!!null":
		case found != nil:
			return nil, errors.New("a second document; put all watches in one list")
		default:
			found = document.Content[0]
		}
	}
}

var parserPrefix = regexp.MustCompile(`^yaml: (line \d+: )?`)

// locate finds the line with which a text begins to fail. The parser's own is often the start of the block, or one before.
func locate(text string, fault error) error {
	lines := slices.Collect(strings.Lines(text))
	line := sort.Search(len(lines), func(count int) bool {
		_, err := onlyDocument(strings.Join(lines[:count], ""))
		return err != nil && err.Error() == fault.Error()
	})
	return fmt.Errorf("line %d: %s", line, parserPrefix.ReplaceAllString(fault.Error(), ""))
}

// decode fills in the targets whose keys are present, in any case.
func (e entry) decode(targets map[string]any) error {
	for key, target := range targets {
		found := false
		for given, value := range e.values {
			if !strings.EqualFold(given, key) || string(value) == "null" {
				continue
			}
			if found {
				return e.fault(key, errors.New("is given twice"))
			}
			found = true
			decoder := json.NewDecoder(bytes.NewReader(value))
			decoder.UseNumber()
			err := decoder.Decode(target)
			if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
				err = fmt.Errorf("unexpected %s in %s", mismatch.Value, value)
			}
			if err != nil {
				return e.fault(key, err)
			}
		}
	}
	return nil
}

// fault places an error, if there is one, on the line of a key, or else on the entry's first.
func (e entry) fault(key string, err error) error {
	if err == nil {
		return nil
	}
	line := e.node.Line
	for i := 0; i < len(e.node.Content); i += 2 {
		if strings.EqualFold(e.node.Content[i].Value, key) {
			line = e.node.Content[i].Line
		}
	}
	return fmt.Errorf("line %d: %s: %w", line, key, err)
}
