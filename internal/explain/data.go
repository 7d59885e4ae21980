package explain

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"davit.dev/davit/internal/tenancy"
)

// OwnedCRDs names those of any of the operator's CSVs.
func (o *Operator) OwnedCRDs() []string {
	names := sets.New[string]()
	for _, csv := range o.CSVs() {
		for _, crd := range csv.Spec.CustomResourceDefinitions.Owned {
			names.Insert(crd.Name)
		}
	}
	return sets.List(names)
}

// CSVs are all that the operator has, newest first.
func (o *Operator) CSVs() []*CSV {
	if o.CSV == nil {
		return nil
	}
	return append([]*CSV{o.CSV}, o.Older...)
}

// Data is one CRD of an operator that is being uninstalled, and the custom resources under it.
type Data struct {
	CRD string `json:"crd"`
	// Own are the custom resources that only this operator looks after. Names are theirs.
	Own   []metav1.PartialObjectMetadata `json:"-"`
	Names []string                       `json:"resources"`
	// Shared says that the CRD is not this operator's alone to delete.
	Shared bool `json:"shared,omitempty"`
}

// DataOf sorts the custom resources of one of the operator's CRDs. The operators are those of every namespace.
func (o *Operator) DataOf(crd string, resources []metav1.PartialObjectMetadata, operators []*Operator) Data {
	data := Data{CRD: crd, Names: []string{}}
	var rivals []*CSV
	for _, other := range operators {
		if other == o {
			continue
		}
		for _, csv := range other.CSVs() {
			if data.Shared = data.Shared || usedCRDs(csv).Has(crd); csv.OwnsCRD(crd) {
				rivals = append(rivals, csv)
			}
		}
	}
	for _, resource := range resources {
		watches := func(csv *CSV) bool {
			return resource.Namespace == "" || tenancy.MemberTargets(csv).Has(resource.Namespace)
		}
		if !watches(o.CSV) || slices.ContainsFunc(rivals, watches) {
			data.Shared = true
			continue
		}
		name := resource.Name
		if resource.Namespace != "" {
			name = resource.Namespace + "/" + name
		}
		data.Own, data.Names = append(data.Own, resource), append(data.Names, name)
	}
	return data
}
