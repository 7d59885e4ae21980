package install

import (
	"context"
	"fmt"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/tenancy"
)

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
	// AwaitsRelease says that the change is to be asked for again once the release Runs, since the rest needs its
	// converter.
	AwaitsRelease bool
}

// ChangeCRD takes a CRD as far towards a release's form as is safe now. This is rule 3.
//
// Its error is a *ConsentNeeded if stored values are at risk, an *APIInUse if another operator would lose its API, and
// a *Migrating while the objects are being rewritten. A dry run answers all of that for the whole change, and writes
// nothing.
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
		_, err := w.cluster.Patch(kube.Rehearse(ctx), actor, live.untyped, types.MergePatchType, []byte("{}"))
		if err != nil {
			return result, err
		}
	}
	if change.Direction == Back && kube.Rehearsing(ctx) {
		converted := crdcheck.HasWebhook(live.CRD) && !w.webhookEnds(live.CRD, change.Release)
		if err := crdcheck.Backward(ctx, w.cluster.Reader, live.CRD, next, converted, change.Targets); err != nil {
			return result, err
		}
	}
	switch {
	case change.Direction != Forward, change.Release != nil && AnyNewer(change.Release, ownership.Peers):
		return result, w.addToCRD(ctx, actor, live, change, false)
	case ownership.Own:
		u := &upgrade{Writer: w, actor: actor, live: live, next: next, change: change}
		err := u.run(ctx)
		return CRDResult{AwaitsRelease: u.conversion.awaitsRelease}, err
	case Converts([]*kube.CSV{change.Release}, name) && !w.convertsAlready(live.CRD):
		return result, notOwned(live.untyped, w.Operator, ownership, "the release would change spec.conversion")
	case crdcheck.Covers(live.CRD, next):
		return result, w.addToCRD(ctx, actor, live, change, false)
	case crdcheck.OnlyAdds(live.CRD, next):
		return result, w.addToCRD(ctx, actor, live, change, true)
	}
	const obstacle = "the bundle's would change spec.versions other than by adding to it"
	return result, notOwned(live.untyped, w.Operator, ownership, obstacle)
}

// IsUnfinished reports whether a CRD is in the middle of a change.
func IsUnfinished(crd metav1.Object) bool {
	return crd.GetAnnotations()[awaitsConverter] != "" || crd.GetAnnotations()[migrationKey] != ""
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

func (w Writer) actorForCRD(live *crdcheck.CRD, ownership Ownership) kube.Actor {
	if homeOf(live) == w.Namespace && ownership.Own && !ownership.HandedOver {
		return w.ActorFor(WriteOwnCRD)
	}
	return w.ActorFor(WriteOtherCRD)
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
