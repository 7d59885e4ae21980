package cli_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/registry"
	. "github.com/onsi/gomega"
	"sigs.k8s.io/yaml"

	"davit.dev/davit/internal/cli"
	"davit.dev/davit/test/corpus"
	"davit.dev/davit/test/transcript"
	"davit.dev/davit/tools/publish"
)

const (
	sampleCatalog = "../../samples/catalog"
	catalogImage  = "registry.example/samples/catalog:latest"
)

// begin gives a test a registry with the samples, which mirrors every other.
func begin(t *testing.T) *transcript.Transcript {
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	t.Cleanup(server.Close)
	host, cache := server.Listener.Addr().String(), t.TempDir()
	bundles, err := publish.Samples("phrasebook/1.0.0", "greeter/1.0.0", "greeter/1.1.0", "greeter/2.0.0")
	NewWithT(t).Expect(publish.Registry(host).Catalog(t.Context(), catalogImage, bundles...), err).To(Succeed())
	s := transcript.Begin(t, sampleCatalog, "samples/catalog")
	s.Flags = func([]string) []string {
		return []string{"--mirror=*=" + host, "--plain-http=" + host, "--cache-dir=" + cache}
	}
	return s
}

func TestSearchAndShow(t *testing.T) {
	s := begin(t)
	s.Run("search --catalog " + sampleCatalog)
	s.Run("search PHRASEBOOK checks -o json --catalog " + catalogImage)
	s.Run("search nothing --catalog " + sampleCatalog)
	s.Run("search --catalog no/such-directory")
	s.Run("show greeter --catalog " + sampleCatalog)
	s.Run("show greeter@~1.0 -o yaml --catalog " + sampleCatalog)
	s.Run("show greeter@9 --catalog " + sampleCatalog)
	s.Run("show greeter@newest --catalog " + sampleCatalog)
	s.Run("show knot --catalog testdata/tangled")
}

func TestPlan(t *testing.T) {
	s := begin(t)
	s.Run("plan greeter@1.x --catalog " + catalogImage)
	s.Run("plan greeter --catalog " + sampleCatalog + "/greeter.yaml")
	s.Run("plan greeter --catalog " + sampleCatalog + "/greeter.yaml --catalog " + sampleCatalog + "/phrasebook.yaml")
	s.Run("plan knot --catalog testdata/tangled --kube-version 1.30")
	var planned []struct{ Objects []map[string]any }
	g := NewWithT(t)
	g.Expect(json.Unmarshal([]byte(s.Quietly("plan phrasebook -n demo -o json --catalog "+sampleCatalog).Out), &planned)).To(Succeed())
	g.Expect(planned[0].Objects).To(ContainElement(And(HaveKeyWithValue("kind", "Deployment"), HaveKeyWithValue("metadata", HaveKeyWithValue("namespace", "demo")))))
}

func TestGraph(t *testing.T) {
	s := begin(t)
	s.Run("graph knot --catalog testdata/tangled")
	s.Run("graph knot --catalog testdata/tangled -o mermaid")
	s.Run("graph knot --catalog testdata/tangled --channel absent")
	s.Run("graph knot")
}

func TestLint(t *testing.T) {
	s := begin(t)
	s.Run("lint testdata/faulty-catalog")
	s.Run("lint testdata/faulty-bundle")
	s.Run("lint " + sampleCatalog + " ../../samples/bundles/greeter/2.0.0 " + catalogImage + " registry.example/samples/greeter-bundle:1.0.0")
	s.Run("lint -o json " + sampleCatalog + "/greeter.yaml")
}

func TestLintFindsTheSameLinesInFilesAsWindowsSavesThem(t *testing.T) {
	g := NewWithT(t)
	for _, clean := range []string{"testdata/faulty-catalog", "testdata/faulty-bundle"} {
		saved := t.TempDir()
		g.Expect(os.CopyFS(saved, os.DirFS(clean))).To(Succeed())
		g.Expect(filepath.WalkDir(saved, func(path string, _ fs.DirEntry, _ error) error {
			if text, err := os.ReadFile(path); err == nil {
				return os.WriteFile(path, []byte("\uFEFF"+strings.ReplaceAll(string(text), "\n", "\r\n")), 0o600)
			}
			return nil
		})).To(Succeed())
		g.Expect(strings.ReplaceAll(transcript.Run(nil, "lint", saved).Out, saved, clean)).To(Equal(transcript.Run(nil, "lint", clean).Out))
	}
}

