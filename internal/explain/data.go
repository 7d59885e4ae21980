package explain

import (
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/naming"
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
	Own   []client.Object `json:"-"`
	Names []string        `json:"resources"`
	// Shared says that the CRD is not this operator's alone to delete.
	Shared bool `json:"shared,omitempty"`
}

// DataOf sorts the custom resources of one of an operator's CRDs.
func (c *Cluster) DataOf(o *Operator, definition metav1.Object, resources []metav1.PartialObjectMetadata) Data {
	crd := definition.GetName()
	data, own, rivals := Data{CRD: crd, Names: []string{}}, sets.New(tenancy.MemberTargets(o.CSV)...), sets.New[string]()
	data.Shared = !c.isOwn(o, definition)
	rivalled, served := false, o.hasServed(crd)
	for i := range c.CSVs {
		if csv := &c.CSVs[i]; !slices.Contains(o.CSVs(), csv) && slices.Contains(bundle.UsedCRDs(csv), crd) {
			if data.Shared = true; csv.OwnsCRD(crd) {
				rivalled = true
				rivals.Insert(tenancy.MemberTargets(csv)...)
			}
		}
	}
	for _, resource := range resources {
		alone := !rivalled
		if resource.Namespace != "" {
			alone = own.HasAny(resource.Namespace, metav1.NamespaceAll) && !rivals.HasAny(resource.Namespace, metav1.NamespaceAll)
		}
		if alone && served {
			data.Own, data.Names = append(data.Own, &resource), append(data.Names, Name(&resource))
		} else {
			data.Shared = true
		}
	}
	return data
}

// isOwn reports whether an object is the operator's alone.
func (c *Cluster) isOwn(o *Operator, object metav1.Object) bool {
	operator := install.Operator{Namespace: o.Namespace, CSV: o.CSV.Name, Package: o.traits.Package}
	for _, older := range o.Older {
		operator.Relatives = append(operator.Relatives, older.Name)
	}
	ownership := install.OwnershipOf(object, operator, func(owner naming.Owner) (found []*CSV) {
		for i := range c.CSVs {
			if naming.CSVOwner(&c.CSVs[i]) == owner {
				found = append(found, &c.CSVs[i])
			}
		}
		return found
	})
	return ownership.Own && len(ownership.Peers) == 0
}

// hasServed reports whether any version of the operator that owns a CRD has ever run.
// The objects of a CRD whose operator never did are someone else's, or are left from an earlier install.
func (o *Operator) hasServed(crd string) bool {
	succeeded := func(past v1alpha1.ClusterServiceVersionCondition) bool {
		return past.Phase == v1alpha1.CSVPhaseSucceeded
	}
	return slices.ContainsFunc(o.CSVs(), func(csv *CSV) bool {
		return csv.OwnsCRD(crd) && slices.ContainsFunc(csv.Status.Conditions, succeeded)
	})
}

// Name is NAMESPACE/NAME, or the name of a cluster-scoped object.
func Name(object metav1.Object) string { return cache.MetaObjectToName(object).String() }
