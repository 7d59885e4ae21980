package manifest_test

import (
	"bytes"
	"encoding/json"
	"strconv"
	"strings"
	"testing"
	"testing/fstest"

	. "github.com/onsi/gomega"
	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	"davit.dev/davit/internal/manifest"
)

func TestAFileAsPeopleSaveItReadsLikeACleanOne(t *testing.T) {
	const clean = "a: 1\nb: {c: yes}\n---\nd: |\n  x\n  y\n"
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	for name, text := range map[string]string{
		"clean":            clean,
		"CRLF":             strings.ReplaceAll(clean, "\n", "\r\n"),
		"BOM":              "\uFEFF" + clean,
		"UTF-16":           utf16,
		"empty documents":  "# note\n---\n---\n" + clean + "--- # last\n# nothing\n",
		"equal repeats":    "a: 1\n" + clean,
		"empty repeats":    "b:\na: 1\nb: {c: yes}\nb:\n---\nd: \"x\\ny\\n\"",
		"no last line end": strings.TrimSuffix(clean, "\n"),
		"long lines":       "#" + strings.Repeat("-", 10_000) + "\n" + clean + "---",
		"merge key":        "<<: {a: 2}\n" + clean,
		"JSON":             "\uFEFF{\"a\": 1, \"b\": {\"c\": true}}\r\n{\"d\": \"x\\ny\\n\"}",
		"JSON repeats":     `{"a": 1, "a": 1, "b": {"c": true}} {"d": "x\ny\n"}`,
		"flow YAML":        "{a: 1, b: {c: true}}\n---\n{d: \"x\\ny\\n\"}",
		"JSON documents":   "{\"a\": 1, \"b\": {\"c\": true}}\n---\n{\"d\": \"x\\ny\\n\"}\n# note\n",
	} {
		t.Run(name, func(t *testing.T) {
			NewWithT(t).Expect(manifest.All(strings.NewReader(text))).To(HaveExactElements(MatchJSON(`{"a": 1, "b": {"c": true}}`), MatchJSON(`{"d": "x\ny\n"}`)))
		})
	}
}

func TestAnAmbiguousOrExplosiveFileIsRefused(t *testing.T) {
	laughs := "a0: &a0 [x, x, x, x, x, x, x, x, x]\n"
	for i := byte('1'); i <= '9'; i++ {
		laughs += "a" + string(i) + ": &a" + string(i) + " [" + strings.Repeat("*a"+string(i-1)+", ", 9) + "]\n"
	}
	for cause, text := range map[string]string{
		`line 2: key "a" is given twice with different values`: "a: 1\na: 2\n",
		`key "b" is given twice`:                               `{"a": {"b": 1, "b": 2}}`,
		`line 5: key "a" is given twice`:                       "b: 1\n---\n# note\na: 1\na: 2\n",
		"line 3: invalid character '}'":                        "{\"a\": 1}\n{\"b\":\n 2,}\n{\"c\": 3}\n",
		"line 2: only a comment may follow":                    "a: 1\n--- b: 2\n",
		"excessive aliasing":                                   laughs,
		"exceeded max depth":                                   strings.Repeat("[", 20_000),
	} {
		_, err := manifest.All(bytes.NewBufferString(text))
		NewWithT(t).Expect(err).To(MatchError(ContainSubstring(cause)))
	}
}

func TestEachDocumentAndFieldIsFoundOnItsLine(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var text string
		var want []int
		inJSON := rapid.Bool().Draw(t, "JSON first")
		for i := range rapid.IntRange(1, 6).Draw(t, "documents") {
			if inJSON = inJSON && rapid.IntRange(0, 3).Draw(t, "stays JSON") > 0; inJSON {
				text += rapid.SampledFrom([]string{"", " ", "\n", "\n\n"}).Draw(t, "gap") + "{\"a\": 1,\n\"list\": [0,\n"
			} else {
				text += "\n---\n" + rapid.SampledFrom([]string{"", "---\n", "# note\n", "\n--- # empty\n\n"}).Draw(t, "gap") + "a: |\n  x\nlist:\n- 0\n- "
			}
			want = append(want, 1+strings.Count(text, "\n"))
			text += strconv.Itoa(i) + map[bool]string{true: "]}"}[inJSON]
		}
		if rapid.Bool().Draw(t, "as Windows saves it") {
			text = "\uFEFF" + strings.ReplaceAll(text, "\n", "\r\n")
		}
		var faults []*manifest.Fault
		for document, err := range manifest.Located(strings.NewReader(text)) {
			if err != nil {
				t.Fatal(err)
			}
			faults = append(faults, &manifest.Fault{Place: manifest.Place{File: "f", Line: document.Line}, Field: "list.1.absent"})
		}
		manifest.Pinpoint(fstest.MapFS{"f": {Data: []byte(text)}}, faults)
		NewWithT(t).Expect(faults).To(HaveLen(len(want)))
		for i, fault := range faults {
			NewWithT(t).Expect(fault.Line).To(Equal(want[i]), text)
		}
	})
}

func FuzzDocuments(f *testing.F) {
	for _, seed := range []string{"a: 1\na: 1\n---\nb: &x [1]\nc: *x", `{"a": 1, "a": null} {"b": 2}`, "\uFEFF{a: 1}\r\n---\r\n"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		documents, _ := manifest.All(strings.NewReader(text))
		for _, document := range documents {
			if !json.Valid(document) {
				t.Fatalf("%q is no JSON", document)
			}
		}
	})
}
