package apply

import (
	"context"
	"encoding/json"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// claimsKey annotates an object that bundles ship and that no owner reference can tie to their CSVs.
const claimsKey = "davit.dev/claims"

// Claimants that are no CSV.
const (
	// predated stands for whoever made an object before any plan did. It never lets go.
	predated = "*"
	// unrecorded stands for operators that OLM installed and that have no record to say what they ship.
	unrecorded = "?"
)

// claims maps each "namespace/csv" that ships an object to the subjects it gives it, if it is a binding.
type claims map[string][]any

func claimsOf(object metav1.Object) claims {
	found := claims{}
	_ = json.Unmarshal([]byte(object.GetAnnotations()[claimsKey]), &found) // Absent or damaged: the object counts as predating.
	return found
}

func (c claims) writeTo(object *unstructured.Unstructured) {
	object.SetAnnotations(naming.Merge(object.GetAnnotations(), map[string]string{claimsKey: string(naming.JSON(c))}))
	var subjects []any
	for _, claimant := range slices.Sorted(maps.Keys(c)) {
		subjects = union(subjects, c[claimant])
	}
	if _, isBinding := object.Object["roleRef"]; isBinding {
		object.Object["subjects"] = subjects
	}
}

// Claim records that a CSV ships the object. The object follows the newest claimant and keeps the subjects of all.
func Claim(csv metav1.Object) Adjust {
	return func(desired, live *unstructured.Unstructured) error {
		all := claims{}
		if live != nil {
			if all = claimsOf(live); len(all) == 0 {
				all = claims{}
				all[predated], _ = live.Object["subjects"].([]any)
			}
		}
		all[csv.GetNamespace()+"/"+csv.GetName()], _ = desired.Object["subjects"].([]any)
		all.writeTo(desired)
		return nil
	}
}

// Adopt adds a CSV's claim to an object that OLM installed for it, and perhaps for others.
func Adopt(ctx context.Context, c *kube.Cluster, csv metav1.Object, live *unstructured.Unstructured) error {
	_, err := kube.Change(ctx, c, live, func(live *unstructured.Unstructured) {
		all, others := claimsOf(live), unrecorded
		if live.GetLabels()[naming.Managed] == "" {
			others = predated
		}
		subjects, _ := live.Object["subjects"].([]any)
		all[csv.GetNamespace()+"/"+csv.GetName()], all[others] = subjects, subjects
		all.writeTo(live)
	})
	return err
}

// Release withdraws a CSV's claim, and deletes the object if that was the last.
// AllRecorded says that every operator has made its claims.
func Release(ctx context.Context, c *kube.Cluster, csv metav1.Object, target *kube.Metadata, allRecorded func() bool) error {
	live := kube.Empty(target.GroupVersionKind())
	if err := c.Reader.Get(ctx, client.ObjectKeyFromObject(target), live); meta.IsNoMatchError(err) {
		return nil
	} else if err != nil {
		return client.IgnoreNotFound(err)
	}
	all, claimant := claimsOf(live), csv.GetNamespace()+"/"+csv.GetName()
	if _, claimed := all[claimant]; !claimed {
		return nil
	}
	delete(all, claimant)
	if _, adopted := all[unrecorded]; adopted && allRecorded() {
		delete(all, unrecorded)
	}
	if len(all) == 0 {
		return c.Delete(ctx, live)
	}
	_, err := kube.Change(ctx, c, live, all.writeTo)
	return err
}

// Claimed reports whether an object's life is governed by claims.
func Claimed(object metav1.Object) bool { return object.GetAnnotations()[claimsKey] != "" }

// Claimants lists the "namespace/name" of each CSV that ships an object.
func Claimants(object metav1.Object) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(claimsOf(object))), func(claimant string) bool { return claimant == predated || claimant == unrecorded })
}
