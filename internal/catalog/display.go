package catalog

import (
	"errors"

	"github.com/operator-framework/api/pkg/lib/version"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"

	"davit.dev/davit/internal/manifest"
)

// About is a package's own description and icon.
type About struct {
	Description string         `json:"description,omitempty"`
	Icon        *v1alpha1.Icon `json:"icon,omitempty"`
}

// Display returns the CSV that describes a bundle to people, or nil if the catalog has none.
func (p *Package) Display(b *Bundle) (*v1alpha1.ClusterServiceVersion, error) {
	csv := &v1alpha1.ClusterServiceVersion{}
	if b.csv.length > 0 {
		return csv, p.load(b.csv, csv)
	}
	if b.csvMetadata.length == 0 {
		return nil, nil
	}
	// olm.csv.metadata is a CSV's spec but for these keys.
	var renamed struct {
		Annotations, Labels map[string]string
		CRDDescriptions     v1alpha1.CustomResourceDefinitions
	}
	var about About
	err := errors.Join(p.load(b.csvMetadata, &csv.Spec, &renamed), p.load(b.relatedImages, &csv.Spec.RelatedImages), p.load(p.about, &about))
	csv.Name, csv.Annotations, csv.Labels = b.Name, renamed.Annotations, renamed.Labels
	csv.Spec.CustomResourceDefinitions, csv.Spec.Annotations, csv.Spec.Labels = renamed.CRDDescriptions, nil, nil
	csv.Spec.Version = version.OperatorVersion{Version: b.Version}
	if csv.Spec.Description == "" {
		csv.Spec.Description = about.Description
	}
	if about.Icon != nil {
		csv.Spec.Icon = []v1alpha1.Icon{*about.Icon}
	}
	return csv, err
}

func (p *Package) load(piece blob, targets ...any) error {
	data, err := p.spool.read(piece)
	if err != nil || len(data) == 0 {
		return err
	}
	for _, target := range targets {
		if err := manifest.Decode(data, target); err != nil {
			return err
		}
	}
	return nil
}

// Summary returns what summarise makes of the package, which is made once. Its head is held in memory, and its body on disk.
func (p *Package) Summary(summarise func(*Package) (head any, body []byte)) (head any, body func() ([]byte, error), err error) {
	p.summary.Lock()
	defer p.summary.Unlock()
	if p.summary.head == nil {
		head, data := summarise(p)
		if p.summary.body, err = p.spool.write(data); err != nil {
			return nil, nil, err
		}
		p.summary.head = head
	}
	return p.summary.head, func() ([]byte, error) { return p.spool.read(p.summary.body) }, nil
}
