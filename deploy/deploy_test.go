package deploy_test

import (
	"os"
	"path/filepath"
	"testing"

	. "github.com/onsi/gomega"

	"davit.dev/davit/deploy"
)

func TestAChartNamesItsImageAndOverwritesNoOther(t *testing.T) {
	g := NewWithT(t)
	dir := filepath.Join(t.TempDir(), "chart")
	g.Expect(deploy.WriteChart(dir, "registry.example/davit:1.2.3")).To(Succeed())
	g.Expect(deploy.WriteChart(dir, "registry.example/davit:2.0.0")).To(MatchError(os.ErrExist))

	// "make release" reads this line.
	g.Expect(os.ReadFile(filepath.Join(dir, "Chart.yaml"))).To(ContainSubstring("\n  image: \"registry.example/davit:1.2.3\"\n"))
	g.Expect(os.ReadFile(filepath.Join(dir, "crds", "crds.yaml"))).To(ContainSubstring("name: subscriptions.operators.coreos.com"))
}
