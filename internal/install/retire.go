package install

import (
	"context"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/record"
)

// Retire lets go of what a CSV's bundle shipped, when that CSV goes, and deletes its record.
func (w Writer) Retire(ctx context.Context) error {
	stored := record.Stored(w.cluster, kube.Key{Namespace: w.Namespace, Name: w.CSV})
	if stored == nil {
		return w.retireUnrecorded(ctx)
	}
	installed, err := record.Parse(stored)
	if err != nil {
		// Refusing would keep the CSV, and its namespace, from ever being deleted.
		w.cluster.Event(stored, corev1.EventTypeWarning, "UnreadableRecord", err.Error())
		return nil
	}
	others := sync.OnceValue(w.otherInstalls)
	for _, reference := range installed.Claims {
		if err := w.release(ctx, reference, others); err != nil {
			return err
		}
	}
	for _, reference := range installed.Objects {
		if installed.Claimed(reference) {
			continue
		}
		// An object is claimed, whatever its release says, if an earlier release's was.
		if cached := w.cluster.Cached(reference); cached != nil && claimsOf(cached).has(w.claimant()) {
			err = w.release(ctx, reference, others)
		} else {
			err = w.dismiss(ctx, reference, installed.Release)
		}
		if err != nil {
			return err
		}
	}
	return w.cluster.Delete(ctx, kube.Davit, stored)
}

// retireUnrecorded is for a CSV that OLM installed, and whose bundle could not be had. Any of its values may be an
// edit.
func (w Writer) retireUnrecorded(ctx context.Context) error {
	csv := w.cluster.Original(w.Namespace, w.CSV)
	if csv == nil || !InstalledByOLM(w.cluster, csv) {
		return nil
	}
	for _, reference := range ValuesOwnedBy(w.cluster, csv) {
		if err := w.dismiss(ctx, reference, record.Release{}); err != nil {
			return err
		}
	}
	return nil
}

// ValuesOwnedBy lists the ConfigMaps and Secrets that go with a CSV, without its serving certificates.
func ValuesOwnedBy(c *kube.Cluster, csv *kube.CSV) (references []*kube.Metadata) {
	for kind, store := range map[string]*kube.Store[*kube.Metadata]{"ConfigMap": c.ConfigMaps, "Secret": c.Secrets} {
		for _, owned := range store.OwnedBy(naming.CSVOwner(csv)) {
			if naming.OwnerOf(owned).Kind == "" {
				typeMeta := metav1.TypeMeta{APIVersion: "v1", Kind: kind}
				references = append(references, &kube.Metadata{TypeMeta: typeMeta, ObjectMeta: owned.ObjectMeta})
			}
		}
	}
	return references
}

// read returns nil for an object that does not exist.
func (w Writer) read(ctx context.Context, reference *kube.Metadata) (*unstructured.Unstructured, error) {
	live := kube.Empty(reference.GroupVersionKind())
	err := w.cluster.Reader.Get(ctx, client.ObjectKeyFromObject(reference), live)
	if meta.IsNoMatchError(err) {
		return nil, nil
	} else if err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	return live, nil
}

// dismiss deals with an object that garbage collection would take with the CSV, while its operator stays.
// One that holds a user's edits stays too. Any other goes, but not the things that it owns.
func (w Writer) dismiss(ctx context.Context, reference *kube.Metadata, release record.Release) error {
	csv := w.cluster.Original(w.Namespace, w.CSV)
	stays := csv != nil && (w.goesOn() || w.returns(csv))
	if !stays || reference.Namespace == "" || !slices.Contains(likelyOwners, reference.Kind) {
		return nil
	}
	seen, err := w.cluster.Seen(ctx, reference)
	if err != nil || seen == nil || !naming.References(seen, csv.UID) || w.ownershipOf(seen).Held {
		return err
	}
	live, err := w.read(ctx, reference)
	if live == nil {
		return err
	}
	if holdsValues(live.GetKind()) {
		edits, err := editsOf(live, func() (*unstructured.Unstructured, error) {
			return release.Object(ctx, w.cluster, live.GetKind(), live.GetName())
		})
		if err != nil {
			return err
		}
		if len(edits) > 0 {
			return w.leaveBehind(ctx, live)
		}
	}
	if slices.ContainsFunc(live.GetOwnerReferences(), func(ref metav1.OwnerReference) bool { return !isCSV(ref) }) {
		return nil
	}
	return w.Remove(ctx, live)
}

