package packagemanifest

import (
	"cmp"
	"context"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta/table"
	"k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apiserver/pkg/endpoints/request"

	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/kube"
)

const resource = "packagemanifests"

// storage answers get and list from the catalogs' indexes.
type storage struct {
	cluster *kube.Cluster
	library *content.Library
}

func (storage) New() runtime.Object     { return &PackageManifest{} }
func (storage) NewList() runtime.Object { return &PackageManifestList{} }
func (storage) Destroy()                {}
func (storage) NamespaceScoped() bool   { return true }
func (storage) GetSingularName() string { return "packagemanifest" }

func (s storage) Get(ctx context.Context, name string, _ *metav1.GetOptions) (runtime.Object, error) {
	found, err := s.find(request.NamespaceValue(ctx), name, labels.Everything())
	if err != nil {
		return nil, err
	}
	if len(found) == 0 {
		return nil, apierrors.NewNotFound(GroupVersion.WithResource(resource).GroupResource(), name)
	}
	return &found[0], nil
}

func (s storage) List(ctx context.Context, options *internalversion.ListOptions) (runtime.Object, error) {
	var name string
	if selector := options.FieldSelector; selector != nil && !selector.Empty() {
		name, _ = selector.RequiresExactMatch("metadata.name")
		if selector.String() != fields.OneTermEqualSelector("metadata.name", name).String() {
			return nil, apierrors.NewBadRequest("the only field selector is metadata.name=")
		}
	}
	selector := options.LabelSelector
	if selector == nil {
		selector = labels.Everything()
	}
	found, err := s.find(request.NamespaceValue(ctx), name, selector)
	return &PackageManifestList{Items: found}, err
}

// find lists a namespace's own packages and then the global ones, each by priority and then by catalog name.
func (s storage) find(namespace, name string, selector labels.Selector) ([]PackageManifest, error) {
	sources := s.cluster.Catalogs.All()
	if namespace != metav1.NamespaceAll {
		sources = s.library.Visible(namespace)
	}
	found := []PackageManifest{}
	for _, source := range sources {
		index := s.library.State(source).Index
		if index == nil {
			continue
		}
		packages := index.Packages
		if name != "" {
			packages = []*catalog.Package{index.Package(name)}
		}
		found = slices.Grow(found, len(packages))
		for _, pkg := range packages {
			manifest, err := manifestOf(source, pkg)
			if err != nil {
				return nil, err
			}
			if manifest != nil && selector.Matches(labels.Set(manifest.Labels)) {
				manifest.Namespace = cmp.Or(namespace, manifest.Namespace)
				found = append(found, *manifest)
			}
		}
	}
	return found, nil
}

func (storage) ConvertToTable(_ context.Context, object, _ runtime.Object) (*metav1.Table, error) {
	rows, err := table.MetaToTableRow(object, func(item runtime.Object, _ metav1.Object, name, age string) ([]any, error) {
		return []any{name, item.(*PackageManifest).Status.CatalogSourceDisplayName, age}, nil
	})
	columns := []metav1.TableColumnDefinition{{Name: "Name", Type: "string", Format: "name"}, {Name: "Catalog", Type: "string"}, {Name: "Age", Type: "string"}}
	return &metav1.Table{ColumnDefinitions: columns, Rows: rows}, err
}
