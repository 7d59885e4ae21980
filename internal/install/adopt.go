package install

import (
	"context"
	"slices"

	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// Adoption is what becomes of an object that a bundle ships, when OLM installed that bundle.
type Adoption struct {
	// Repaired says that the object is kept in repair from now on.
	Repaired bool
	// WasMissing says that there is no such object.
	WasMissing bool
}

// Adopt takes up an object that OLM may have made for the operator. It changes no content, and claims only what OLM
// made from a bundle: anyone who can write a CSV and a catalog can say that their bundle ships an object.
func (w Writer) Adopt(ctx context.Context, shipment Shipment) (Adoption, error) {
	live, err := w.read(ctx, w.cluster.Reference(shipment.Object))
	if live == nil {
		return Adoption{WasMissing: true}, err
	}
	w.FromOLM = true
	ownership := w.ownershipOf(live)
	asShipped := KeepsEdits(live.GetKind()) || apply.HasContent(live, shipment.Object)
	claimable := shipment.Tie == ByClaim && w.cameFromABundle(live, ownership)
	sharesIt := w.Holds(live) && len(ownership.Rivals) > 0
	adoption := Adoption{Repaired: asShipped && (ownership.Own || claimable || sharesIt)}
	if !claimable {
		// An earlier release of Davit claimed whatever the bundle named.
		return adoption, w.withdrawClaim(ctx, live)
	}
	if !asShipped {
		return adoption, nil // Another install's content is live, or someone has edited it.
	}
	_, err = kube.Change(ctx, w.cluster, w.ActorFor(Adopt), live, func(edited *unstructured.Unstructured) {
		all := claimsOf(live)
		all[unrecorded], all[w.claimant()] = subjectsOf(live), subjectsOf(live)
		all.writeTo(edited)
	})
	if apierrors.IsForbidden(err) {
		return Adoption{}, nil // It then outlives the operator, as it would have under OLM.
	}
	return adoption, err
}

// KeepsEdits reports whether a repair only restores objects of a kind, and leaves their content to users.
// A CRD's edits are never undone, since that could drop stored values.
func KeepsEdits(kind string) bool {
	return holdsValues(kind) || kind == kube.CRDKind.Kind || kind == rbacv1.ServiceAccountKind
}

// cameFromABundle is false for a user's object, for one that was generated for another operator, and for a group's
// account.
func (w Writer) cameFromABundle(live *unstructured.Unstructured, ownership Ownership) bool {
	if live.GetKind() == rbacv1.ServiceAccountKind && w.cluster.InstallsAs(client.ObjectKeyFromObject(live)) {
		return false
	}
	generatedForAnother := slices.ContainsFunc(naming.OwnersOf(live), func(owner naming.Owner) bool {
		return owner != naming.NewOwner(naming.CSVKind, w.Namespace, w.CSV)
	})
	if live.GetLabels()[naming.Managed] == "" || Predates(live) || generatedForAnother {
		return false
	}
	return ownership.Removable || len(ownership.Rivals) > 0
}

func (w Writer) withdrawClaim(ctx context.Context, live *unstructured.Unstructured) error {
	all := claimsOf(live)
	if !all.has(w.claimant()) {
		return nil
	}
	delete(all, w.claimant())
	_, err := kube.Change(ctx, w.cluster, w.ActorFor(RemoveOwn), live, func(edited *unstructured.Unstructured) {
		unannotate(edited, claimsKey)
		if len(all.csvs()) > 0 || all.has(predated) {
			annotate(edited, claimsKey, string(naming.JSON(all)))
		}
	})
	return err
}
