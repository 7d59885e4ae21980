package resolve

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/blang/semver/v4"
	"github.com/operator-framework/api/pkg/constraints"

	"davit.dev/davit/internal/bundle"
)

// requirement is something that one single bundle must be or provide.
type requirement struct {
	text    string
	matches func(*bundle.Traits) bool
	// pkg and api, where set, narrow the search.
	pkg string
	api *bundle.API
}

// Malformed says why a requirement cannot be read, or is nil.
func Malformed(required bundle.Property) error {
	_, err := parseRequirement(required)
	return err
}

// Needs reports whether the provider meets one of the dependent's requirements.
func Needs(dependent, provider bundle.Traits) bool {
	defer atLimit(errTooCostly, func() {})
	return slices.ContainsFunc(dependent.Properties, func(property bundle.Property) bool {
		if !bundle.IsRequirement(property) {
			return false
		}
		required, err := parseRequirement(property)
		// A negated constraint is met by anything at all.
		return err == nil && required.matches(&provider) && !required.matches(&bundle.Traits{})
	})
}

func parseRequirement(property bundle.Property) (requirement, error) {
	switch property.Type {
	case bundle.TypeAPIRequired:
		var api bundle.API
		err := json.Unmarshal(property.Value, &api)
		return needAPI(api), err
	case bundle.TypePackageRequired:
		var value bundle.PackageValue
		if err := json.Unmarshal(property.Value, &value); err != nil {
			return requirement{}, err
		}
		return needPackage(value.PackageName, value.VersionRange)
	case bundle.TypeLabelRequired:
		var value bundle.LabelValue
		err := json.Unmarshal(property.Value, &value)
		return requirement{
			text:    "with label " + value.Label,
			matches: func(t *bundle.Traits) bool { return slices.Contains(t.Labels, value.Label) },
		}, err
	}
	constraint, err := constraints.Parse(property.Value)
	if err != nil {
		return requirement{}, err
	}
	return needConstraint(constraint)
}

func needAPI(api bundle.API) requirement {
	return requirement{
		text:    fmt.Sprintf("providing an API with group: %s, version: %s, kind: %s", api.Group, api.Version, api.Kind),
		matches: func(t *bundle.Traits) bool { return t.Provides(api) },
		api:     &api,
	}
}

func needPackage(name, versions string) (requirement, error) {
	inRange, err := semver.ParseRange(versions)
	return requirement{
		text:    fmt.Sprintf("with package: %s and with version in range: %s", name, versions),
		matches: func(t *bundle.Traits) bool { return t.Package == name && inRange(t.Version) },
		pkg:     name,
	}, err
}

func needConstraint(c constraints.Constraint) (requirement, error) {
	switch {
	case c.GVK != nil:
		return needAPI(bundle.API{Group: c.GVK.Group, Version: c.GVK.Version, Kind: c.GVK.Kind}), nil
	case c.Package != nil:
		return needPackage(c.Package.PackageName, c.Package.VersionRange)
	case c.Cel != nil:
		return needRule(c.Cel.Rule, c.FailureMessage)
	case c.All != nil:
		return needCompound("all", c.All, func(matched, of int) bool { return matched == of })
	case c.Any != nil:
		return needCompound("any", c.Any, func(matched, _ int) bool { return matched > 0 })
	case c.Not != nil:
		return needCompound("none", c.Not, func(matched, _ int) bool { return matched == 0 })
	}
	return requirement{}, errors.New("the constraint is empty")
}

func needCompound(word string, compound *constraints.CompoundConstraint, enough func(matched, of int) bool) (requirement, error) {
	var parts []requirement
	var texts []string
	for _, constraint := range compound.Constraints {
		part, err := needConstraint(constraint)
		if err != nil {
			return requirement{}, err
		}
		parts, texts = append(parts, part), append(texts, part.text)
	}
	return requirement{
		text: fmt.Sprintf("that is %s of (%s)", word, strings.Join(texts, "; ")),
		matches: func(t *bundle.Traits) bool {
			matched := 0
			for _, part := range parts {
				if part.matches(t) {
					matched++
				}
			}
			return enough(matched, len(parts))
		},
	}, nil
}
