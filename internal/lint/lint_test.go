package lint_test

import (
	"fmt"
	"strings"
	"testing"
	"testing/fstest"

	. "github.com/onsi/gomega"

	"davit.dev/davit/internal/lint"
)

// chain is a catalog in which each package needs the next, and the last needs the named one.
func chain(depth int, last string) string {
	var text strings.Builder
	for i := range depth {
		needs := fmt.Sprint("p", i+1)
		if i == depth-1 {
			needs = last
		}
		fmt.Fprintf(&text, `---
{schema: olm.package, name: p%d, defaultChannel: c}
---
{schema: olm.channel, package: p%[1]d, name: c, entries: [{name: p%[1]d.v1}]}
---
{schema: olm.bundle, package: p%[1]d, name: p%[1]d.v1, image: example.com/a, properties: [
  {type: olm.package, value: {packageName: p%[1]d, version: 1.0.0}}, {type: olm.package.required, value: {packageName: %s, versionRange: ">0.0.0"}}]}
`, i, needs)
	}
	return text.String()
}

func catalog(text string) fstest.MapFS { return fstest.MapFS{"catalog.yaml": {Data: []byte(text)}} }

func TestEachHeadOfABrokenChainIsNamedAndNoneOfAWholeOne(t *testing.T) {
	g := NewWithT(t)
	g.Expect(lint.Files(catalog(chain(20, "p19")))).To(BeEmpty())
	g.Expect(lint.Files(catalog(chain(20, "absent")))).To(And(HaveLen(20), HaveEach(HaveField("Message", ContainSubstring("cannot be installed")))))
}

func BenchmarkChain(b *testing.B) {
	for _, depth := range []int{100, 400} {
		b.Run(fmt.Sprint(depth), func(b *testing.B) {
			for files := catalog(chain(depth, fmt.Sprint("p", depth-1))); b.Loop(); {
				NewWithT(b).Expect(lint.Files(files)).To(BeEmpty())
			}
		})
	}
}

func FuzzFiles(f *testing.F) {
	f.Add(chain(2, "absent"), false)
	f.Add(`{apiVersion: operators.coreos.com/v1alpha1, kind: ClusterServiceVersion, metadata: {name: a}, spec: {version: 1.0.0,
  installModes: [{type: OwnNamespace, supported: true}], customresourcedefinitions: {owned: [{name: as.g.io, version: v1, kind: A}]},
  webhookdefinitions: [{type: ValidatingAdmissionWebhook, generateName: a, deploymentName: a}],
  install: {strategy: deployment, spec: {deployments: [{name: a, spec: {selector: {}}}], permissions: [{serviceAccountName: a, rules: [{verbs: [get]}]}]}}}}
---
{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: as.g.io}, spec: {group: g.io, names: {kind: A, plural: as},
  scope: Namespaced, versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]}}`, true)
	f.Fuzz(func(t *testing.T, text string, bundle bool) {
		files := catalog(text)
		if bundle {
			files = fstest.MapFS{"manifests/all.yaml": {Data: []byte(text)}}
		}
		findings, _ := lint.Files(files)
		for _, finding := range findings {
			if finding.Message == "" || finding.Line < 0 {
				t.Fatalf("%+v leads nowhere", finding)
			}
		}
	})
}
