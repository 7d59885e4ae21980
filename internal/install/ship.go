package install

import (
	"context"
	"errors"
	"fmt"
	"slices"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// Tie is how an object comes to go with its CSV.
type Tie int

const (
	// Untied objects outlive the CSV, or carry its owner labels already.
	Untied Tie = iota
	// ByReference leaves it to the garbage collector.
	ByReference
	// ByClaim is for what installs in several namespaces may share.
	ByClaim
)

// Shipment is one of a bundle's objects, other than a CRD.
type Shipment struct {
	Object *unstructured.Unstructured
	// Tie is that of a new object. One that exists stays tied in the way that it is.
	Tie     Tie
	Earlier Earlier
}

var (
	// errShared says that a repair leaves an object to whoever else has it, so that two repairs never undo each other.
	errShared = errors.New("someone else has the object too")
	// errNotOwn turns a write into an addition.
	errNotOwn = errors.New("the object is not the operator's")
)

// Ship writes an object of a bundle. It changes the operator's own, adds to any other that fits, and else asks for a
// handover.
func (w Writer) Ship(ctx context.Context, shipment Shipment) (apply.Result, error) {
	var other *unstructured.Unstructured
	fit := func(desired, live *unstructured.Unstructured) error {
		other = live
		return w.fit(desired, live, shipment)
	}
	result, err := apply.Ensure(ctx, w.cluster, w.ActorFor(Install), shipment.Object, fit)
	if errors.Is(err, errNotOwn) {
		return w.addTo(ctx, other, shipment)
	}
	return result, plainly(err)
}

// Restore is Ship for a repair, which asks for nothing and undoes no other install's work.
func (w Writer) Restore(ctx context.Context, shipment Shipment) (apply.Result, error) {
	var other *unstructured.Unstructured
	fit := func(desired, live *unstructured.Unstructured) error {
		other = live
		if live != nil && w.Holds(live) && w.ownershipOf(live).Held {
			return errShared
		}
		return w.fit(desired, live, shipment)
	}
	result, err := apply.Restore(ctx, w.cluster, w.ActorFor(Install), shipment.Object, fit)
	// Another package's repair may have been the first to bring back what both ship.
	if errors.Is(err, errNotOwn) && len(w.ownershipOf(other).Rivals) > 0 {
		result, err = w.addTo(ctx, other, shipment)
	}
	if errors.Is(err, errNotOwn) || errors.Is(err, errShared) || errors.As(err, new(*ConsentNeeded)) {
		return apply.Result{Object: other}, nil
	}
	return result, err
}

// Holds reports whether an object is marked with the operator's CSV, or with none.
func (w Writer) Holds(object metav1.Object) bool {
	holders := holdersOf(object)
	return len(holders) == 0 || slices.Contains(holders, naming.NewOwner(naming.CSVKind, w.Namespace, w.CSV))
}

// fit makes the desired object keep what it must of the live one, which is nil if there is none.
func (w Writer) fit(desired, live *unstructured.Unstructured, shipment Shipment) error {
	var ownership Ownership
	if live != nil {
		if live.GetDeletionTimestamp() != nil {
			return fmt.Errorf("an earlier one %w", ErrTerminating)
		}
		ownership = w.ownershipOf(live)
		if !ownership.Own {
			return errNotOwn
		}
		// Another role would be given to the other install's subjects too, and take theirs away.
		isShared := !ownership.HandedOver && w.hasOtherVersions(ownership)
		if isBinding(live) && isShared && len(disagreements(desired, live, true)) > 0 {
			return notOwned(live, w.Operator, ownership, "the bundle's differs in roleRef")
		}
	}
	w.tie(desired, live, shipment.Tie, ownership)
	switch kind := desired.GetKind(); {
	case holdsValues(kind):
		return keepEdits(desired, live, shipment.Earlier)
	case kind == rbacv1.ServiceAccountKind && live != nil:
		joinPullSecrets(desired, live, desired)
	case kind == "ClusterRole" && w.hasOtherVersions(ownership) && desired.Object["aggregationRule"] == nil:
		// Each version gets the rules that it ships, for as long as the installs differ.
		rules, _, _ := unstructured.NestedSlice(live.Object, "rules")
		shipped, _, _ := unstructured.NestedSlice(desired.Object, "rules")
		desired.Object["rules"] = union(rules, shipped)
	}
	return nil
}

func (w Writer) hasOtherVersions(ownership Ownership) bool {
	return slices.ContainsFunc(ownership.Peers, func(peer *kube.CSV) bool {
		return peer.Name != w.CSV && w.cluster.Successor(peer) == nil
	})
}

// tie marks an object as going with the CSV. One that exists keeps the kind of tie that it has, and so its identity,
// however this release ships it.
func (w Writer) tie(desired, live *unstructured.Unstructured, tie Tie, ownership Ownership) {
	all, byReference, byClaim := claims{}, tie == ByReference, tie == ByClaim
	if live != nil && tie != Untied {
		all = claimsOf(live)
		referenced := slices.ContainsFunc(live.GetOwnerReferences(), isCSV)
		switch {
		case ownership.HandedOver:
			delete(all, predated)
			byReference, byClaim = byReference || referenced, byClaim || len(all) > 0
		case referenced || len(all) > 0:
			byReference, byClaim = referenced, len(all) > 0
		case ownership.Own && !ownership.Removable:
			byReference, byClaim = false, false
		case byClaim:
			all.credit(unrecorded, live)
		}
	}
	if tie != Untied {
		desired.SetOwnerReferences(nil)
	}
	// In a rehearsal there is no CSV yet.
	if csv := w.cluster.Original(w.Namespace, w.CSV); byReference && csv != nil {
		desired.SetOwnerReferences([]metav1.OwnerReference{naming.CSVReference(csv)})
	}
	if byClaim {
		all[w.claimant()] = subjectsOf(desired)
		all.writeTo(desired)
	}
}
