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
	"operatorVersion": "1.0.0", "properties": [{"type": "olm.label", "value": {"label": "l"}}], "content": ["davit-objects-1"], "healthy": true, "adopted": true, "unvouched": true,
	"lastHealthy": {"name": "a.v0", "operatorVersion": "0.1.0", "content": ["davit-objects-0"], "failed": [{"name": "a.v0.9", "version": "0.9.0"}]},
	"objects": [{"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "ns", "name": "metrics"}}],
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
