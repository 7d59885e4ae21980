package ansible_test

import (
	"path/filepath"
	"testing"

	. "github.com/onsi/gomega"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/test/audit"
	. "davit.dev/davit/test/harness"
)

const makeConfigMap = `- k8s:
    definition: {apiVersion: v1, kind: ConfigMap, metadata: {name: "{{ me }}", namespace: "{{ target | default(here) }}"}, data: {key: right}}`

func TestDependentsAreRepairedInEachListedNamespace(test *testing.T) {
	o := newOperator(test, "", makeConfigMap)
	second, unlisted := o.Namespace(nil), o.Namespace(nil)
	o.grant(second, everything)
	o.env = append(o.env, "WATCH_NAMESPACE= "+o.NS+" ,,"+second)
	o.start()
	remote, ignored := o.widget("remote", "{}"), o.widget("ignored", "{}")
	remote.SetNamespace(second)
	ignored.SetNamespace(unlisted)
	o.Create(ignored, remote, o.widget("local", "{}"), o.widget("across", "{target: "+second+"}"))
	dependents := []*corev1.ConfigMap{o.configMap("local"), {ObjectMeta: o.In(second).Meta("remote")}, {ObjectMeta: o.In(second).Meta("across")}}
	repairs := func() {
		for _, dependent := range dependents {
			o.Returns(dependent)
			o.Edit(dependent, func() { dependent.Data["key"] = "wrong" })
			o.Until(dependent, func(g Gomega) { g.Expect(dependent.Data).To(HaveKeyWithValue("key", "right")) })
		}
	}
	repairs()
	o.Expect(dependents[2].OwnerReferences).To(BeEmpty())
	o.Expect(dependents[2].Annotations).To(Equal(map[string]string{
		"operator-sdk/primary-resource": o.NS + "/across", "operator-sdk/primary-resource-type": "Widget." + o.APIGroup(),
	}))

	o.stop()
	o.start()
	// Without this wait, the runs that follow every start would pass for repairs.
	o.logs(`(?s)(PLAY RECAP.*){3}`)
	repairs()

	o.Expect(conditions(Get(o.T, ignored))).To(BeEmpty())
	requests, _, err := audit.Read(filepath.Join(dir, "audit.log"), 0)
	o.Must(err)
	namespaces := map[string]bool{}
	for _, request := range requests {
		if request.User.Username == "system:serviceaccount:"+o.NS+":operator" && request.ObjectRef != nil {
			namespaces[request.ObjectRef.Namespace] = true
		}
	}
	o.Expect(namespaces).To(Equal(map[string]bool{o.NS: true, second: true}))
}

func TestARefusedWatchIsReportedAndTheOthersGoOn(test *testing.T) {
	o := newOperator(test, "", makeConfigMap)
	closed, half := o.Namespace(nil), o.Namespace(nil)
	o.grant(half, rbacv1.PolicyRule{APIGroups: []string{""}, Resources: []string{"configmaps"}, Verbs: []string{"get", "create"}})
	o.env = append(o.env, "WATCH_NAMESPACE="+closed+","+half+","+o.NS)
	o.start("--metrics-bind-address=" + o.freeAddress())
	o.add("near", "{}")
	o.add("far", "{target: "+half+"}")
	o.logs(`Cannot watch.*"resource":"widgets[^"]*","namespace":"` + closed + `".*forbidden`)
	o.logs(`Cannot watch.*"resource":"configmaps","namespace":"` + half + `".*forbidden`)
	o.Expect(o.metrics()).To(ContainSubstring(`ansible_operator_watch_failing{namespace="` + half + `",resource="configmaps"} 1`))
	o.Returns(o.configMap("near"))

	// No watch sees this deletion, so the one that starts later must make up for it.
	far := &corev1.ConfigMap{ObjectMeta: o.In(half).Meta("far")}
	o.Delete(far)
	o.grant(half, everything)
	o.Until(far)
	o.Expect(o.metrics()).To(ContainSubstring(`ansible_operator_watch_failing{namespace="` + half + `",resource="configmaps"} 0`))
}

