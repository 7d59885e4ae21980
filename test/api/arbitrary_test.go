package api_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	. "github.com/onsi/gomega"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/deploy"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/settings"
	"davit.dev/davit/test/transcript"
)

var (
	arbitraryCount = flag.Int("arbitrary", 15, "how many arbitrary objects of each kind to store")
	arbitrarySeed  = flag.Uint64("arbitrary-seed", 1, "what decides their content")
)

// arbitrary makes values that a schema accepts. Its words are few, so that objects often name each other.
type arbitrary struct {
	*rand.Rand
	words []string
}

// meaningful are the values without which a field would end every pass early.
var meaningful = map[string][]string{
	"strategy": {"deployment"}, "version": {"1.0.0", "v1"}, "sourceType": {"grpc", "configmap"}, "interval": {"1h"}, "packageServerSyncInterval": {"1h"},
	"phase": {"Installing", "Pending", "Succeeded", "Replacing", "Failed"}, "type": {"OwnNamespace"}, "status": {"True", "Unknown"},
	"kind": {"ClusterServiceVersion", "Role", "Secret"}, "manifest": {"{}", "null", `{"kind": "Role"}`},
	// Nothing is to be dialled.
	"address": {""}, "image": {""}, "path": {""},
}

func pick[T any](a arbitrary, among ...T) T { return among[a.IntN(len(among))] }

func (a arbitrary) value(field string, schema extensionsv1.JSONSchemaProps) any {
	switch {
	case len(schema.Enum) > 0:
		return json.RawMessage(pick(a, schema.Enum...).Raw)
	case schema.XIntOrString, schema.Type == "integer":
		return pick(a, 0, 1, 443)
	case schema.Type == "boolean":
		return a.IntN(4) > 0
	case schema.Type == "array":
		items := make([]any, a.IntN(3))
		for i := range items {
			items[i] = a.value(field, *schema.Items.Schema)
		}
		return items
	case schema.Type == "object":
		return a.object(schema)
	case schema.Format == "date-time":
		return "2020-01-01T00:00:00Z"
	case schema.Format == "byte":
		return ""
	case meaningful[field] != nil:
		return pick(a, meaningful[field]...)
	}
	return pick(a, a.words...)
}

func (a arbitrary) object(schema extensionsv1.JSONSchemaProps) map[string]any {
	object := map[string]any{}
	for _, field := range slices.Sorted(maps.Keys(schema.Properties)) {
		if slices.Contains(schema.Required, field) || a.IntN(len(schema.Properties)+8) < 6 {
			object[field] = a.value(field, schema.Properties[field])
		}
	}
	return object
}

// A panic in a watch's handler would end the process, and TestMain fails on one in a pass.
func TestWhateverTheCRDsAcceptHarmsNothingElse(test *testing.T) {
	t := alone(test)
	odd := t.In(t.Namespace(nil))
	odd.Group(odd.NS)
	a := arbitrary{rand.New(rand.NewPCG(*arbitrarySeed, 0)), []string{"", "o0", "o1", "o2", "A b/c", "as.odd.example", odd.NS}}
	var stored []client.Object
	for i := range *arbitraryCount {
		for _, crd := range deploy.CRDs() {
			version := crd.Spec.Versions[slices.IndexFunc(crd.Spec.Versions, func(v extensionsv1.CustomResourceDefinitionVersion) bool { return v.Storage })]
			parts := version.Schema.OpenAPIV3Schema.Properties
			object := &unstructured.Unstructured{Object: map[string]any{
				"apiVersion": crd.Spec.Group + "/" + version.Name, "kind": crd.Spec.Names.Kind,
				"metadata": map[string]any{"name": fmt.Sprint("o", i), "namespace": odd.NS}, "spec": a.object(parts["spec"]),
			}}
			if object.GetKind() == naming.GroupKind { // A second would stop all work in the namespace.
				object.SetNamespace(t.Namespace(nil))
			}
			status := client.RawPatch(types.MergePatchType, naming.JSON(map[string]any{"status": a.object(parts["status"])}))
			err := t.Client.Create(t.Ctx, object)
			if err == nil {
				stored = append(stored, object)
				err = t.Client.Status().Patch(t.Ctx, object, status)
			}
			if !apierrors.IsInvalid(err) && !kube.Raced(err) { // Davit makes and deletes OperatorConditions too.
				t.Must(err)
			}
		}
	}
	t.Expect(len(stored)).To(BeNumerically(">", *arbitraryCount*len(deploy.CRDs())*2/3))

	t.Group(t.NS)
	t.Catalog(t.Bundle(t.CSV("1.0.0")))
	t.Ready(t.Subscribe(t.NS), settings.Running, "")
	for _, command := range []string{"list", "doctor"} {
		result := transcript.Run(nil, command, "--kubeconfig", plane.Kubeconfig, "-n", odd.NS)
		t.Expect(result.Out).To(ContainSubstring("o1"), result.Progress)
	}
	for _, object := range stored {
		t.Must(client.IgnoreNotFound(t.Client.Delete(t.Ctx, object)))
	}
	t.Gone(stored...)
}
