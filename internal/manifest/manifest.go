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
	"sync"

	"github.com/go-json-experiment/json/jsontext"
	yamlnode "go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	k8syaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"
)

// MaxDocumentBytes bounds one document, give or take what is read ahead.
const MaxDocumentBytes = 128 << 20

// Documents yields each non-empty document as JSON, valid until the next one is asked for.
// A repeated key is accepted when its values agree or only one is set; otherwise it is an error.
func Documents(file io.Reader) iter.Seq2[[]byte, error] {
	return func(yield func([]byte, error) bool) {
		text := &io.LimitedReader{R: transform.NewReader(file, unicode.BOMOverride(transform.Nop))}
		next := documents(text)
		for {
			text.N = MaxDocumentBytes
			document, err := next()
			if text.N <= 0 {
				err = fmt.Errorf("a document is over the limit of %d MiB", MaxDocumentBytes>>20)
			}
			if errors.Is(err, io.EOF) {
				return
			}
			if err == nil && bytes.Equal(document, []byte("null")) {
				continue
			}
			if !yield(document, err) || err != nil {
				return
			}
		}
	}
}

// documents reads JSON objects for as long as there are any, and the rest as YAML. A stream of JSON objects is
// no YAML, and the decoder of apimachinery, which reads both in this way, lets the last of two keys win unseen.
func documents(text io.Reader) func() ([]byte, error) {
	decoder := jsontext.NewDecoder(text, jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	rest := sync.OnceValue(func() func() ([]byte, error) {
		return yamlDocuments(io.MultiReader(bytes.NewReader(decoder.UnreadBuffer()), text))
	})
	inJSON := true
	return func() ([]byte, error) {
		if inJSON = inJSON && decoder.PeekKind() == '{'; inJSON {
			value, err := decoder.ReadValue()
			if inJSON = err == nil; inJSON && value.IsValid(jsontext.AllowInvalidUTF8(true)) {
				return value, nil
			} else if inJSON {
				return withoutRepeatedKeys(value)
			}
		}
		return rest()()
	}
}

func yamlDocuments(text io.Reader) func() ([]byte, error) {
	reader := k8syaml.NewYAMLReader(bufio.NewReader(text))
	return func() ([]byte, error) {
		document, err := reader.Read()
		if err != nil {
			return nil, err
		}
		if converted, err := yaml.YAMLToJSONStrict(document); err == nil {
			return converted, nil
		}
		return withoutRepeatedKeys(document)
	}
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
