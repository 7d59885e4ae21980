package packagemanifest

import (
	"slices"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/naming"
)

// summary and the channels are the part of a manifest that depends on the catalog's content alone.
type summary struct {
	Labels         map[string]string
	Provider       link
	DefaultChannel string
}

type channel struct {
	Name           string       `json:"name"`
	CurrentCSV     string       `json:"currentCSV"`
	CurrentCSVDesc description  `json:"currentCSVDesc"`
	Deprecation    *deprecation `json:"deprecation,omitempty"`
	Entries        []entry      `json:"entries"`
}

type entry struct {
	Name        string       `json:"name"`
	Version     string       `json:"version,omitempty"`
	Deprecation *deprecation `json:"deprecation,omitempty"`
}

type description struct {
	DisplayName    string                             `json:"displayName,omitempty"`
	Version        string                             `json:"version"`
	Provider       link                               `json:"provider"`
	Annotations    map[string]string                  `json:"annotations,omitempty"`
	Keywords       []string                           `json:"keywords,omitempty"`
	Links          []v1alpha1.AppLink                 `json:"links,omitempty"`
	Maintainers    []v1alpha1.Maintainer              `json:"maintainers,omitempty"`
	Maturity       string                             `json:"maturity,omitempty"`
	Description    string                             `json:"description,omitempty"`
	InstallModes   []v1alpha1.InstallMode             `json:"installModes,omitempty"`
	CRDs           v1alpha1.CustomResourceDefinitions `json:"customresourcedefinitions"`
	APIServices    v1alpha1.APIServiceDefinitions     `json:"apiservicedefinitions"`
	NativeAPIs     []metav1.GroupVersionKind          `json:"nativeApis,omitempty"`
	MinKubeVersion string                             `json:"minKubeVersion,omitempty"`
	RelatedImages  []string                           `json:"relatedImages,omitempty"`
}

// manifestOf returns nil for a package that has nothing to show.
func manifestOf(source *v1alpha1.CatalogSource, pkg *catalog.Package) (*PackageManifest, error) {
	if pkg == nil || pkg.Err != nil {
		return nil, nil
	}
	head, channels, err := pkg.Summary(summarise)
	s, _ := head.(summary)
	if s.DefaultChannel == "" {
		return nil, err
	}
	labels := naming.Merge(source.Labels,
		map[string]string{"catalog": source.Name, "catalog-namespace": source.Namespace, "provider": s.Provider.Name, "provider-url": s.Provider.URL}, s.Labels)
	assume(labels, "operatorframework.io/os", "operatorframework.io/os.linux")
	assume(labels, "operatorframework.io/arch", "operatorframework.io/arch.amd64")
	return &PackageManifest{
		pkg:        pkg,
		ObjectMeta: metav1.ObjectMeta{Name: pkg.Name, Namespace: source.Namespace, Labels: labels, CreationTimestamp: source.CreationTimestamp},
		Status: Status{
			CatalogSource: source.Name, CatalogSourceNamespace: source.Namespace,
			CatalogSourceDisplayName: source.Spec.DisplayName, CatalogSourcePublisher: source.Spec.Publisher,
			PackageName: pkg.Name, Provider: s.Provider, Deprecation: deprecated(pkg.Deprecation), DefaultChannel: s.DefaultChannel, Channels: channels,
		},
	}, nil
}

// assume adds a label unless there is one of its family.
func assume(labels map[string]string, family, usual string) {
	for key := range labels {
		if strings.HasPrefix(key, family) {
			return
		}
	}
	labels[usual] = "supported"
}

func deprecated(message string) *deprecation {
	if message == "" {
		return nil
	}
	return &deprecation{Message: message}
}

func summarise(pkg *catalog.Package) (any, []byte) {
	var s summary
	var channels []channel
	for _, c := range pkg.Channels {
		head := c.Order[0]
		csv, err := pkg.Display(head.Bundle)
		if err != nil || csv == nil {
			continue // One channel's malformed display data hides that channel, and no other package.
		}
		channels = append(channels, channel{Name: c.Name, CurrentCSV: head.Name, CurrentCSVDesc: describe(csv), Deprecation: deprecated(c.Deprecation), Entries: entries(c)})
		if s.DefaultChannel == "" || c.Name == pkg.DefaultChannel {
			s.DefaultChannel, s.Labels, s.Provider = c.Name, csv.Labels, link(csv.Spec.Provider)
		}
	}
	return s, naming.JSON(channels)
}

func entries(c *catalog.Channel) []entry {
	var listed []entry
	for _, e := range c.NewestFirst() {
		if !e.Bundle.Deprecated {
			listed = append(listed, entry{Name: e.Name, Version: e.Bundle.Version.String(), Deprecation: deprecated(e.Bundle.Deprecation)})
		}
	}
	return listed
}

func describe(csv *v1alpha1.ClusterServiceVersion) description {
	spec := csv.Spec
	images := sets.New[string]()
	for _, related := range spec.RelatedImages {
		images.Insert(related.Image)
	}
	for _, deployment := range spec.InstallStrategy.StrategySpec.DeploymentSpecs {
		for _, container := range slices.Concat(deployment.Spec.Template.Spec.Containers, deployment.Spec.Template.Spec.InitContainers) {
			images.Insert(container.Image)
		}
	}
	for _, crds := range [][]v1alpha1.CRDDescription{spec.CustomResourceDefinitions.Owned, spec.CustomResourceDefinitions.Required} {
		for i, crd := range crds {
			crds[i] = v1alpha1.CRDDescription{Name: crd.Name, Version: crd.Version, Kind: crd.Kind, DisplayName: crd.DisplayName, Description: crd.Description}
		}
	}
	for _, apis := range [][]v1alpha1.APIServiceDescription{spec.APIServiceDefinitions.Owned, spec.APIServiceDefinitions.Required} {
		for i, api := range apis {
			apis[i] = v1alpha1.APIServiceDescription{Name: api.Name, Group: api.Group, Version: api.Version, Kind: api.Kind, DisplayName: api.DisplayName, Description: api.Description}
		}
	}
	return description{
		DisplayName: spec.DisplayName, Version: spec.Version.String(), Provider: link(spec.Provider), Annotations: csv.Annotations, Keywords: spec.Keywords,
		Links: spec.Links, Maintainers: spec.Maintainers, Maturity: spec.Maturity, Description: spec.Description, InstallModes: spec.InstallModes,
		CRDs: spec.CustomResourceDefinitions, APIServices: spec.APIServiceDefinitions, NativeAPIs: spec.NativeAPIs, MinKubeVersion: spec.MinKubeVersion,
		RelatedImages: sets.List(images),
	}
}
