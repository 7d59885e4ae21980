package api_test

import (
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/settings"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/test/transcript"
)

// It runs alone, since other tests' commands would warn of its objects.
func TestAnUnrelatedBrokenCatalogAndUndecodableObjectsHarmNothingElse(test *testing.T) {
	t := alone(test)
	t.Group(t.NS)
	t.Create(NewSource(t.Meta("absent"), "registry.example/absent:1"))
	const endless, overLimit = `{limits: {cpu: "1e-999999999"}}`, "three digits in its exponent"
	odd := map[*unstructured.Unstructured]string{}
	for _, each := range []struct{ kind, name, spec, cause string }{
		{"CatalogSource", "no-poll", `{sourceType: grpc, updateStrategy: {}}`, "image and address unset"},
		{"CatalogSource", "quantity", `{sourceType: grpc, grpcPodConfig: {memoryTarget: "1e-999999999"}}`, overLimit},
		{"ClusterServiceVersion", "version", `{displayName: odd, version: one, install: {strategy: deployment}}`, "the csv cannot be read"},
		{"ClusterServiceVersion", "quantity", `{displayName: odd, install: {strategy: deployment, spec: {deployments: [
			{name: a, spec: {selector: {}, template: {spec: {containers: [{name: a, resources: ` + endless + `}]}}}}]}}}`, overLimit},
		{"Subscription", "quantity", `{name: a, source: a, sourceNamespace: a, config: {resources: ` + endless + `}}`, overLimit},
	} {
		object := t.FromYAML(`{apiVersion: ` + olm.SchemeGroupVersion.String() + `, kind: ` + each.kind + `, metadata: {name: ` + each.name + `}, spec: ` + each.spec + `}`)
		t.Create(object)
		odd[object] = each.cause
	}
	t.Catalog(t.Bundle(t.CSV("1.0.0")))
	subscription := t.Subscribe(t.NS)
	t.Ready(subscription, settings.Running, "is running")
	t.Annotate(subscription, settings.Patches, `[{deployment: app, containers: [{name: a, resources: `+endless+`}]}]`)
	t.Ready(subscription, settings.SettingInvalid, overLimit)
	for object, cause := range odd {
		says := HaveKeyWithValue("message", ContainSubstring(cause))
		if object.GetKind() == olm.SubscriptionKind {
			says = HaveKeyWithValue("conditions", ContainElement(And(HaveKeyWithValue("type", string(settings.Ready)), says)))
		}
		t.Until(object, func(g Gomega) { g.Expect(object.Object["status"]).To(says) })
	}

	davit := func(args ...string) transcript.Result {
		return transcript.Run(nil, append(args, "--kubeconfig", plane.Kubeconfig, "-n", t.NS)...)
	}
	t.Expect(davit("list").Out).To(ContainSubstring(t.NS))
	t.Expect(davit("doctor").Out).To(And(ContainSubstring("Subscription "+t.NS+"/quantity"), ContainSubstring("catalog "+t.NS+"/no-poll")))
	t.Expect(davit("uninstall", t.NS, "--delete-data", "--yes").Progress).To(ContainSubstring("may be another operator's too"))
	for object := range odd {
		t.Delete(object)
		t.Gone(object)
	}
}
