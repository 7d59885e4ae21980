package vars_test

import (
	"encoding/json"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"pgregory.net/rapid"

	"davit.dev/davit/internal/ansible/vars"
	"davit.dev/davit/internal/ansible/watches"
)

func TestSnakeCase(t *testing.T) {
	for key, want := range map[string]string{
		"": "", "replicaCount": "replica_count", "myJSONData": "my_json_data", "s3Bucket": "s3_bucket", "sha256ID": "sha256id", "x86v2": "x_86_v2",
		"aB": "ab", "useHTTPS": "use_http_s", "URL": "__url", "URLPath": "url_path", "podIPs": "pod_ips", "IPsAllowed": "_ips_allowed",
		"cluster_IP": "cluster__ip", "SKIP_ME": "_sk_ip__me", "a.io/part-of": "a.io/part_of", "Capital": "_capital", "größeInMetern": "größe_in_metern",
	} {
		NewWithT(t).Expect(vars.SnakeCase(key)).To(Equal(want), key)
	}
}

func TestSnakeCaseOnlyChangesCaseAndSeparators(t *testing.T) {
	bare := strings.NewReplacer("_", "", "-", "", " ", "")
	rapid.Check(t, func(t *rapid.T) {
		key := rapid.StringMatching(`([a-cA-C0-9_ ./é-]|IP|URL|HTTP|s){0,10}`).Draw(t, "key")
		NewWithT(t).Expect(bare.Replace(vars.SnakeCase(key))).To(Equal(bare.Replace(strings.ToLower(key))))
	})
}

func watch(markUnsafe bool) *watches.Watch {
	return &watches.Watch{GroupVersionKind: schema.GroupVersionKind{Group: "my-app.example.com", Kind: "Site"}, SnakeCaseParameters: true, MarkUnsafe: markUnsafe}
}

func resource(spec any) *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{"metadata": map[string]any{"name": "n", "namespace": "s"}, "spec": spec}}
}

func TestVariables(t *testing.T) {
	g := NewWithT(t)
	const spec = `{"topKey": [{"innerKey": "keptValue"}], "sameName": 1, "same_name": 2, "same-name": 3, "": 4, "ansibleOperatorMeta": 5}`
	var given any
	g.Expect(json.Unmarshal([]byte(spec), &given)).To(Succeed())
	variables, _, err := vars.For(watch(false), resource(given))
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(json.Marshal(variables)).To(MatchJSON(`{"top_key": [{"inner_key": "keptValue"}], "same_name": 2, "": 4,
		"ansible_operator_meta": {"name": "n", "namespace": "s"}, "_my_app_example_com_site_spec": ` + spec + `,
		"_my_app_example_com_site": {"metadata": {"name": "n", "namespace": "s"}, "spec": ` + spec + `}}`))

	variables, _, err = vars.For(watch(true), resource("not a map"))
	g.Expect(variables, err).To(HaveKeyWithValue("_my_app_example_com_site_spec", BeEmpty()))
}

func TestWhatAnsibleWouldMisreadIsRefused(t *testing.T) {
	var deep any
	for range 100 {
		deep = []any{deep}
	}
	for cause, value := range map[string]any{"64 levels": deep, "__ansible_vault": map[string]any{"__ansible_vault": "x"}, "--ansible-type": map[string]any{"--ansible-type": "x"}} {
		_, _, err := vars.For(watch(true), resource(map[string]any{"key": value}))
		NewWithT(t).Expect(err).To(MatchError(ContainSubstring(cause)))
	}
}

func TestNoTextOfASpecReachesAnsibleUnmarked(t *testing.T) {
	keys := rapid.SampledFrom([]string{"a", "bC", "ansible_user", "ansibleHost", "ansible-become", "ansible python interpreter"})
	var value *rapid.Generator[any]
	inner := rapid.Deferred(func() *rapid.Generator[any] { return value })
	value = rapid.OneOf(rapid.Just[any]("{{ x }}"), rapid.Just[any](true), rapid.Just[any](nil), rapid.SliceOfN(inner, 0, 2).AsAny(), rapid.MapOfN(keys, inner, 0, 2).AsAny())
	rapid.Check(t, func(t *rapid.T) {
		g := NewWithT(t)
		variables, _, err := vars.For(watch(true), resource(rapid.MapOf(keys, value).Draw(t, "spec")))
		g.Expect(err).NotTo(HaveOccurred())
		delete(variables, "ansible_operator_meta")
		g.Expect(variables).NotTo(HaveKey(HavePrefix("ansible_")))
		text, err := json.Marshal(variables)
		g.Expect(strings.ReplaceAll(string(text), `{"__ansible_unsafe":"{{ x }}"}`, ""), err).NotTo(ContainSubstring("{{"))
	})
}
