package install

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/sets"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
)

// madeIn labels a CRD with the namespace of the install that created it.
const madeIn = "davit.dev/made-in"

// HasMarked reports whether a CRD is marked as installed with the writer's CSV.
func (w Writer) HasMarked(crd metav1.Object) bool {
	return naming.Contains(crd.GetAnnotations(), naming.Alongside(w.Namespace, w.CSV))
}

// WasShippedHere reports whether a CRD is marked as installed with any CSV of the writer's namespace.
func (w Writer) WasShippedHere(crd metav1.Object) bool {
	alongside := slices.Collect(maps.Values(naming.InstalledAlongside(crd)))
	return slices.ContainsFunc(alongside, func(csv kube.Key) bool { return csv.Namespace == w.Namespace })
}

// homeOf is the namespace of the install that brought a CRD. It is empty if that is unknown.
// Every write keeps it in a label, since the marks of installs that have gone are dropped.
func homeOf(crd metav1.Object) string {
	if home, labelled := crd.GetLabels()[madeIn]; labelled {
		return home
	}
	// OLM says only which installs have shipped a CRD.
	namespaces := sets.New[string]()
	for _, csv := range naming.InstalledAlongside(crd) {
		namespaces.Insert(csv.Namespace)
	}
	if len(namespaces) != 1 || Predates(crd) {
		return ""
	}
	return namespaces.UnsortedList()[0]
}

// addToCRD marks a CRD as installed with the CSV, and gives it the bundle's versions if told to.
func (w Writer) addToCRD(ctx context.Context, actor kube.Actor, live *liveCRD, change CRDChange, withVersions bool) error {
	isUsers := Predates(live) || !w.ownershipOf(live).Own && len(naming.InstalledAlongside(live)) == 0
	_, err := kube.Change(ctx, w.cluster, actor, live.untyped, func(edited *unstructured.Unstructured) {
		annotations := edited.GetAnnotations()
		maps.DeleteFunc(annotations, func(key, _ string) bool { return strings.HasPrefix(key, naming.AlongsidePrefix) })
		edited.SetAnnotations(naming.Merge(annotations, w.marks(live)))
		if isUsers {
			claims{predated: nil}.writeTo(edited)
		} else {
			home := map[string]string{madeIn: homeOf(live)}
			edited.SetLabels(naming.Merge(edited.GetLabels(), naming.ComponentLabels(change.Object), home))
		}
		if withVersions {
			shipped := change.Object.Object["spec"].(map[string]any)
			edited.Object["spec"].(map[string]any)["versions"] = shipped["versions"]
		}
	})
	return err
}

// marks are the CRD's installed-alongside annotations: the CSV's own, and those of every CSV that exists or is about
// to. A plan writes its CRDs before its CSV.
func (w Writer) marks(live *liveCRD) map[string]string {
	marks := naming.Alongside(w.Namespace, w.CSV)
	for key, csv := range naming.InstalledAlongside(live) {
		planned := slices.ContainsFunc(w.cluster.Plans.In(csv.Namespace), func(other *v1alpha1.InstallPlan) bool {
			return !plan.Finished(other) && slices.Contains(other.Spec.ClusterServiceVersionNames, csv.Name)
		})
		if planned || w.cluster.Original(csv.Namespace, csv.Name) != nil {
			marks[key] = csv.String()
		}
	}
	return marks
}