func TestAllNamespacesAndClusterScopedObjects(test *testing.T) {
	o := newOperator(test, `watchClusterScopedResources: true
blacklist: [{version: v1, kind: Secret}]`, `- k8s:
    definition:
    - {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: "{{ target }}-{{ me }}"}}
    - {apiVersion: v1, kind: Event, metadata: {name: "{{ me }}", namespace: "{{ target }}"}, involvedObject: {namespace: "{{ target }}"}}
    - {apiVersion: v1, kind: Secret, metadata: {name: "{{ me }}", namespace: "{{ target }}"}}`)
	o.grant("", everything)
	o.env = append(o.env, "WATCH_NAMESPACE=")
	o.write("watches.yaml", o.read("watches.yaml")+"- {group: $GROUP, version: v1, kind: Global, playbook: play.yml}\n")
	o.start()
	widget := o.add("w", "{target: "+o.NS+"}")
	o.Returns(&rbacv1.ClusterRole{ObjectMeta: Named(o.NS + "-w")})
	o.hasRun(widget, 2)

	blacklisted := Get(o.T, &corev1.Secret{ObjectMeta: o.Meta("w")})
	o.Expect(blacklisted.OwnerReferences).To(HaveLen(1))
	o.Delete(blacklisted, &corev1.Event{ObjectMeta: o.Meta("w")})

	o.logs("Waiting for the API server to serve this kind")
	o.define("Global", extensionsv1.ClusterScoped)
	global := o.widget("g", "{target: "+o.NS+"}")
	global.SetKind("Global")
	global.SetNamespace("")
	o.Create(global)
	for _, dependent := range []client.Object{&corev1.Secret{ObjectMeta: o.Meta("g")}, &rbacv1.ClusterRole{ObjectMeta: Named(o.NS + "-g")}} {
		o.Returns(dependent)
		o.Expect(dependent.GetOwnerReferences()).To(ConsistOf(HaveField("UID", global.GetUID())))
	}
	o.Expect(o.Exists(blacklisted)).To(BeFalse())
}

func TestObjectsGetTheirOwnerHoweverTheyAreMade(test *testing.T) {
	o := newOperator(test, "", `- name: The namespace is only in the URL
  shell: >-
    echo '{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "raw"}}' |
    kubectl create --raw /api/v1/namespaces/{{ here }}/secrets -f - || kubectl get -n {{ here }} secret raw
- shell: kubectl get -n {{ here }} secret protobuf || kubectl create -n {{ here }} secret generic protobuf --from-literal a=b
- k8s:
    apply: true
    server_side_apply: {field_manager: play}
    definition: {apiVersion: v1, kind: Secret, metadata: {name: "{{ item }}", namespace: "{{ here }}", labels: {round: "r{{ round }}"}}}
  loop: [applied, foreign]
- k8s:
    force: true
    definition: {apiVersion: v1, kind: Secret, metadata: {name: replaced, namespace: "{{ here }}", labels: {round: "r{{ round }}"}}}`)
	secret := func(name string) *corev1.Secret { return &corev1.Secret{ObjectMeta: o.Meta(name)} }
	o.Create(secret("foreign"))
	o.start()
	widget := o.add("w", "{round: 1}")
	o.set(widget, int64(2), "spec", "round")
	last := secret("replaced")
	o.Until(last, func(g Gomega) { g.Expect(last.Labels).To(HaveKeyWithValue("round", "r2")) })

	owned := []client.Object{secret("raw"), secret("protobuf"), secret("applied"), last}
	for _, object := range owned {
		o.Expect(Get(o.T, object).GetOwnerReferences()).To(ConsistOf(And(HaveField("UID", widget.GetUID()), HaveField("Controller", BeNil()))), object.GetName())
	}
	o.Expect(Get(o.T, secret("foreign")).OwnerReferences).To(BeEmpty())
	o.Delete(widget)
	o.Gone(owned...)
}

func TestOwnershipCanBeTurnedOff(test *testing.T) {
	o := newOperator(test, "", makeConfigMap)
	o.start("--inject-owner-ref=false")
	o.add("w", "{}")
	o.Expect(Get(o.T, o.configMap("w")).OwnerReferences).To(BeEmpty())
}
