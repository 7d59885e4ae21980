package record_test

import (
	"testing"

	. "github.com/onsi/gomega"
	corev1 "k8s.io/api/core/v1"

	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/record"
)

// version1 is what clusters hold. It must be read, whole, for ever.
const version1 = `{"version": 1, "namespace": "ns", "name": "a.v1", "uid": "u", "image": "example.com/a@sha256:0",
	"claims": [{"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "shipped"}}],
	"grants": [{"role": {"metadata": {"name": "r"}, "rules": [{"verbs": ["get"]}]},
		"bindings": [{"metadata": {"name": "r"}, "roleRef": {"apiGroup": "", "kind": "Role", "name": "r"}}]}]}`

func TestAStoredRecordOpensWholeAndAnUnknownFormatIsRefused(t *testing.T) {
	g := NewWithT(t)
	parsed, err := record.Parse(&corev1.ConfigMap{Data: map[string]string{"record.json": version1}})
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(naming.JSON(parsed)).To(MatchJSON(version1))
	_, err = record.Parse(&corev1.ConfigMap{Data: map[string]string{"record.json": `{"version": 2}`}})
	g.Expect(err).To(MatchError(ContainSubstring("has format 2")))
}
