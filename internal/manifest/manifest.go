// Package manifest reads files of YAML or JSON documents.
package manifest

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"iter"
	"reflect"
	"regexp"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"
	yamlnode "go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"sigs.k8s.io/yaml"
)

// MaxDocumentBytes bounds one document, give or take what is read ahead.
const MaxDocumentBytes = 128 << 20

// Document is one non-empty document of a file. Its bytes are valid until the next one is asked for.
type Document struct {
	JSON []byte
	// Line is where it begins or, if it does not parse, where it goes wrong.
	Line int
	text []byte
}

// Documents yields each non-empty document as JSON, valid until the next one is asked for. It ends at the first error.
// A repeated key is accepted when its values agree or only one is set; otherwise it is an error.
func Documents(file io.Reader) iter.Seq2[[]byte, error] {
	return func(yield func([]byte, error) bool) {
		for document, err := range Located(file) {
			if !yield(document.JSON, err) || err != nil {
				return
			}
		}
	}
}

// Located is Documents with their lines. It carries on past a document that does not parse.
func Located(file io.Reader) iter.Seq2[Document, error] {
	return func(yield func(Document, error) bool) {
		text := &io.LimitedReader{R: transform.NewReader(file, unicode.BOMOverride(transform.Nop))}
		s := &splitter{text: text, line: 1, json: jsontext.NewDecoder(text, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))}
		for {
			text.N = MaxDocumentBytes
			document, err := s.next()
			if text.N <= 0 {
				err = fmt.Errorf("a document is over the limit of %d MiB", MaxDocumentBytes>>20)
			}
			if err != nil {
				_ = errors.Is(err, io.EOF) || yield(document, err)
				return
			}
			if document.JSON == nil {
				err = document.convert()
			}
			if string(document.JSON) != "null" && !yield(document, err) {
				return
			}
		}
	}
}

// splitter reads JSON objects for as long as there are any, and the rest as YAML. A stream of JSON objects is
// no YAML, and the decoder of apimachinery, which reads both in this way, lets the last of two keys win unseen.
type splitter struct {
	text io.Reader
	json *jsontext.Decoder
	yaml *bufio.Reader
	line int
	// buffer holds the YAML document that was read last.
	buffer []byte
}

// next leaves JSON unset where the text has yet to be converted.
func (s *splitter) next() (Document, error) {
	if s.yaml == nil && s.json.PeekKind() == '{' {
		ahead := s.json.UnreadBuffer()
		blank := lines(ahead[:bytes.IndexByte(ahead, '{')])
		if value, err := s.json.ReadValue(); err == nil {
			document := Document{Line: s.line + blank, text: value}
			if s.line += blank + lines(value); value.IsValid(jsontext.AllowInvalidUTF8(true)) {
				document.JSON = value
			}
			return document, nil
		}
	}
	if s.yaml == nil {
		s.yaml = bufio.NewReader(io.MultiReader(bytes.NewReader(s.json.UnreadBuffer()), s.text))
	}
	return s.nextYAML()
}

// nextYAML parts documents as apimachinery's YAMLReader does, which counts no lines and allocates for each.
func (s *splitter) nextYAML() (Document, error) {
	document := Document{Line: s.line}
	s.buffer = s.buffer[:0]
	for start := 0; ; {
		part, err := s.yaml.ReadSlice('\n')
		switch s.buffer = append(s.buffer, part...); {
		case errors.Is(err, bufio.ErrBufferFull):
			continue
		case errors.Is(err, io.EOF) && len(s.buffer) > start:
			s.buffer = append(s.buffer, '\n')
		case errors.Is(err, io.EOF) && start > 0:
			document.text = s.buffer
			return document, nil
		case err != nil:
			return document, err
		}
		s.line++
		if rest, parts := bytes.CutPrefix(s.buffer[start:], []byte("---")); parts {
			if rest = bytes.TrimSpace(rest); len(rest) > 0 && rest[0] != '#' {
				return Document{Line: s.line - 1}, fmt.Errorf("line %d: only a comment may follow ---", s.line-1)
			}
			if start > 0 {
				document.text = s.buffer[:start]
				return document, nil
			}
		}
		start = len(s.buffer)
	}
}

func lines(text []byte) int { return bytes.Count(text, []byte("\n")) }

var lineInError = regexp.MustCompile(`line (\d+): `)

func (d *Document) convert() (err error) {
	if d.JSON, err = yaml.YAMLToJSONStrict(d.text); err != nil {
		d.JSON, err = withoutRepeatedKeys(d.text)
	}
	if err == nil {
		err = nothingFollows(d.text)
	}
	if err == nil {
		return nil
	}
	// The parser counts from the start of the document, and people from the start of the file.
	before, message := d.Line-1, err.Error()
	if at := lineInError.FindStringSubmatchIndex(message); at != nil {
		within, _ := strconv.Atoi(message[at[2]:at[3]])
		d.Line = before + within
		err = errors.New(message[:at[2]] + strconv.Itoa(d.Line) + message[at[3]:])
	}
	d.JSON = nil
	return err
}

// nothingFollows refuses a stream of JSON objects whose first is good only as YAML. The parser would drop the others unseen.
func nothingFollows(text []byte) error {
	if !bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")) {
		return nil
	}
	decoder := yamlnode.NewDecoder(bytes.NewReader(text))
	if decoder.Decode(&yamlnode.Node{}) != nil || errors.Is(decoder.Decode(&yamlnode.Node{}), io.EOF) {
		return nil
	}
	_, err := jsontext.NewDecoder(bytes.NewReader(text), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)).ReadValue()
	if syntax, is := errors.AsType[*jsontext.SyntacticError](err); is {
		return fmt.Errorf("line %d: %w", 1+lines(text[:syntax.ByteOffset]), syntax.Err)
	}
	return errors.New("a JSON object follows another with no --- between them")
}

func withoutRepeatedKeys(document []byte) ([]byte, error) {
	var root yamlnode.Node
	if err := yamlnode.Unmarshal(document, &root); err != nil {
		return nil, err
	}
	if err := dropRepeats(&root); err != nil {
		return nil, err
	}
	cleaned, err := yamlnode.Marshal(&root)
	if err != nil {
		return nil, err
	}
	return yaml.YAMLToJSON(cleaned)
}

func dropRepeats(node *yamlnode.Node) error {
	for _, child := range node.Content {
		if err := dropRepeats(child); err != nil {
			return err
		}
	}
	if node.Kind != yamlnode.MappingNode {
		return nil
	}
	var kept []*yamlnode.Node
	valueAt := map[string]int{}
	for i := 0; i+1 < len(node.Content); i += 2 {
		key, value := node.Content[i], node.Content[i+1]
		at, repeated := valueAt[key.Value]
		if !repeated {
			kept = append(kept, key, value)
			valueAt[key.Value] = len(kept) - 1
			continue
		}
		var first, second any
		if err := errors.Join(kept[at].Decode(&first), value.Decode(&second)); err != nil {
			return err
		}
		if first == nil {
			kept[at] = value
		} else if second != nil && !reflect.DeepEqual(first, second) {
			return fmt.Errorf("line %d: key %q is given twice with different values", key.Line, key.Value)
		}
	}
	node.Content = kept
	return nil
}

// All returns every one of Documents.
func All(file io.Reader) ([][]byte, error) {
	var all [][]byte
	for document, err := range Documents(file) {
		if err != nil {
			return nil, err
		}
		all = append(all, bytes.Clone(document))
	}
	return all, nil
}
