// Package requirement puts questions about a single requirement to the resolver, so that none is read in two ways.
package requirement

import (
	"errors"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/resolve"
)

// asker is a name that no package can have.
const asker = "(asker)"

// ask resolves a bundle that has this requirement and nothing else, beside operators that run.
func ask(required bundle.Property, running ...resolve.Installed) error {
	index := catalog.Single(asker, bundle.Traits{Package: asker, Properties: []bundle.Property{required}})
	problem := resolve.Problem{Catalogs: []*resolve.Catalog{{Index: index}}, Wants: []resolve.Want{{Name: asker, Package: asker}}, Shared: running}
	return resolve.Resolve(problem).Outcomes[asker].Err
}

// Malformed says why the resolver cannot read a requirement, or is nil.
func Malformed(required bundle.Property) error {
	if unreadable, is := errors.AsType[*resolve.Unreadable](ask(required)); is {
		return errors.Unwrap(unreadable.Cause)
	}
	return nil
}

// Needs reports whether the provider meets one of the dependent's requirements.
func Needs(dependent, provider bundle.Traits) bool {
	for _, property := range dependent.Properties {
		// A negated constraint is met with no provider at all.
		if bundle.IsRequirement(property) && ask(property, resolve.Installed{Name: "provider", Traits: provider}) == nil && ask(property) != nil {
			return true
		}
	}
	return false
}
