package render

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
)

// CheckWebhooks refuses webhooks that could lock Davit, or an administrator, out of removing them.
func CheckWebhooks(csv *v1alpha1.ClusterServiceVersion) error {
	names := sets.New[string]()
	for _, webhook := range csv.Spec.WebhookDefinitions {
		if names.Has(webhook.GenerateName) {
			return errors.New("CSV contains repeated WebhookDescription name")
		}
		names.Insert(webhook.GenerateName)
		for _, rule := range webhook.Rules {
			switch {
			case slices.Contains(rule.APIGroups, "*"):
				return errors.New("webhook rules cannot include all groups")
			case slices.Contains(rule.APIGroups, v1alpha1.GroupName):
				return errors.New("webhook rules cannot include the OLM group")
			case slices.Contains(rule.APIGroups, admissionv1.GroupName) && slices.ContainsFunc(rule.Resources, coversWebhooks):
				return errors.New("webhook rules cannot include MutatingWebhookConfiguration or ValidatingWebhookConfiguration resources")
			}
		}
	}
	return nil
}

func coversWebhooks(resource string) bool {
	resource, _, _ = strings.Cut(strings.ToLower(resource), "/")
	return slices.Contains([]string{"*", "mutatingwebhookconfiguration", "validatingwebhookconfiguration"}, strings.TrimSuffix(resource, "s"))
}

// CheckConversion refuses a conversion webhook that its CSV cannot offer to the whole cluster.
func CheckConversion(csv *v1alpha1.ClusterServiceVersion, webhook v1alpha1.WebhookDescription) error {
	var supported []v1alpha1.InstallModeType
	for _, mode := range csv.Spec.InstallModes {
		if mode.Supported {
			supported = append(supported, mode.Type)
		}
	}
	if !slices.Equal(supported, []v1alpha1.InstallModeType{v1alpha1.InstallModeTypeAllNamespaces}) {
		return errors.New("a CSV with a conversion webhook must support the AllNamespaces install mode and no other")
	}
	if len(webhook.ConversionCRDs) == 0 {
		return fmt.Errorf("conversion webhook %s lists no conversionCRDs", webhook.GenerateName)
	}
	for _, crd := range webhook.ConversionCRDs {
		if !csv.OwnsCRD(crd) {
			return fmt.Errorf("conversion webhook %s names CRD %s, which the CSV does not own", webhook.GenerateName, crd)
		}
	}
	return nil
}

// ConvertedCRDs names the CRDs that a CSV's webhooks convert.
func ConvertedCRDs(csv *v1alpha1.ClusterServiceVersion) []string {
	var names []string
	for _, webhook := range csv.Spec.WebhookDefinitions {
		if webhook.Type == v1alpha1.ConversionWebhook {
			names = append(names, webhook.ConversionCRDs...)
		}
	}
	return names
}

// Conversion is the spec.conversion of a webhook's CRDs.
func Conversion(namespace string, webhook v1alpha1.WebhookDescription, caBundle []byte) *extensionsv1.CustomResourceConversion {
	return &extensionsv1.CustomResourceConversion{
		Strategy: extensionsv1.WebhookConverter,
		Webhook: &extensionsv1.WebhookConversion{
			ConversionReviewVersions: webhook.AdmissionReviewVersions,
			ClientConfig: &extensionsv1.WebhookClientConfig{CABundle: caBundle, Service: &extensionsv1.ServiceReference{
				Namespace: namespace, Name: ServiceName(webhook.DeploymentName),
				Path: cmp.Or(webhook.WebhookPath, new("/")), Port: new(cmp.Or(webhook.ContainerPort, defaultPort)),
			}},
		},
	}
}

// Admission is the configuration of a validating or mutating webhook. Its name is derived from its
// CSV, so that a repeated write cannot make a second one.
func Admission(csv *v1alpha1.ClusterServiceVersion, described v1alpha1.WebhookDescription, group *operatorsv1.OperatorGroup, caBundle []byte) (client.Object, error) {
	selector, err := group.NamespaceLabelSelector()
	if err != nil {
		return nil, err
	}
	selector = cmp.Or(selector, &metav1.LabelSelector{})
	meta := labelled(csv, "", described.GenerateName+"-"+naming.FNV(string(csv.UID)))
	meta.GenerateName = described.GenerateName + "-"
	meta.Labels[naming.WebhookName] = naming.LabelValue(described.GenerateName)
	meta.Labels[naming.WebhookHash] = naming.HashJSON(described)

	webhook := described.DeepCopy()
	webhook.ContainerPort = cmp.Or(webhook.ContainerPort, defaultPort)
	if webhook.Type == v1alpha1.MutatingAdmissionWebhook {
		hook := webhook.GetMutatingWebhook(csv.Namespace, selector, caBundle)
		hook.ClientConfig.Service.Name = ServiceName(webhook.DeploymentName)
		return &admissionv1.MutatingWebhookConfiguration{ObjectMeta: meta, Webhooks: []admissionv1.MutatingWebhook{hook}}, nil
	}
	hook := webhook.GetValidatingWebhook(csv.Namespace, selector, caBundle)
	hook.ClientConfig.Service.Name = ServiceName(webhook.DeploymentName)
	return &admissionv1.ValidatingWebhookConfiguration{ObjectMeta: meta, Webhooks: []admissionv1.ValidatingWebhook{hook}}, nil
}
