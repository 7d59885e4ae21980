package installplan

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/render"
)

// vouch finds out whether a CSV's roles and CRDs are those that a global catalog offers. Davit writes such ones beyond
// a scoped group's namespace with its own rights. Any others may be the work of a tenant who has a catalog, or who can
// edit plans.
func (r *run) vouch(ctx context.Context, csvItem *item) error {
	items := r.itemsOf(csvItem)
	vouched := true
	if r.rights().Scoped() {
		offered, err := r.offered(ctx, csvItem)
		if err != nil {
			return err
		}
		vouched = offered != nil && !slices.ContainsFunc(items, func(it *item) bool {
			reachesOut := it.kind() == "Role" || it.kind() == "RoleBinding" || it.kind() == bundle.CRDKind
			return reachesOut && !slices.ContainsFunc(offered, func(object *unstructured.Unstructured) bool {
				return kube.Same(object, it.object)
			})
		})
	}
	for _, it := range items {
		it.vouched = vouched
	}
	return nil
}

// offered renders the bundle that is vouched for under a CSV's name, if there is one.
func (r *run) offered(ctx context.Context, csvItem *item) ([]*unstructured.Unstructured, error) {
	found, err := r.vouchedRelease(ctx, csvItem.csv)
	if found == nil && err == nil {
		found, err = r.inGlobalCatalog(ctx, csvItem)
	}
	if found == nil || err != nil {
		return nil, err
	}
	return render.Bundle(found, render.Install{Namespace: r.plan.Namespace})
}

// vouchedRelease finds a release whose verdict is on record, so that it outlives the catalog: the one that a rollback
// returns to, or the one that an interrupted plan has begun to install.
func (r *run) vouchedRelease(ctx context.Context, csv *kube.CSV) (*bundle.Bundle, error) {
	for _, name := range []string{csv.Name, csv.Spec.Replaces} {
		existing := r.Original(csv.Namespace, name)
		if existing == nil {
			continue
		}
		lineage, _ := record.LineageOf(r.Cluster, existing) // The catalog will do if the record is unreadable.
		for _, release := range []*record.Release{&lineage.Release, lineage.LastHealthy} {
			if release != nil && release.Name == csv.Name && release.Vouched && release.Kept(r.Cluster) {
				return release.Load(ctx, r.Cluster)
			}
		}
	}
	return nil, nil
}

func (r *run) inGlobalCatalog(ctx context.Context, csvItem *item) (*bundle.Bundle, error) {
	key := kube.Key{Namespace: csvItem.step.Resource.CatalogSourceNamespace, Name: csvItem.step.Resource.CatalogSource}
	source := r.library.Find(r.plan.Namespace, key)
	if source == nil || source.Namespace != r.library.GlobalNamespace {
		return nil, nil
	}
	var found *bundle.Bundle
	var err error
	if state := r.library.State(source); state.Index == nil {
		//nolint:errorlint // ErrLoading would wait for a wake-up that does not come.
		err = fmt.Errorf("catalog %s cannot be read: %v", source.Name, state.Err)
	} else if offered := bundleIn(state.Index, csvItem.csv); offered != nil {
		found, err = r.library.Offered(ctx, offered, r.request(source))
	}
	// A rollback must not depend on a registry.
	if err != nil && !errors.Is(err, content.ErrLoading) && plan.GoesBackTo(r.plan, csvItem.csv.Name) {
		return nil, nil
	}
	return found, err
}

// bundleIn finds a CSV's namesake in a catalog's index, which may be nil.
func bundleIn(index *catalog.Index, csv *kube.CSV) *catalog.Bundle {
	traits, _ := bundle.InstalledTraits(csv, "")
	if index == nil || index.Package(traits.Package) == nil {
		return nil
	}
	return index.Package(traits.Package).Bundles[csv.Name]
}