func TestLintReadsAPipe(t *testing.T) {
	g := NewWithT(t)
	text, err := os.ReadFile("testdata/faulty-catalog/till.json")
	pipe, writer, pipeErr := os.Pipe()
	g.Expect(errors.Join(err, pipeErr)).To(Succeed())
	defer pipe.Close()
	_, err = writer.Write(text)
	g.Expect(errors.Join(err, writer.Close())).To(Succeed())
	path, file := fmt.Sprint("/dev/fd/", pipe.Fd()), "testdata/faulty-catalog/till.json"
	g.Expect(strings.ReplaceAll(transcript.Run(nil, "lint", path).Out, path, file)).To(And(Not(BeEmpty()), Equal(transcript.Run(nil, "lint", file).Out)))
}

func TestACatalogsTextStaysTextInEveryFormat(t *testing.T) {
	g := NewWithT(t)
	for _, format := range []string{"", "json", "yaml"} {
		out := transcript.Run(nil, "show", "knot", "--rights=false", "--catalog", "testdata/tangled", "-o", format).Out
		g.Expect(out).NotTo(MatchRegexp(`[\x{0}-\x{9}\x{b}-\x{1f}\x{7f}-\x{9f}]`))
		if format != "" {
			var shown struct{ Channels []struct{ Name string } }
			g.Expect(yaml.Unmarshal([]byte(out), &shown)).To(Succeed())
			g.Expect(shown.Channels[1].Name).To(HaveSuffix("\x1b[2J\u009b\u202e"))
		}
	}
}

func TestEveryCommandHasAnExampleAndRefusesWrongUsage(t *testing.T) {
	g := NewWithT(t)
	listed := strings.Split(transcript.Run(nil, "__complete", "").Out, "\n")
	g.Expect(len(listed)).To(BeNumerically(">", 20))
	for _, line := range listed {
		if name, _, is := strings.Cut(line, "\t"); is && !slices.Contains([]string{"help", "completion"}, name) {
			g.Expect(transcript.Run(nil, name, "--help").Out).To(ContainSubstring("Examples:\n  davit " + name))
			g.Expect(transcript.Run(nil, name, "--no-such-flag").Code).To(Equal(2))
		}
	}
	g.Expect(transcript.Run(nil, "instal").Progress).To(ContainSubstring("Did you mean this?\n install"))
	g.Expect(transcript.Run(nil, "list", "-o", "wide").Code).To(Equal(2))
	g.Expect(transcript.Run(nil, "list", "--kubeconfig", "testdata/absent").Code).To(Equal(1))
}

func TestItRunsAndCompletesAsAPlugInOfKubectl(t *testing.T) {
	as := func(args ...string) string {
		var out strings.Builder
		cli.Run(t.Context(), args, nil, &out, io.Discard)
		return out.String()
	}
	g := NewWithT(t)
	g.Expect(as("/bin/kubectl-davit", "why", "--help")).To(ContainSubstring("kubectl davit why OPERATOR"))
	g.Expect(as("/bin/kubectl_complete-davit", "show", "--catalog", sampleCatalog, "gr")).To(HavePrefix("greeter\n:"))
}

func TestManifestsPassesItsFlagsOnToServe(t *testing.T) {
	NewWithT(t).Expect(transcript.Run(nil, "manifests", "--mirror", "*=m.example", "--plain-http", "m.example").Out).To(
		And(ContainSubstring(`"--mirror=*=m.example"`), ContainSubstring(`"--plain-http=m.example"`)))
}

func TestLintOfRealCatalogsAndBundlesFindsOnlyTheirKnownErrors(t *testing.T) {
	g := NewWithT(t)
	bundles := corpus.Unpack(t, "bundles", "eventing-kogito", "ack-s3-controller")
	dirs, err := filepath.Glob(bundles + "/*/*")
	g.Expect(dirs, err).NotTo(BeEmpty())
	catalogs := corpus.Unpack(t, "catalogs", "odf", "rhtas-v4.15")
	var found []struct {
		File, Severity string
		Line           int
	}
	result := transcript.Run(nil, append([]string{"lint", "-o", "json", catalogs + "/odf", catalogs + "/rhtas-v4.15"}, dirs...)...)
	g.Expect(json.Unmarshal([]byte(result.Out), &found)).To(Succeed())
	at := func(file string, line int) OmegaMatcher {
		return And(HaveField("File", HaveSuffix(file)), HaveField("Line", line))
	}
	g.Expect(found).To(ConsistOf(at("odf/index.yaml", 10), at("1.1.0/metadata/dependencies.yaml", 22), at("1.2.0/metadata/dependencies.yaml", 22)))
}

func BenchmarkOnTheLargestCatalog(b *testing.B) {
	dir := corpus.Unpack(b, "catalogs", "community-v4.20") + "/community-v4.20"
	for _, args := range [][]string{{"lint"}, {"search"}, {"show", "project-quay", "--rights=false"}, {"graph", "project-quay"}} {
		b.Run(args[0], func(b *testing.B) {
			for b.Loop() {
				if result := transcript.Run(nil, append(args, "--catalog", dir)...); result.Code != 0 {
					b.Fatal(result.Progress)
				}
			}
		})
	}
}
