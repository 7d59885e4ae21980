package installplan

import (
	"context"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
)

// succeed creates a CSV, or restores one that is still there, as the successor of the CSV that it replaces.
func (r *run) succeed(ctx context.Context, it *item, create func(context.Context) (bool, error)) (created bool, err error) {
	replaced := r.Original(r.plan.Namespace, it.csv.Spec.Replaces)
	if replaced == nil || replaced.Name == it.csv.Name || !plan.Own(r.plan) || kube.Rehearsing(ctx) {
		return create(ctx)
	}
	restored := r.Original(r.plan.Namespace, it.csv.Name)
	if restored != nil && !plan.GoesBackTo(r.plan, it.csv.Name) {
		return create(ctx)
	}
	// A cycle of replacements would replace nothing.
	for _, older := range append([]*kube.CSV{replaced}, r.Ancestors(replaced)...) {
		if _, err := kube.Change(ctx, r.Cluster, kube.Davit, older, func(older *kube.CSV) {
			if older.Spec.Replaces == it.csv.Name {
				older.Spec.Replaces = ""
			}
			if older.Name == replaced.Name && older.Status.Phase != v1alpha1.CSVPhaseSucceeded {
				older.Labels = naming.Merge(older.Labels, map[string]string{naming.GivenUpFor: naming.LabelValue(it.csv.Name)})
			}
		}); err != nil {
			return false, err
		}
	}
	if created, err = create(ctx); err != nil || restored == nil {
		return created, err
	}
	_, err = kube.Change(ctx, r.Cluster, kube.Davit, restored, func(restored *kube.CSV) {
		restored.Spec.Replaces = replaced.Name
		delete(restored.Labels, naming.GivenUpFor)
	})
	return false, err
}
