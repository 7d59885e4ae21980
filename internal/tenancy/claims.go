package tenancy

import (
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"k8s.io/apimachinery/pkg/util/sets"

	"davit.dev/davit/internal/bundle"
)

// APIs is a set of API keys.
type APIs = sets.Set[string]

// Provided lists the APIs that a CSV owns.
func Provided(csv *v1alpha1.ClusterServiceVersion) APIs {
	apis := APIs{}
	for _, api := range bundle.ProvidedAPIs(csv) {
		apis.Insert(api.Key())
	}
	return apis
}

// Claimed reads a group's olm.providedAPIs.
func Claimed(group *operatorsv1.OperatorGroup) APIs {
	joined := strings.ReplaceAll(group.Annotations[operatorsv1.OperatorGroupProvidedAPIsAnnotationKey], " ", "")
	return sets.New(strings.Split(joined, ",")...).Delete("")
}

// SetClaimed writes a group's olm.providedAPIs.
func SetClaimed(group *operatorsv1.OperatorGroup, apis APIs) {
	if group.Annotations == nil {
		group.Annotations = map[string]string{}
	}
	group.Annotations[operatorsv1.OperatorGroupProvidedAPIsAnnotationKey] = strings.Join(sets.List(apis), ",")
}

// Intersect reports whether two groups reach a common namespace, their own included.
func Intersect(a, b *operatorsv1.OperatorGroup) bool {
	first, second := Targets(a.Status.Namespaces), Targets(b.Status.Namespaces)
	switch {
	case len(first) == 0 || len(second) == 0:
		return false
	case first.All() || second.All():
		return true
	}
	return sets.New(first...).Insert(a.Namespace).HasAny(append(slices.Clone(second), b.Namespace)...)
}

// Claim decides whether a group may provide a CSV's APIs, and returns what it is to claim from now on.
// Rivals are the other groups that claim any of them.
func Claim(group *operatorsv1.OperatorGroup, apis APIs, rivals []*operatorsv1.OperatorGroup) (APIs, *Refusal) {
	claimed := Claimed(group)
	holds := claimed.IsSuperset(apis)
	contested := slices.ContainsFunc(rivals, func(rival *operatorsv1.OperatorGroup) bool {
		return rival.UID != group.UID && Intersect(group, rival) && (!holds || yields(group, rival))
	})
	switch static := group.Spec.StaticProvidedAPIs; {
	case holds && !contested:
		return claimed, nil
	case static && holds == contested:
		return claimed, &Refusal{v1alpha1.CSVReasonCannotModifyStaticOperatorGroupProvidedAPIs, "static provided api operatorgroup cannot be modified by these apis"}
	case !contested:
		return claimed.Union(apis), nil
	case holds:
		claimed = claimed.Difference(apis)
	}
	return claimed, &Refusal{v1alpha1.CSVReasonInterOperatorGroupOwnerConflict, "intersecting operatorgroups provide the same apis"}
}

// yields settles which of two groups that both hold a claim gives it up: the one whose targets changed last.
func yields(group, rival *operatorsv1.OperatorGroup) bool {
	mine, theirs := group.Status.LastUpdated, rival.Status.LastUpdated
	switch {
	case group.Spec.StaticProvidedAPIs || rival.Spec.StaticProvidedAPIs:
		return rival.Spec.StaticProvidedAPIs
	case !mine.Equal(theirs):
		return theirs.Before(mine)
	case group.Generation != rival.Generation: // The times are whole seconds.
		return group.Generation > rival.Generation
	}
	return group.UID > rival.UID
}
