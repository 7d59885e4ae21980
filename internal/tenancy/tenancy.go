// Package tenancy holds the rules of OperatorGroups: their targets, their members and their claims to APIs.
package tenancy

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"
)

// Targets is a sorted list of namespaces. The single name "" means all.
type Targets []string

// All reports whether every namespace is a target.
func (t Targets) All() bool { return len(t) == 1 && t[0] == metav1.NamespaceAll }

// Has reports whether the namespace is a target.
func (t Targets) Has(namespace string) bool { return t.All() || slices.Contains(t, namespace) }

// TargetsOf reads a group's status.
func TargetsOf(group *operatorsv1.OperatorGroup) Targets {
	return slices.Sorted(slices.Values(group.Status.Namespaces))
}

// MemberTargets reads the targets that a CSV is annotated with, if any.
func MemberTargets(csv metav1.Object) Targets {
	joined, ok := csv.GetAnnotations()[operatorsv1.OperatorGroupTargetsAnnotationKey]
	if !ok {
		return nil
	}
	return strings.Split(joined, ",")
}

// HasSelector reports whether a group's targets follow the labels of namespaces.
func HasSelector(group *operatorsv1.OperatorGroup) bool {
	selector := group.Spec.Selector
	return len(group.Spec.TargetNamespaces) == 0 && selector != nil && len(selector.MatchLabels)+len(selector.MatchExpressions) > 0
}

// Select works out a group's targets from its spec.
func Select[N metav1.Object](group *operatorsv1.OperatorGroup, namespaces func() []N) (Targets, error) {
	if listed := group.Spec.TargetNamespaces; len(listed) > 0 {
		if slices.Contains(listed, metav1.NamespaceAll) {
			return nil, errors.New("spec.targetNamespaces holds an empty name; leave the list out to target all namespaces")
		}
		return sets.List(sets.New(listed...)), nil
	}
	if !HasSelector(group) {
		return Targets{metav1.NamespaceAll}, nil
	}
	selector, err := metav1.LabelSelectorAsSelector(group.Spec.Selector)
	if err != nil {
		return nil, fmt.Errorf("spec.selector: %w", err)
	}
	var targets Targets
	for _, namespace := range namespaces() {
		if selector.Matches(labels.Set(namespace.GetLabels())) {
			targets = append(targets, namespace.GetName())
		}
	}
	slices.Sort(targets)
	return targets, nil
}

// MemberAnnotations are what a group puts on each CSV of its namespace.
func MemberAnnotations(group *operatorsv1.OperatorGroup) map[string]string {
	annotations := map[string]string{
		operatorsv1.OperatorGroupAnnotationKey:          group.Name,
		operatorsv1.OperatorGroupNamespaceAnnotationKey: group.Namespace,
	}
	// An empty value would mean all namespaces, which a group without targets must not say.
	if targets := TargetsOf(group); len(targets) > 0 {
		annotations[operatorsv1.OperatorGroupTargetsAnnotationKey] = strings.Join(targets, ",")
	}
	return annotations
}

// IsScoped reports whether the groups of a namespace are exactly one, which names a service account.
func IsScoped(groups []*operatorsv1.OperatorGroup) bool {
	return len(groups) == 1 && groups[0].Spec.ServiceAccountName != ""
}

// FailsForward reports whether a failed upgrade may be superseded.
func FailsForward(group *operatorsv1.OperatorGroup) bool {
	return group.UpgradeStrategy() == operatorsv1.UpgradeStrategyUnsafeFailForward
}

// Refusal is why a CSV cannot be a member of its namespace's group.
type Refusal struct {
	Reason  v1alpha1.ConditionReason
	Message string
}

// Refused reports whether a CSV's reason is that of a Refusal.
func Refused(reason v1alpha1.ConditionReason) bool {
	switch reason {
	case v1alpha1.CSVReasonNoOperatorGroup, v1alpha1.CSVReasonTooManyOperatorGroups, v1alpha1.CSVReasonNoTargetNamespaces,
		v1alpha1.CSVReasonInvalidInstallModes, v1alpha1.CSVReasonUnsupportedOperatorGroup:
		return true
	}
	return LostClaim(reason)
}

// LostClaim reports whether a CSV's reason says that its APIs are not its group's to provide.
func LostClaim(reason v1alpha1.ConditionReason) bool {
	return reason == v1alpha1.CSVReasonInterOperatorGroupOwnerConflict || reason == v1alpha1.CSVReasonCannotModifyStaticOperatorGroupProvidedAPIs
}

// Admit checks a CSV against the groups of its namespace, leaving claims to APIs aside.
func Admit(csv *v1alpha1.ClusterServiceVersion, groups []*operatorsv1.OperatorGroup) *Refusal {
	switch {
	case len(groups) == 0:
		return &Refusal{v1alpha1.CSVReasonNoOperatorGroup, "csv in namespace with no operatorgroups"}
	case len(groups) > 1:
		return &Refusal{v1alpha1.CSVReasonTooManyOperatorGroups, "csv created in namespace with multiple operatorgroups, can't pick one automatically"}
	case len(groups[0].Status.Namespaces) == 0:
		return &Refusal{v1alpha1.CSVReasonNoTargetNamespaces, "no targetNamespaces are matched operatorgroups namespace selection"}
	}
	modes, err := v1alpha1.NewInstallModeSet(csv.Spec.InstallModes)
	if err != nil {
		return &Refusal{v1alpha1.CSVReasonInvalidInstallModes, err.Error()}
	}
	if err := modes.Supports(csv.Namespace, TargetsOf(groups[0])); err != nil {
		return &Refusal{v1alpha1.CSVReasonUnsupportedOperatorGroup, err.Error()}
	}
	return nil
}
