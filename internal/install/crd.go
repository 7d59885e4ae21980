package install

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	"k8s.io/utils/keymutex"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/tenancy"
)

// madeIn labels a CRD with the namespace of the install that created it.
const madeIn = "davit.dev/made-in"

// crdLocks lets one change of a CRD run at a time, whichever namespaces the plans are in.
var crdLocks = keymutex.NewHashed(1024)

func lockCRD(name string) (unlock func()) {
	crdLocks.LockKey(name)
	return func() { _ = crdLocks.UnlockKey(name) } // It never fails.
}

// Direction says why a release's CRD is being written.
type Direction int

const (
	// Forward is an install or an upgrade.
	Forward Direction = iota
	// Back is a rollback or a downgrade, which keeps the newer CRD.
	Back
	// Repair brings a missing CRD back, and leaves the spec of one that exists alone.
	Repair
)

// CRDChange is a CRD as a release ships it.
type CRDChange struct {
	Object    *unstructured.Unstructured
	Direction Direction
	// Release is the CSV that ships it, which need not exist yet. It is nil for a plan that holds none.
	Release *kube.CSV
	// Targets are the namespaces that the release serves.
	Targets tenancy.Targets
	// Warn is told of what is doubtful, and does not stop the change.
	Warn func(message string)
}

// CRDResult says how far a change has got.
type CRDResult struct {
	Created bool
	// AwaitsRelease says that the change is to be asked for again once the release Runs, since the rest needs its converter.
	AwaitsRelease bool
}

// liveCRD is a CRD in both of the forms that are worked with.
type liveCRD struct {
	*crdcheck.CRD
	untyped *unstructured.Unstructured
}

// ChangeCRD takes a CRD as far towards a release's form as is safe now. This is rule 3.
//
// Its error is a *ConsentNeeded if stored values are at risk, an *APIInUse if another operator would lose its API, and a
// *Migrating while the objects are being rewritten. A dry run answers all of that for the whole change, and writes nothing.
func (w Writer) ChangeCRD(ctx context.Context, change CRDChange) (result CRDResult, err error) {
	name := change.Object.GetName()
	if isOLMs(name) {
		return result, plan.Lasting(fmt.Errorf("CRD %s is OLM's own, so a bundle may not ship it", name))
	}
	next, err := typedCRD(change.Object)
	if err != nil {
		return result, plan.Lasting(fmt.Errorf("%s %s: %w", bundle.CRDKind, name, err))
	}
	defer lockCRD(name)()
	live, err := readCRD(ctx, w.cluster, name)
	switch {
	case err != nil:
		return result, err
	case live == nil:
		return CRDResult{Created: true}, w.createCRD(ctx, change, next)
	case live.DeletionTimestamp != nil:
		// Whatever was written to it now would go with it.
		return result, fmt.Errorf("an earlier CRD %s %w", name, ErrTerminating)
	}
	ownership := w.ownershipOf(live)
	actor := w.actorForCRD(live.CRD, ownership)
	if actor != kube.Davit {
		// An account that may not change the CRD is told nothing of its objects.
		if _, err := w.cluster.Patch(kube.Rehearse(ctx), actor, live.untyped, types.MergePatchType, []byte("{}")); err != nil {
			return result, err
		}
	}
	if change.Direction == Back && kube.Rehearsing(ctx) {
		if err := crdcheck.Backward(ctx, w.cluster.Reader, live.CRD, next, change.Targets); err != nil {
			return result, err
		}
	}
	switch {
	case change.Direction != Forward, change.Release != nil && AnyNewer(change.Release, ownership.Peers):
		return result, w.addToCRD(ctx, actor, live, change, nil)
	case ownership.Own:
		upgrade := w.newUpgrade(actor, live, next, change)
		return CRDResult{AwaitsRelease: upgrade.waits}, upgrade.run(ctx)
	case crdcheck.Covers(live.CRD, next):
		return result, w.addToCRD(ctx, actor, live, change, nil)
	case crdcheck.Covers(next, live.CRD) && crdcheck.StorageVersion(next).Name == crdcheck.StorageVersion(live.CRD).Name:
		return result, w.addToCRD(ctx, actor, live, change, change.Object.Object["spec"].(map[string]any)["versions"])
	}
	return result, notOwned(live.untyped, w.Operator, ownership, "the bundle's would change spec.versions other than by adding to it")
}

// IsUnfinished reports whether a CRD is in the middle of a change.
func IsUnfinished(crd metav1.Object) bool {
	return crd.GetAnnotations()[awaitsConverter] != "" || crd.GetAnnotations()[migrationKey] != ""
}

// HasMarked reports whether a CRD is marked as installed with the writer's CSV.
func (w Writer) HasMarked(crd metav1.Object) bool {
	return naming.Contains(crd.GetAnnotations(), naming.Alongside(w.Namespace, w.CSV))
}

// WasShippedHere reports whether a CRD is marked as installed with any CSV of the writer's namespace.
func (w Writer) WasShippedHere(crd metav1.Object) bool {
	alongside := slices.Collect(maps.Values(naming.InstalledAlongside(crd)))
	return slices.ContainsFunc(alongside, func(csv kube.Key) bool { return csv.Namespace == w.Namespace })
}

