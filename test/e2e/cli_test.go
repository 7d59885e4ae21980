//go:build e2e

package e2e_test

import (
	"testing"

	. "github.com/onsi/gomega"

	"davit.dev/davit/samples"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/test/transcript"
)

func TestWhyQuotesWhatRealPodsSay(test *testing.T) {
	t := begin(test)
	t.Group(t.NS)
	for name, fault := range map[string]struct{ image, said string }{
		"absent":  {"registry.example/test/absent:1", "cannot pull image registry.example/test/absent:1\n    .*failed to pull"},
		"crashes": {samples.OperatorImage, "crashes: container main exited with code 1\n    .*usage: operator"},
	} {
		csv := NewCSV(name, "1.0.0", Deploys(name))
		csv.Namespace, Spec(csv).Template.Spec.Containers[0].Image = t.NS, fault.image
		t.Create(csv)
		t.Eventually(func() string { return transcript.Run(nil, "why", csv.Name, "-n", t.NS).Out }).Should(MatchRegexp(fault.said))
	}
}
