package installplan

import (
	"context"
	"fmt"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/record"
)

// item is a step with its object.
type item struct {
	index  int
	step   *v1alpha1.Step
	object *unstructured.Unstructured
	// csv is the one that the step resolves, if the plan holds it, and image is where that came from.
	csv   *kube.CSV
	image string
	// vouched says that no tenant of a scoped group chose the object. An item that is to be repaired has a sighting.
	vouched  bool
	sighting *sighting
}

func (it *item) kind() string { return it.step.Resource.Kind }

// load finds the object of each step.
func (r *run) load(ctx context.Context) error {
	steps := &plan.Reader{Namespace: r.plan.Namespace, Lookups: r.plan.Status.BundleLookups}
	steps.Fetch = func(step *v1alpha1.Step, reference *plan.Reference) (*bundle.Bundle, error) {
		return r.fetch(ctx, steps.Image(step), reference)
	}
	csvs := map[string]*kube.CSV{}
	for i, step := range r.plan.Status.Plan {
		if step == nil {
			return plan.Invalidf("step %d is empty", i)
		}
		it := &item{index: i, step: step, image: steps.Image(step)}
		r.items = append(r.items, it)
		var err error
		switch {
		case !plan.Installable.Has(it.kind()):
			step.Status = v1alpha1.StepStatusUnsupportedResource
			return plan.Invalidf("a bundle cannot install %s %s", it.kind(), step.Resource.Name)
		case it.kind() == "Secret":
			err = r.fromGlobalSecret(ctx, it)
		default:
			it.object, err = steps.Object(step)
		}
		if err != nil {
			return err
		}
		if it.kind() == naming.CSVKind {
			csvs[step.Resolving] = &kube.CSV{}
			if err := manifest.Decode(naming.JSON(it.object.Object), csvs[step.Resolving]); err != nil {
				return plan.Invalidf("%s: %w", step.Resource.Name, err)
			}
			csvs[step.Resolving].Namespace = r.plan.Namespace
			if err := r.rivalOwner(csvs[step.Resolving]); err != nil {
				return err
			}
		}
	}
	for _, it := range r.items {
		it.csv = csvs[it.step.Resolving]
	}
	return nil
}

// fromGlobalSecret is for a step that copies a Secret of the global catalog namespace. It is read with the group's rights.
func (r *run) fromGlobalSecret(ctx context.Context, it *item) error {
	it.object = kube.Empty(corev1.SchemeGroupVersion.WithKind("Secret"))
	return r.GetAs(ctx, r.rights().ActorFor(install.Install), kube.Key{Namespace: r.library.GlobalNamespace, Name: it.step.Resource.Name}, it.object)
}

// rivalOwner refuses a CSV that the plan's spec does not name, if another CSV owns one of its CRDs.
func (r *run) rivalOwner(csv *kube.CSV) error {
	for _, other := range r.Originals(r.plan.Namespace) {
		for _, crd := range csv.Spec.CustomResourceDefinitions.Owned {
			if other.Name != csv.Name && other.OwnsCRD(crd.Name) && !slices.Contains(r.plan.Spec.ClusterServiceVersionNames, csv.Name) {
				return plan.Lasting(fmt.Errorf("%s would own CRD %s, which %s owns", csv.Name, crd.Name, other.Name))
			}
		}
	}
	return nil
}

// fetch gets a bundle from the record of the CSV that it replaces, so that a rollback needs no registry,
// or as OLM unpacked it for review, or else from its image.
func (r *run) fetch(ctx context.Context, image string, reference *plan.Reference) (*bundle.Bundle, error) {
	if replaced := r.Original(r.plan.Namespace, reference.Replaces); replaced != nil {
		lineage, _ := record.LineageOf(r.Cluster, replaced) // The image will do if the record is unreadable.
		if last := lineage.LastHealthy; last != nil && last.Image == image && last.Kept(r.Cluster) {
			return last.Load(ctx, r.Cluster)
		}
	}
	if unpacked, err := r.unpackedByOLM(ctx, reference); unpacked != nil || err != nil {
		return unpacked, err
	}
	// A plan may borrow the pull secrets only of a catalog that its namespace sees.
	request := r.request(r.library.Find(r.plan.Namespace, kube.Key{Namespace: reference.CatalogSourceNamespace, Name: reference.CatalogSourceName}))
	request.Reference = image
	return r.library.Bundle(ctx, request)
}

func (r *run) request(source *content.Source) content.Request {
	return content.Request{Source: source, Timeout: content.DefaultUnpackTimeout, Asker: string(r.plan.UID), Wake: r.wake}
}
