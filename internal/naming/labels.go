package naming

import (
	"maps"
	"slices"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
)

// Labels, annotations and the finalizer that OLM defined.
const (
	Managed         = "olm.managed"
	OwnerName       = "olm.owner"
	OwnerNamespace  = "olm.owner.namespace"
	OwnerKind       = "olm.owner.kind"
	CopiedFrom      = v1alpha1.CopiedLabelKey
	DeploymentHash  = "olm.deployment-spec-hash"
	PermissionsHash = "olm.permissions.hash"
	WebhookName     = "olm.webhook-description-generate-name"
	WebhookHash     = "olm.webhook-description-hash"
	CAHash          = "olmcahash"
	Properties      = "operatorframework.io/properties"
	CatalogLabel    = "olm.catalogSource"
	GeneratedBy     = "olm.generated-by"
	ComponentPrefix = "operators.coreos.com/"
	AlongsidePrefix = "operatorframework.io/installed-alongside-"
	CSVFinalizer    = "operators.coreos.com/csv-cleanup"
)

// GivenUpFor labels a CSV that a plan has replaced without waiting for it to be healthy. Its value is the LabelValue of its successor.
const GivenUpFor = "davit.dev/given-up-for"

// Scoped labels a namespace, as "true", while its one OperatorGroup names a service account.
// The admission policy on Subscriptions reads it.
const Scoped = "davit.dev/scoped"

// Kinds that can stand in owner labels.
const (
	CSVKind   = v1alpha1.ClusterServiceVersionKind
	GroupKind = "OperatorGroup"
)

// Owner identifies a CSV or an OperatorGroup as labels do, so Name is a LabelValue.
type Owner struct{ Kind, Namespace, Name string }

// NewOwner identifies the object of that kind, namespace and name.
func NewOwner(kind, namespace, name string) Owner {
	return Owner{Kind: kind, Namespace: namespace, Name: LabelValue(name)}
}

// CSVOwner identifies a CSV.
func CSVOwner(csv metav1.Object) Owner {
	return NewOwner(CSVKind, csv.GetNamespace(), csv.GetName())
}

// OwnerOf reads an object's owner labels.
func OwnerOf(object metav1.Object) Owner {
	labels := object.GetLabels()
	return Owner{Kind: labels[OwnerKind], Namespace: labels[OwnerNamespace], Name: labels[OwnerName]}
}

// OwnersOf lists the owner in an object's labels and the CSVs among its owner references.
func OwnersOf(object metav1.Object) []Owner {
	var owners []Owner
	if owner := OwnerOf(object); owner.Kind != "" && owner.Name != "" {
		owners = append(owners, owner)
	}
	for _, ref := range object.GetOwnerReferences() {
		owner := NewOwner(ref.Kind, object.GetNamespace(), ref.Name)
		if ref.Kind == CSVKind && !slices.Contains(owners, owner) {
			owners = append(owners, owner)
		}
	}
	return owners
}

func (o Owner) String() string { return o.Kind + "/" + o.Namespace + "/" + o.Name }

// Labels are the owner labels and olm.managed.
func (o Owner) Labels() map[string]string {
	return map[string]string{Managed: "true", OwnerName: o.Name, OwnerNamespace: o.Namespace, OwnerKind: o.Kind}
}

// Reference is an owner reference that neither controls nor blocks deletion.
func Reference(apiVersion, kind string, owner metav1.Object) metav1.OwnerReference {
	return metav1.OwnerReference{
		APIVersion: apiVersion, Kind: kind, Name: owner.GetName(), UID: owner.GetUID(),
		Controller: new(false), BlockOwnerDeletion: new(false),
	}
}

// CSVReference is a Reference to a CSV.
func CSVReference(csv metav1.Object) metav1.OwnerReference {
	return Reference(v1alpha1.ClusterServiceVersionAPIVersion, CSVKind, csv)
}

// References reports whether object has an owner reference to that UID.
func References(object metav1.Object, owner types.UID) bool {
	return slices.ContainsFunc(object.GetOwnerReferences(), func(ref metav1.OwnerReference) bool { return ref.UID == owner })
}

// ComponentLabel is the key of the label that makes an object part of the named Operator.
func ComponentLabel(operator string) string {
	if len(operator) > validation.LabelValueMaxLength {
		operator = strings.TrimRight(operator[:validation.LabelValueMaxLength], "._-")
	}
	return ComponentPrefix + operator
}

// PackageLabels hold the component label of a package that is subscribed to in a namespace, unless no label can name it.
func PackageLabels(pkg, namespace string) map[string]string {
	key := ComponentLabel(pkg + "." + namespace)
	if len(validation.IsQualifiedName(key)) > 0 {
		return nil
	}
	return map[string]string{key: ""}
}

// ComponentLabels are those of an object's labels that make it part of an Operator.
func ComponentLabels(object metav1.Object) map[string]string {
	var found map[string]string
	for key := range object.GetLabels() {
		if !strings.HasPrefix(key, ComponentPrefix) {
			continue
		}
		if found == nil {
			found = map[string]string{}
		}
		found[key] = ""
	}
	return found
}

// Alongside is the annotation that marks a CRD as installed with a CSV.
func Alongside(namespace, csv string) map[string]string {
	value := namespace + "/" + csv
	return map[string]string{AlongsidePrefix + FNV(value): value}
}

// InstalledAlongside lists the CSVs that a CRD was installed with, by annotation key.
func InstalledAlongside(crd metav1.Object) map[string]types.NamespacedName {
	found := map[string]types.NamespacedName{}
	for key, value := range crd.GetAnnotations() {
		if namespace, name, ok := strings.Cut(value, "/"); ok && strings.HasPrefix(key, AlongsidePrefix) {
			found[key] = types.NamespacedName{Namespace: namespace, Name: name}
		}
	}
	return found
}

// Merge returns a new map in which later layers win, or nil if all are empty.
func Merge(layers ...map[string]string) map[string]string {
	merged := map[string]string{}
	for _, layer := range layers {
		maps.Copy(merged, layer)
	}
	if len(merged) == 0 {
		return nil
	}
	return merged
}

// Contains reports whether every pair of part is in whole.
func Contains(whole, part map[string]string) bool {
	for key, want := range part {
		if got, ok := whole[key]; !ok || got != want {
			return false
		}
	}
	return true
}

// Unreadable annotates, in memory alone, a custom resource that does not fit its Go type. Its value is the cause.
// No stored object can have this key.
const Unreadable = "unreadable by Davit"
