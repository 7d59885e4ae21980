package swap

import (
	"bytes"
	"encoding/base64"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/certs"
	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
)

// kinds are those of a recording, each before any that refers to its UIDs.
var kinds = []string{
	"Namespace.v1.", "CustomResourceDefinition.v1.apiextensions.k8s.io", "OperatorGroup.v1.operators.coreos.com", "ConfigMap.v1.", "Subscription.v1alpha1.operators.coreos.com",
	"InstallPlan.v1alpha1.operators.coreos.com", "ClusterServiceVersion.v1alpha1.operators.coreos.com", "OperatorCondition.v2.operators.coreos.com",
	"ServiceAccount.v1.", "Secret.v1.", "Service.v1.", "Deployment.v1.apps", "APIService.v1.apiregistration.k8s.io",
	"Role.v1.rbac.authorization.k8s.io", "RoleBinding.v1.rbac.authorization.k8s.io", "ClusterRole.v1.rbac.authorization.k8s.io", "ClusterRoleBinding.v1.rbac.authorization.k8s.io",
	"ValidatingWebhookConfiguration.v1.admissionregistration.k8s.io",
}

// placeholders pairs the parts of a certificate with what stands for them in a recording, which holds no key and never expires.
func placeholders(serving certs.Serving) [][2]string {
	encoded := base64.StdEncoding.EncodeToString
	return [][2]string{{encoded(serving.CA), "@CA@"}, {encoded(serving.Cert), "@CERT@"}, {encoded(serving.Key), "@KEY@"}, {certs.Hash(serving.CA), "@CAHASH@"}}
}

// Record lists, as lines of JSON, what the cluster holds of the Recorded namespaces' operators.
func Record(t *T) []byte {
	var lines bytes.Buffer
	for _, kind := range kinds {
		parsed, _ := schema.ParseKindArg(kind)
		list := &unstructured.UnstructuredList{}
		list.SetGroupVersionKind(*parsed)
		for _, object := range List(t, list).Items {
			if !recorded(&object) {
				continue
			}
			if kind := object.GetKind(); kind == "Service" {
				unstructured.RemoveNestedField(object.Object, "spec", "clusterIP")
				unstructured.RemoveNestedField(object.Object, "spec", "clusterIPs")
			} else if kind == "ConfigMap" {
				object.SetOwnerReferences(nil)
			}
			if object.GroupVersionKind().Group != "operators.coreos.com" {
				delete(object.Object, "status")
			}
			for _, field := range []string{"resourceVersion", "managedFields", "creationTimestamp", "generation"} {
				unstructured.RemoveNestedField(object.Object, "metadata", field)
			}
			lines.Write(append(naming.JSON(object.Object), '\n'))
		}
	}
	text := lines.String()
	for _, pair := range placeholders(certs.FromSecret(Get(t, &corev1.Secret{ObjectMeta: t.In(API).Meta(API + "-service-cert")}))) {
		text = strings.ReplaceAll(text, pair[0], pair[1])
	}
	return []byte(text)
}

func recorded(object *unstructured.Unstructured) bool {
	mentions := func(text string) bool {
		return slices.ContainsFunc(append(Recorded, Neighbour), func(name string) bool { return strings.Contains(text, name) })
	}
	switch namespace, origin := object.GetNamespace(), object.GetLabels()[naming.CopiedFrom]; {
	case object.GetKind() == "ConfigMap":
		return mentions(object.GetAnnotations()["olm.sourceImage"])
	case object.GetLabels()["kube-aggregator.kubernetes.io/automanaged"] != "":
		return false
	case object.Object["type"] == string(corev1.SecretTypeServiceAccountToken), object.GetKind() == "ServiceAccount" && object.GetName() == "default", origin != "" && !mentions(origin):
		return false
	case namespace == "" || namespace == "kube-system":
		return mentions(object.GetName()) || mentions(naming.OwnerOf(object).Namespace)
	default:
		return slices.Contains(Recorded, namespace)
	}
}

// Replay creates the objects of a recording as OLM would have written them, and returns them.
func Replay(t *T, recording []byte) (objects []*unstructured.Unstructured) {
	serving, err := certs.Issue(certs.Hosts(API+"-service", API), time.Now(), time.Now().Add(certs.Lifetime))
	t.Must(err)
	var renames []string
	for _, pair := range placeholders(serving) {
		renames = append(renames, pair[1], pair[0])
	}
	documents, err := manifest.All(bytes.NewReader(recording))
	t.Must(err)
	read := func(document []byte) *unstructured.Unstructured {
		object := &unstructured.Unstructured{}
		t.Must(object.UnmarshalJSON([]byte(strings.NewReplacer(renames...).Replace(string(document)))))
		return object
	}
	writer := client.WithFieldOwner(t.Client, "catalog")
	for _, document := range documents {
		object := read(document)
		recordedUID := object.GetUID()
		object.SetUID("")
		t.Must(writer.Create(t.Ctx, object))
		objects, renames = append(objects, object), append(renames, string(recordedUID), string(object.GetUID()))
	}
	// Statuses and namespaces' labels refer to objects that came later.
	for i, object := range objects {
		if final := read(documents[i]); final.Object["status"] != nil {
			t.EditStatus(object, func() { object.Object["status"] = final.Object["status"] })
		} else if object.GetKind() == "Namespace" {
			t.Edit(object, func() { object.SetLabels(final.GetLabels()) })
		}
	}
	return objects
}
