package install

import (
	"cmp"
	"maps"
	"regexp"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// Operator is one install of a package, at one version.
type Operator struct {
	// Package is empty for a CSV that names none.
	Namespace, CSV, Package string
	// Relatives are the other CSVs of the namespace that may change the same objects:
	// its earlier and later versions, and those that one plan changes together with it.
	Relatives []string
	// FromOLM says that OLM installed it, or a version that it replaces.
	FromOLM bool
}

// ID names the operator in a handover.
func (o Operator) ID() string { return o.Namespace + "/" + cmp.Or(o.Package, o.CSV) }

func (o Operator) claimant() string { return o.Namespace + "/" + o.CSV }

// FindCSVs returns the CSVs, without copies, that owner labels name. The empty namespace stands for any.
type FindCSVs func(naming.Owner) []*kube.CSV

// Ownership is how an object stands to an operator.
type Ownership struct {
	// Own says that the operator may change the object. Any other object may only be added to.
	Own bool
	// Removable says that the object was made to go with its operator, and is not merely labelled as part of it.
	Removable bool
	// HandedOver says that it is the operator's by consent.
	HandedOver bool
	// Rivals are the CSVs of other packages that hold the object, and Peers those of the package's other installs.
	Rivals, Peers []*kube.CSV
	// Held says that a CSV other than the operator's own holds it, be it a relative, a peer or a rival.
	Held bool
}

// OwnershipOf decides whose object this is. This is rule 1.
func OwnershipOf(object metav1.Object, operator Operator, find FindCSVs) Ownership {
	var found Ownership
	madeForPackage := false
	holders := holdersOf(object)
	for _, holder := range holders {
		running := slices.DeleteFunc(find(holder), isGoing)
		if len(running) == 0 {
			madeForPackage = madeForPackage || operator.once(holder)
		}
		for _, csv := range running {
			found.Held = found.Held || csv.Namespace != operator.Namespace || csv.Name != operator.CSV
			switch {
			case operator.includes(csv):
				madeForPackage = true
			case operator.hasPeer(csv):
				madeForPackage = true
				found.Peers = append(found.Peers, csv)
			default:
				found.Rivals = append(found.Rivals, csv)
			}
		}
	}
	switch {
	case handover(object, operator).IsGivenBy(object):
		found.Own, found.Removable, found.HandedOver = true, true, true
	case len(found.Rivals) > 0, Predates(object):
	case madeForPackage, isGarbage(object):
		found.Own, found.Removable = true, true
	case operator.labels(object):
		found.Own, found.Removable = true, object.GetLabels()[LeftBehind] != ""
	case operator.FromOLM && len(holders) == 0 && isUnmarkedOfOLM(object):
		found.Own, found.Removable = true, true
	}
	return found
}

// holdersOf lists the CSVs that an object is marked with, in any of the ways that Davit and OLM mark one.
func holdersOf(object metav1.Object) []naming.Owner {
	holders := slices.DeleteFunc(naming.OwnersOf(object), func(owner naming.Owner) bool {
		return owner.Kind != naming.CSVKind
	})
	for _, csv := range naming.InstalledAlongside(object) {
		holders = append(holders, naming.NewOwner(naming.CSVKind, csv.Namespace, csv.Name))
	}
	all := claimsOf(object)
	for _, claimant := range all.csvs() {
		namespace, name, _ := strings.Cut(claimant, "/")
		holders = append(holders, naming.NewOwner(naming.CSVKind, namespace, name))
	}
	// OLM labels a bundle's cluster roles with the name alone of the last CSV that updated them.
	_, claimed := object.GetAnnotations()[claimsKey]
	if label := naming.OwnerOf(object); label.Kind == "" && label.Name != "" && (!claimed || all.has(unrecorded)) {
		holders = append(holders, naming.Owner{Kind: naming.CSVKind, Name: label.Name})
	}
	slices.SortFunc(holders, func(a, b naming.Owner) int { return strings.Compare(a.String(), b.String()) })
	return slices.Compact(holders)
}

func isGoing(csv *kube.CSV) bool { return csv.DeletionTimestamp != nil }

// isGarbage reports whether an object that no running CSV holds was made to go with one, and has yet to be collected.
func isGarbage(object metav1.Object) bool {
	// People label objects ahead of their CSV, so labels count only on what Davit wrote.
	labelled := naming.OwnerOf(object).Kind == naming.CSVKind && object.GetAnnotations()[apply.Stamp] != ""
	ofCSV := labelled || slices.ContainsFunc(object.GetOwnerReferences(), isCSV)
	ofOthers := slices.ContainsFunc(object.GetOwnerReferences(), func(ref metav1.OwnerReference) bool {
		return !isCSV(ref)
	})
	// A CRD outlives its CSVs, and a role that was extended to a target goes with a copy.
	outlivesIt := len(naming.InstalledAlongside(object)) > 0 || object.GetLabels()[naming.CopiedFrom] != ""
	return ofCSV && !ofOthers && !outlivesIt
}

// isUnmarkedOfOLM reports whether an object bears all that OLM puts on some of a bundle's objects, which names no
// operator.
func isUnmarkedOfOLM(object metav1.Object) bool {
	hasOwner := naming.OwnerOf(object).Kind != "" || len(object.GetOwnerReferences()) > 0
	return object.GetLabels()[naming.Managed] != "" && !hasOwner
}

func isCSV(ref metav1.OwnerReference) bool { return ref.Kind == naming.CSVKind }

func packageOf(csv *kube.CSV) string {
	traits, _ := bundle.InstalledTraits(csv, "")
	return traits.Package
}

// includes reports whether a CSV is a version of this very install, or changes together with it.
func (o Operator) includes(csv *kube.CSV) bool {
	isRelated := csv.Name == o.CSV || slices.Contains(o.Relatives, csv.Name)
	return csv.Namespace == o.Namespace && (isRelated || o.isPackageOf(csv))
}

// hasPeer reports whether a CSV belongs to an install of the same package in another namespace.
func (o Operator) hasPeer(csv *kube.CSV) bool {
	// Where either names no package, only the name of the CSV tells.
	isNamesake := csv.Name == o.CSV && (o.Package == "" || packageOf(csv) == "")
	return csv.Namespace != o.Namespace && (isNamesake || o.isPackageOf(csv))
}

func (o Operator) isPackageOf(csv *kube.CSV) bool {
	return o.Package != "" && packageOf(csv) == o.Package
}

var versionSuffix = regexp.MustCompile(`[.-]v?\d+\.\d+.*$`)

// once reports whether a CSV that is gone was a version of the package. Only its name is left to tell by.
func (o Operator) once(holder naming.Owner) bool {
	stem := versionSuffix.ReplaceAllString(holder.Name, "")
	return holder.Name == naming.LabelValue(o.CSV) || stem == versionSuffix.ReplaceAllString(o.CSV, "")
}

// labels reports whether an object has the label of the package's Operator, as one that was restored from a backup
// does. A cluster-scoped object may have that of any install of the package.
func (o Operator) labels(object metav1.Object) bool {
	if o.Package == "" {
		return false
	}
	for label := range naming.ComponentLabels(object) {
		namespace, ofPackage := strings.CutPrefix(label, naming.ComponentPrefix+o.Package+".")
		ofPeer := ofPackage && object.GetNamespace() == "" && !strings.Contains(namespace, ".")
		if ofPeer || label == naming.ComponentLabel(o.Package+"."+o.Namespace) {
			return true
		}
	}
	return false
}

// WithoutMarks returns a bundle's labels or annotations less those by which Davit tells whose an object is, and what
// was consented to.
func WithoutMarks(metadata map[string]string) map[string]string {
	metadata = maps.Clone(metadata)
	maps.DeleteFunc(metadata, func(key, _ string) bool {
		return strings.HasPrefix(key, "davit.dev/") ||
			strings.HasPrefix(key, naming.AlongsidePrefix) ||
			strings.HasPrefix(key, naming.ComponentPrefix)
	})
	return metadata
}
