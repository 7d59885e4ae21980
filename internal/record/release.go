package record

import (
	"slices"

	"github.com/blang/semver/v4"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/resolve"
)

// Release is one version of an operator, with all that it takes to install it again.
type Release struct {
	Name       string            `json:"name"`
	Version    semver.Version    `json:"operatorVersion,omitzero"`
	Properties []bundle.Property `json:"properties,omitempty"`
	// Image is the bundle's reference by digest. Inline content has none.
	Image string `json:"image,omitempty"`
	// Content names the Secrets that hold its objects. A release that no plan of Davit's installed has none.
	Content []string `json:"content,omitempty"`
	// Vouched says that no tenant of a scoped group chose those objects. It is kept so that a rollback needs no catalog to tell.
	Vouched bool `json:"vouched,omitempty"`
	// Failed are the upgrades from it that never became healthy.
	Failed []resolve.Origin `json:"failed,omitempty"`
}

// ReleaseOf is what a CSV says of itself.
func ReleaseOf(csv *kube.CSV) Release {
	traits, _ := bundle.InstalledTraits(csv, "")
	return Release{Name: csv.Name, Version: traits.Version, Properties: traits.Properties}
}

// Origin names the release to the resolver.
func (r Release) Origin() resolve.Origin { return resolve.Origin{Name: r.Name, Version: r.Version} }

// Lineage is a release's standing.
type Lineage struct {
	Release
	// Healthy says that it has run well for long enough, whatever became of it since.
	Healthy bool `json:"healthy,omitempty"`
	// LastHealthy is the last version before it that did.
	LastHealthy *Release `json:"lastHealthy,omitempty"`
}

// LineageOf reads a CSV's record or, if it has none, makes do with what the cluster shows.
func LineageOf(c *kube.Cluster, csv *kube.CSV) (Lineage, error) {
	if recorded, err := Of(c, csv); err != nil {
		return Lineage{}, err
	} else if recorded != nil {
		recorded.Vouched = recorded.IsVouched()
		return recorded.Lineage, nil
	}
	lineage := Lineage{Release: ReleaseOf(csv), Healthy: slices.ContainsFunc(csv.Status.Conditions, func(past v1alpha1.ClusterServiceVersionCondition) bool {
		return past.Phase == v1alpha1.CSVPhaseSucceeded
	})}
	if ancestors := c.Ancestors(csv); len(ancestors) > 0 {
		lineage.LastHealthy = new(ReleaseOf(ancestors[len(ancestors)-1]))
	}
	return lineage, nil
}

// Upgraded is the lineage of a release that takes this one's place.
func (l Lineage) Upgraded(next Release) Lineage {
	return Lineage{Release: next, LastHealthy: l.fallback(next.Name)}
}

// Downgraded is the lineage of an earlier release that takes this one's place.
func (l Lineage) Downgraded(earlier Release) Lineage {
	if fallback := l.fallback(""); fallback != nil && fallback.Name == earlier.Name {
		earlier.Failed = fallback.Failed
	}
	return Lineage{Release: earlier}
}

// fallback is the last healthy release once this one is given up. The upgrade that is being tried no longer counts as failed.
func (l Lineage) fallback(tried string) *Release {
	release := l.Release
	if !l.Healthy {
		if l.LastHealthy == nil {
			return nil
		}
		release = *l.LastHealthy
		release.Failed = append(slices.Clone(release.Failed), l.Origin())
	}
	release.Failed = slices.DeleteFunc(slices.Clone(release.Failed), func(failed resolve.Origin) bool { return failed.Name == tried })
	return &release
}
