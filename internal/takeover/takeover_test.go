package takeover

import (
	"testing"

	. "github.com/onsi/gomega"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/settings"
)

func TestOnlyAHoldThatIsMeantToLastMakesASubscriptionManualOnTheWayBack(t *testing.T) {
	for _, test := range []struct {
		mark, reason string
		manual       bool
	}{
		{"", settings.Running, true},
		{heldForSwap, settings.RequiresApproval, true},
		{heldForSwap, "", false}, // The takeover was cut short.
		{heldAsFrozen, settings.RequiresApproval, false},
	} {
		subscription := &v1alpha1.Subscription{Spec: &v1alpha1.SubscriptionSpec{}}
		subscription.Annotations = map[string]string{settings.Hold: "true", holdMark: test.mark}
		subscription.Status.SetCondition(v1alpha1.SubscriptionCondition{Type: settings.Ready, Reason: test.reason})
		NewWithT(t).Expect(restrained(subscription)).To(Equal(test.manual), "%+v", test)
	}
}

func TestTheGlobalCatalogNamespaceIsTheOneThatOLMUses(t *testing.T) {
	for want, container := range map[string]corev1.Container{
		"flagged": {Args: []string{"--debug", "-namespace", "flagged"}},
		"own":     {Args: []string{"--namespace=$(OPERATOR_NAMESPACE)"}},
		"set":     {Args: []string{"--namespace=flagged"}, Env: []corev1.EnvVar{{Name: "GLOBAL_CATALOG_NAMESPACE", Value: "set"}}},
	} {
		deployment := &appsv1.Deployment{}
		container.Command = []string{"/bin/catalog"}
		deployment.Spec.Template.Spec.Containers = []corev1.Container{container}
		survey := &Survey{Namespace: "own", Controllers: map[string]*appsv1.Deployment{naming.CatalogProgram: deployment}}
		NewWithT(t).Expect(survey.globalNamespace()).To(Equal(want))
	}
}
