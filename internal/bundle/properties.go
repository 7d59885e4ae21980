package bundle

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/naming"
)

// Property types.
const (
	TypePackage         = "olm.package"
	TypePackageRequired = "olm.package.required"
	TypeAPI             = "olm.gvk"
	TypeAPIRequired     = "olm.gvk.required"
	TypeLabel           = "olm.label"
	TypeLabelRequired   = "olm.label.required"
	TypeConstraint      = "olm.constraint"
	TypeDeprecated      = "olm.deprecated"
	TypeObject          = "olm.bundle.object"
	TypeCSVMetadata     = "olm.csv.metadata"
)

// Property is one fact about a bundle: what it is, provides or needs.
type Property struct {
	Type  string          `json:"type"`
	Value json.RawMessage `json:"value"`
}

// NewProperty encodes a value.
func NewProperty(kind string, value any) Property {
	return Property{Type: kind, Value: naming.JSON(value)}
}

// PackageValue is the value of olm.package and of olm.package.required.
type PackageValue struct {
	PackageName  string `json:"packageName"`
	Version      string `json:"version,omitempty"`
	VersionRange string `json:"versionRange,omitempty"`
	Release      string `json:"release,omitempty"`
}

// API is the value of olm.gvk and of olm.gvk.required.
type API struct {
	Group   string `json:"group"`
	Kind    string `json:"kind"`
	Version string `json:"version"`
}

// Key is the API's name in olm.providedAPIs.
func (a API) Key() string {
	return a.Kind + "." + a.Version + "." + a.Group
}

// PropertyList is the content of a CSV's operatorframework.io/properties annotation.
type PropertyList struct {
	Properties []Property `json:"properties"`
}

// ProvidedAPIs lists the CRDs and APIServices that a CSV owns.
func ProvidedAPIs(csv *v1alpha1.ClusterServiceVersion) []API {
	return apis(csv.Spec.CustomResourceDefinitions.Owned, csv.Spec.APIServiceDefinitions.Owned)
}

// UsedCRDs names those that a CSV owns or requires.
func UsedCRDs(csv *v1alpha1.ClusterServiceVersion) (names []string) {
	for _, crd := range slices.Concat(csv.Spec.CustomResourceDefinitions.Owned, csv.Spec.CustomResourceDefinitions.Required) {
		names = append(names, crd.Name)
	}
	return names
}

// CRDAPI is the API that a CRD description names.
func CRDAPI(crd v1alpha1.CRDDescription) API {
	_, group, _ := strings.Cut(crd.Name, ".")
	return API{Group: group, Version: crd.Version, Kind: crd.Kind}
}

func apis(crds []v1alpha1.CRDDescription, services []v1alpha1.APIServiceDescription) []API {
	var found []API
	for _, crd := range crds {
		found = append(found, CRDAPI(crd))
	}
	for _, service := range services {
		found = append(found, API{Group: service.Group, Version: service.Version, Kind: service.Kind})
	}
	return found
}

// CSVProperties derives the provided and required APIs from a CSV's spec, and names the package if there is one.
func CSVProperties(csv *v1alpha1.ClusterServiceVersion, pkg string) []Property {
	var properties []Property
	if pkg != "" {
		properties = append(properties, NewProperty(TypePackage, PackageValue{PackageName: pkg, Version: csv.Spec.Version.String()}))
	}
	for _, api := range ProvidedAPIs(csv) {
		properties = append(properties, NewProperty(TypeAPI, api))
	}
	for _, api := range apis(csv.Spec.CustomResourceDefinitions.Required, csv.Spec.APIServiceDefinitions.Required) {
		properties = append(properties, NewProperty(TypeAPIRequired, api))
	}
	return properties
}

// Properties derives what a catalog says of the bundle as a member of pkg.
func (b *Bundle) Properties(pkg string) ([]Property, error) {
	properties := CSVProperties(b.CSV, pkg)
	for _, object := range b.Objects {
		if object.GetKind() != CRDKind {
			continue
		}
		for _, api := range CRDAPIs(object) {
			property := NewProperty(TypeAPI, api)
			if !slices.ContainsFunc(properties, func(p Property) bool { return p.Type == TypeAPI && slices.Equal(p.Value, property.Value) }) {
				properties = append(properties, property)
			}
		}
	}
	if declared := b.CSV.Annotations["olm.properties"]; declared != "" {
		var more []Property
		if err := json.Unmarshal([]byte(declared), &more); err != nil {
			return nil, fmt.Errorf("annotation olm.properties of %s: %w", b.CSV.Name, err)
		}
		properties = append(properties, more...)
	}
	return properties, nil
}

// CRDAPIs lists every version of a CRD.
func CRDAPIs(crd *unstructured.Unstructured) []API {
	group, _, _ := unstructured.NestedString(crd.Object, "spec", "group")
	kind, _, _ := unstructured.NestedString(crd.Object, "spec", "names", "kind")
	versions, _, _ := unstructured.NestedFieldNoCopy(crd.Object, "spec", "versions")
	listed, _ := versions.([]any)
	var found []API
	for _, item := range listed {
		version, _ := item.(map[string]any)
		name, _ := version["name"].(string)
		found = append(found, API{Group: group, Version: name, Kind: kind})
	}
	if only, ok, _ := unstructured.NestedString(crd.Object, "spec", "version"); ok && len(found) == 0 {
		found = append(found, API{Group: group, Version: only, Kind: kind})
	}
	return found
}

// Declared reads a bundle's package, and the properties that its metadata directory declares.
func Declared(files fs.FS) (pkg string, properties []Property, err error) {
	declared := InspectMetadata(files)
	return declared.Package, declared.Properties, first(declared.Faults)
}

// Metadata is what a bundle's metadata directory declares, and what is wrong there.
type Metadata struct {
	// Dir is that directory.
	Dir, Package string
	// Properties begin with one for each dependency, of which there are Dependencies.
	Properties   []Property
	Dependencies int
	Faults       []manifest.Fault
}

// InspectMetadata is Declared for someone who wants every fault.
func InspectMetadata(files fs.FS) Metadata {
	read := readMetadata(files, "dependencies.yaml", "properties.yaml")
	declared := Metadata{Dir: read.dir, Package: read.annotation(PackageKey), Dependencies: len(read.Dependencies), Faults: read.faults}
	for i, dependency := range read.Dependencies {
		required, err := Required(dependency)
		if err != nil {
			at := manifest.Place{File: path.Join(read.dir, "dependencies.yaml"), Line: 1}
			declared.Faults = append(declared.Faults, manifest.Fault{Place: at, Field: fmt.Sprint("dependencies.", i), Err: err})
		}
		declared.Properties = append(declared.Properties, required)
	}
	declared.Properties = append(declared.Properties, read.Properties...)
	return declared
}

// Required restates a dependency on an API or a package as the property that requires it. Any other is a property as it is.
func Required(dependency Property) (Property, error) {
	switch dependency.Type {
	case TypeAPI:
		dependency.Type = TypeAPIRequired
	case TypePackage:
		var value PackageValue
		if err := json.Unmarshal(dependency.Value, &value); err != nil {
			return dependency, err
		}
		dependency = NewProperty(TypePackageRequired, PackageValue{PackageName: value.PackageName, VersionRange: value.Version})
	}
	return dependency, nil
}

// IsRequirement reports whether a property asks for another bundle.
func IsRequirement(property Property) bool {
	return slices.Contains([]string{TypeAPIRequired, TypePackageRequired, TypeLabelRequired, TypeConstraint}, property.Type)
}
