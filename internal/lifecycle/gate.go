package lifecycle

import (
	"fmt"
	"slices"

	operatorsv2 "github.com/operator-framework/api/pkg/operators/v2"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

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
