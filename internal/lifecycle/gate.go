package lifecycle

import (
	"fmt"
	"slices"
	"time"

	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	operatorsv2 "github.com/operator-framework/api/pkg/operators/v2"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// ExpectsReport annotates the OperatorCondition of a version whose forerunner wrote its own.
	ExpectsReport = "davit.dev/expects-report"
	// ReportWindow is how long such a version gets, once it runs, to say whether it may be upgraded.
	ReportWindow = 30 * time.Second
)

// ReportDue is when an operator that is expected to write its condition, and has not, is upgraded anyway. It is zero for any other.
func ReportDue(csv *olm.ClusterServiceVersion, condition *operatorsv2.OperatorCondition) time.Time {
	if condition == nil || condition.Annotations[ExpectsReport] == "" || len(condition.Spec.Conditions)+len(condition.Spec.Overrides) > 0 {
		return time.Time{}
	}
	for _, past := range csv.Status.Conditions {
		if past.Phase == olm.CSVPhaseSucceeded && past.LastTransitionTime != nil {
			return past.LastTransitionTime.Add(ReportWindow)
		}
	}
	return time.Time{}
}

// UpgradeBlock says why an operator's condition forbids its upgrade. The condition may be nil.
func UpgradeBlock(condition *operatorsv2.OperatorCondition) string {
	if condition == nil {
		return ""
	}
	if override := meta.FindStatusCondition(condition.Spec.Overrides, operatorsv2.Upgradeable); override != nil {
		if override.Status == metav1.ConditionTrue {
			return ""
		}
		return fmt.Sprintf("an override on OperatorCondition %s says: %s", condition.Name, override.Message)
	}
	// The spec is read too, since the status may not have caught up with it.
	for _, reported := range slices.Concat(condition.Spec.Conditions, condition.Status.Conditions) {
		if reported.Type == operatorsv2.Upgradeable && reported.Status == metav1.ConditionFalse {
			return fmt.Sprintf("OperatorCondition %s says: %s", condition.Name, reported.Message)
		}
	}
	if reported := meta.FindStatusCondition(condition.Status.Conditions, operatorsv2.Upgradeable); reported != nil && reported.ObservedGeneration != condition.Generation {
		return fmt.Sprintf("the status of OperatorCondition %s is outdated", condition.Name)
	}
	return ""
}
