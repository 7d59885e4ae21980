package operator

import (
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// maxOperatorsPerObject bounds what one CSV or CRD can add to the cluster, since a tenant's bundle chooses its labels.
// A CRD that many installs share has more labels than this, but each of those installs has a Subscription.
const maxOperatorsPerObject = 5

// keepsOperator reports whether a component is a reason for the Operator of that label to stay.
// Operators are cluster-scoped, so a label that any tenant can write is no such reason.
func keepsOperator(component client.Object, label string) bool {
	switch typed := component.(type) {
	case *v1alpha1.Subscription:
		return typed.Spec != nil && label == naming.ComponentLabel(typed.Spec.Package+"."+typed.Namespace)
	case *kube.CSV:
		return true
	default:
		return component.GetNamespace() == ""
	}
}

// makesOperator reports whether a component is a reason to create the Operator of that label.
func makesOperator(component client.Object, label string) bool {
	_, isSubscription := component.(*v1alpha1.Subscription)
	return keepsOperator(component, label) && (isSubscription || !hasTooManyLabels(component))
}

// hasTooManyLabels stops counting early, because it is called once for each of the labels.
func hasTooManyLabels(component client.Object) bool {
	var count int
	for key := range component.GetLabels() {
		if strings.HasPrefix(key, naming.ComponentPrefix) {
			count++
		}
		if count > maxOperatorsPerObject {
			return true
		}
	}
	return false
}
