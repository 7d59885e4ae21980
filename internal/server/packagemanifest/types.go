// Package packagemanifest serves the catalogs' packages as the aggregated API packages.operators.coreos.com.
package packagemanifest

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"davit.dev/davit/internal/catalog"
)

// GroupVersion is the API's.
var GroupVersion = schema.GroupVersion{Group: "packages.operators.coreos.com", Version: "v1"}

// PackageManifest is one package of one catalog.
type PackageManifest struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct{} `json:"spec"`
	Status            Status   `json:"status"`

	pkg *catalog.Package
}

// Status describes a package.
type Status struct {
	CatalogSource            string       `json:"catalogSource"`
	CatalogSourceDisplayName string       `json:"catalogSourceDisplayName"`
	CatalogSourcePublisher   string       `json:"catalogSourcePublisher"`
	CatalogSourceNamespace   string       `json:"catalogSourceNamespace"`
	Provider                 link         `json:"provider"`
	PackageName              string       `json:"packageName"`
	Deprecation              *deprecation `json:"deprecation,omitempty"`
	DefaultChannel           string       `json:"defaultChannel"`
	Channels                 stored       `json:"channels"`
}

// stored is JSON that is encoded once for each version of a catalog, and read from disk only for an answer that shows it.
type stored func() ([]byte, error)

func (s stored) MarshalJSON() ([]byte, error) { return s() }

type link struct {
	Name string `json:"name,omitempty"`
	URL  string `json:"url,omitempty"`
}

type deprecation struct {
	Message string `json:"message"`
}

// PackageManifestList is a list of them.
type PackageManifestList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []PackageManifest `json:"items"`
}

// DeepCopyObject shares the status, which nothing changes.
func (m *PackageManifest) DeepCopyObject() runtime.Object {
	copied := *m
	m.DeepCopyInto(&copied.ObjectMeta)
	return &copied
}

// DeepCopyObject implements runtime.Object.
func (l *PackageManifestList) DeepCopyObject() runtime.Object {
	copied := *l
	copied.Items = make([]PackageManifest, len(l.Items))
	for i := range l.Items {
		copied.Items[i] = *l.Items[i].DeepCopyObject().(*PackageManifest)
	}
	return &copied
}
