package bundle

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/blang/semver/v4"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"

	"davit.dev/davit/internal/naming"
)

// Traits are what a requirement can ask of a bundle or an installed operator.
type Traits struct {
	Package    string
	Version    semver.Version
	APIs       []API
	Labels     []string
	Deprecated bool
	Properties []Property
}

// LabelValue is the value of olm.label and of olm.label.required.
type LabelValue struct {
	Label string `json:"label"`
}

// Describe reads traits from properties, which it keeps.
func Describe(properties []Property) (Traits, error) {
	traits := Traits{Properties: properties}
	for _, property := range properties {
		if err := traits.add(property); err != nil {
			return traits, fmt.Errorf("property %s: %w", property.Type, err)
		}
	}
	return traits, nil
}

func (t *Traits) add(property Property) (err error) {
	switch property.Type {
	case TypePackage:
		var value PackageValue
		if err := json.Unmarshal(property.Value, &value); err != nil {
			return err
		}
		t.Package = value.PackageName
		t.Version, err = semver.Parse(value.Version)
	case TypeAPI:
		var api API
		err = json.Unmarshal(property.Value, &api)
		t.APIs = append(t.APIs, api)
	case TypeLabel:
		var value LabelValue
		err = json.Unmarshal(property.Value, &value)
		t.Labels = append(t.Labels, value.Label)
	case TypeDeprecated:
		t.Deprecated = true
	}
	return err
}

// Provides reports whether the API is among those provided.
func (t *Traits) Provides(api API) bool { return slices.Contains(t.APIs, api) }

// InstalledTraits describes an existing CSV: by its properties annotation, else by its spec as a member of pkg, which may be empty.
// If the annotation is malformed, the spec's description comes with the error.
func InstalledTraits(csv *v1alpha1.ClusterServiceVersion, pkg string) (Traits, error) {
	traits, _ := Describe(CSVProperties(csv, pkg))
	traits.Version = csv.Spec.Version.Version
	annotation, ok := csv.Annotations[naming.Properties]
	if !ok {
		return traits, nil
	}
	var list PropertyList
	err := json.Unmarshal([]byte(annotation), &list)
	described, describeErr := Describe(list.Properties)
	if err = cmp.Or(err, describeErr); err != nil {
		return traits, fmt.Errorf("annotation %s of %s: %w", naming.Properties, csv.Name, err)
	}
	if described.Package == "" {
		described.Version = traits.Version
	}
	return described, nil
}