// returns reports whether a Subscription is going to install a deleted CSV again.
func (w Writer) returns(csv *kube.CSV) bool {
	subscription := w.cluster.SubscriptionOf(csv)
	return subscription != nil && subscription.DeletionTimestamp == nil && !w.cluster.Closing(w.Namespace)
}

func (w Writer) leaveBehind(ctx context.Context, live *unstructured.Unstructured) error {
	_, err := kube.Change(ctx, w.cluster, w.ActorFor(RemoveOwn), live, func(edited *unstructured.Unstructured) {
		edited.SetOwnerReferences(slices.DeleteFunc(live.GetOwnerReferences(), isCSV))
		labels := naming.Merge(naming.PackageLabels(w.Package, w.Namespace), map[string]string{LeftBehind: "true"})
		edited.SetLabels(naming.Merge(live.GetLabels(), labels))
	})
	return err
}

// release withdraws the CSV's claim on an object, and deletes the object if nobody else holds it.
func (w Writer) release(ctx context.Context, reference *kube.Metadata, others func() installs) error {
	live, err := w.read(ctx, reference)
	if live == nil {
		return err
	}
	all := claimsOf(live)
	if !all.has(w.claimant()) {
		return nil
	}
	if all.has(predated) {
		all.credit(predated, live)
	}
	delete(all, w.claimant())
	released := live.DeepCopy()
	all.writeTo(released)
	ownership := w.ownershipOf(released)
	if all.has(unrecorded) && len(all) == 1 && others().allRecorded {
		// Those that OLM installed and that ship the object with other content take the claim over.
		heirs := others().claiming(reference)
		for _, heir := range heirs {
			// A scoped tenant's word keeps the object, and gives no right to delete it.
			if heir.Vouched {
				all[heir.Namespace+"/"+heir.Name] = all[unrecorded]
			}
		}
		if len(heirs) == 0 && !ownership.Held {
			delete(all, unrecorded)
		}
	}
	if len(all) == 0 && !ownership.Held {
		return w.delete(ctx, live)
	}
	_, err = kube.Change(ctx, w.cluster, w.ActorFor(RemoveOwn), live, func(edited *unstructured.Unstructured) {
		if len(all) > 0 {
			all.writeTo(edited)
		}
		if len(all.csvs()) == 0 && (len(all) == 0 || ownership.Held && !all.has(predated)) {
			unannotate(edited, claimsKey) // It goes with whoever holds it in another way.
		}
	})
	return err
}

// installs is what the records say of the operators that stay.
type installs struct {
	records []*record.Record
	// allRecorded says that each operator which came from a bundle has a record of all that it ships.
	allRecorded bool
}

func (w Writer) otherInstalls() installs {
	found := installs{allRecorded: true}
	for _, csv := range kube.WithoutCopies(w.cluster.CSVs.All()) {
		if isGoing(csv) || w.cluster.Successor(csv) != nil {
			continue
		}
		recorded, _ := record.Of(w.cluster, csv)
		if recorded != nil && !recorded.NeedsAdopting() {
			found.records = append(found.records, recorded)
		} else if csv.Annotations[naming.Properties] != "" {
			found.allRecorded = false
		}
	}
	return found
}

// claiming lists the adopted installs that ship an object. Any other has claimed it if it may.
func (i installs) claiming(reference *kube.Metadata) []*record.Record {
	return slices.DeleteFunc(slices.Clone(i.records), func(recorded *record.Record) bool {
		return !recorded.Adopted || !recorded.Claimed(reference)
	})
}
