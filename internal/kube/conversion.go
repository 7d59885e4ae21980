package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	k8sjson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/utils/ptr"
)

// Convert asks the Service behind a conversion webhook what it would make of some objects. The request goes through the
// API server's proxy, so it takes the way that the API server's own do, and carries no credential. The error holds no
// text of the converter's, which could quote another tenant's object.
func (c *Cluster) Convert(ctx context.Context, webhook *extensionsv1.WebhookConversion, objects []unstructured.Unstructured, apiVersion string) ([]unstructured.Unstructured, error) {
	review := extensionsv1.ConversionReview{
		TypeMeta: metav1.TypeMeta{APIVersion: extensionsv1.SchemeGroupVersion.String(), Kind: "ConversionReview"},
		Request:  &extensionsv1.ConversionRequest{UID: uuid.NewUUID(), DesiredAPIVersion: apiVersion},
	}
	if !slices.Contains(webhook.ConversionReviewVersions, "v1") {
		review.APIVersion = extensionsv1.GroupName + "/v1beta1" // It has the same fields.
	}
	for i := range objects {
		review.Request.Objects = append(review.Request.Objects, runtime.RawExtension{Object: &objects[i]})
	}
	service := webhook.ClientConfig.Service
	request := c.core.RESTClient().Post().Namespace(service.Namespace).Resource("services").SubResource("proxy").
		Name(fmt.Sprintf("https:%s:%d", service.Name, ptr.Deref(service.Port, 443))).Suffix(ptr.Deref(service.Path, ""))
	body, err := withJSON(request, review).SetHeader("Accept", runtime.ContentTypeJSON).DoRaw(ctx)
	if err != nil {
		reason := cmp.Or(apierrors.ReasonForError(err), "no reason given")
		return nil, fmt.Errorf("service %s/%s does not answer (%s)", service.Namespace, service.Name, reason)
	}
	var answer struct {
		Response struct {
			Objects []map[string]any `json:"convertedObjects"`
			Result  metav1.Status    `json:"result"`
		} `json:"response"`
	}
	err = k8sjson.Unmarshal(body, &answer)
	complete := len(answer.Response.Objects) == len(objects) &&
		!slices.ContainsFunc(answer.Response.Objects, func(object map[string]any) bool { return object == nil })
	if err != nil || answer.Response.Result.Status != metav1.StatusSuccess || !complete {
		return nil, errors.New("it fails to convert the stored objects to " + apiVersion)
	}
	converted := make([]unstructured.Unstructured, len(objects))
	for i, object := range answer.Response.Objects {
		converted[i].Object = object
	}
	return converted, nil
}