// Runs reports whether the writer's CSV has succeeded, and the one before it has gone.
func (w Writer) Runs() bool {
	csv := w.cluster.Original(w.Namespace, w.CSV)
	return csv != nil && csv.Status.Phase == v1alpha1.CSVPhaseSucceeded && w.cluster.Predecessor(csv) == nil
}

// AnyNewer reports whether any of the CSVs is a later version of the same package in another namespace.
func AnyNewer(csv *kube.CSV, others []*kube.CSV) bool {
	mine, _ := bundle.InstalledTraits(csv, "")
	return slices.ContainsFunc(others, func(other *kube.CSV) bool {
		theirs, _ := bundle.InstalledTraits(other, "")
		return other.Namespace != csv.Namespace && theirs.Package == mine.Package && theirs.Version.GT(mine.Version)
	})
}

func typedCRD(object *unstructured.Unstructured) (*crdcheck.CRD, error) {
	crd := &crdcheck.CRD{}
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, crd); err != nil {
		return nil, err
	}
	if crdcheck.StorageVersion(crd) == nil {
		return nil, errors.New("spec.versions must have exactly one version marked as storage version")
	}
	return crd, nil
}

// fetchCRD returns nil if there is none.
func fetchCRD(ctx context.Context, c *kube.Cluster, name string) (*liveCRD, error) {
	if c.CRDs.Get("", name) == nil {
		return nil, nil
	}
	untyped := kube.Empty(kube.CRDKind)
	if err := c.Reader.Get(ctx, kube.Key{Name: name}, untyped); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	typed, err := typedCRD(untyped)
	if err != nil {
		return nil, err
	}
	return &liveCRD{typed, untyped}, nil
}

// readCRD is fetchCRD for the holder of the CRD's lock, who has first to undo a pause that an interrupted change left.
func readCRD(ctx context.Context, c *kube.Cluster, name string) (*liveCRD, error) {
	live, err := fetchCRD(ctx, c, name)
	if live == nil || !WritesArePaused(live) {
		return live, err
	}
	if err := resumeWrites(kube.InEarnest(ctx), c, live); err != nil {
		return nil, err
	}
	return fetchCRD(ctx, c, name)
}

func (w Writer) actorForCRD(live *crdcheck.CRD, ownership Ownership) kube.Actor {
	if homeOf(live) == w.Namespace && ownership.Own && !ownership.HandedOver {
		return w.ActorFor(WriteOwnCRD)
	}
	return w.ActorFor(WriteOtherCRD)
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

func (w Writer) createCRD(ctx context.Context, change CRDChange, next *crdcheck.CRD) error {
	purpose := WriteOwnCRD
	if w.isServedOtherwise(next.Spec.Group) {
		purpose = WriteOtherCRD
	}
	desired := change.Object.DeepCopy()
	desired.SetAnnotations(naming.Merge(desired.GetAnnotations(), naming.Alongside(w.Namespace, w.CSV)))
	desired.SetLabels(naming.Merge(desired.GetLabels(), map[string]string{madeIn: w.Namespace}))
	if err := setConversion(desired, plannedConversion(change.Release, next)); err != nil {
		return err
	}
	_, err := apply.Create(ctx, w.cluster, w.ActorFor(purpose), desired)
	return err
}

// isServedOtherwise reports whether an API group is Kubernetes' own, or an aggregated one. A CRD in it is no new API,
// and the roles for its users would be roles for the existing one.
func (w Writer) isServedOtherwise(group string) bool {
	return slices.ContainsFunc(w.cluster.APIServices.All(), func(service *registrationv1.APIService) bool {
		ofCRDs := service.Labels["kube-aggregator.kubernetes.io/automanaged"] == "true"
		return service.Spec.Group == group && !ofCRDs
	})
}

// addToCRD marks a CRD as installed with the CSV, and gives it these versions unless they are nil.
func (w Writer) addToCRD(ctx context.Context, actor kube.Actor, live *liveCRD, change CRDChange, versions any) error {
	isUsers := Predates(live) || !w.ownershipOf(live).Own && len(naming.InstalledAlongside(live)) == 0
	_, err := kube.Change(ctx, w.cluster, actor, live.untyped, func(edited *unstructured.Unstructured) {
		annotations := edited.GetAnnotations()
		maps.DeleteFunc(annotations, func(key, _ string) bool { return strings.HasPrefix(key, naming.AlongsidePrefix) })
		edited.SetAnnotations(naming.Merge(annotations, w.marks(live)))
		if isUsers {
			claims{predated: nil}.writeTo(edited)
		} else {
			edited.SetLabels(naming.Merge(edited.GetLabels(), naming.ComponentLabels(change.Object), map[string]string{madeIn: homeOf(live)}))
		}
		if versions != nil {
			edited.Object["spec"].(map[string]any)["versions"] = versions
		}
	})
	return err
}

// marks are the CRD's installed-alongside annotations: the CSV's own, and those of every CSV that exists or is about to.
// A plan writes its CRDs before its CSV.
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
