package csv

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
)

func (p *pass) conversionRoute(webhook v1alpha1.WebhookDescription, crd *extensionsv1.CustomResourceDefinition) *route {
	r := &route{kind: "the conversion of CRD", name: crd.Name, deployment: webhook.DeploymentName}
	r.write = func(ctx context.Context, caBundle []byte) error {
		if crd.Spec.PreserveUnknownFields {
			return fmt.Errorf("CRD %s sets spec.preserveUnknownFields, so no webhook can convert it", crd.Name)
		}
		wanted := render.Conversion(p.csv.Namespace, webhook, caBundle)
		if kube.Same(crd.Spec.Conversion, wanted) && crd.Annotations[install.ConversionKept] == "" {
			return nil
		}
		return p.writer(p.csv).StartConversion(ctx, crd.Name, wanted)
	}
	service := install.ConversionService(crd)
	if service == nil {
		return r
	}
	r.liveCA = crd.Spec.Conversion.Webhook.ClientConfig.CABundle
	r.current = kube.Same(crd.Spec.Conversion, render.Conversion(p.csv.Namespace, webhook, r.liveCA))
	sameService := service.Namespace == p.csv.Namespace && service.Name == render.ServiceName(webhook.DeploymentName)
	r.elsewhere = !sameService && p.servedByAncestor(service.Namespace, service.Name)
	r.inherited = r.elsewhere || sameService && !r.current && install.Converts(p.ancestors, crd.Name)
	if live := p.Services.Get(service.Namespace, service.Name); live != nil {
		r.ceded = isOneOf(naming.OwnerOf(live), p.descendants) && install.Converts(p.descendants, crd.Name)
	}
	return r
}

// leavingConverter reports whether a CRD's converter is one that the CSV has run, and is about to go.
type leavingConverter func(crd *extensionsv1.CustomResourceDefinition) bool

// goesWith is for a CSV that is being deleted. A conversion that the operator set up itself outlasts an upgrade.
func (c *controller) goesWith(csv *kube.CSV) leavingConverter {
	var services []string
	for _, webhook := range csv.Spec.WebhookDefinitions {
		services = append(services, render.ServiceName(webhook.DeploymentName))
	}
	if len(services) == 0 {
		return nil
	}
	others := slices.DeleteFunc(c.Originals(csv.Namespace), func(other *kube.CSV) bool {
		return other.DeletionTimestamp != nil
	})
	return func(crd *extensionsv1.CustomResourceDefinition) bool {
		ends := install.Converts([]*kube.CSV{csv}, crd.Name) || c.Successor(csv) == nil
		return ends && callsOneOf(crd, csv.Namespace, services) && !install.Converts(others, crd.Name)
	}
}

// droppedConversions is for a running CSV, which may have been edited to have no conversion webhook any more.
func (p *pass) droppedConversions(services []string) leavingConverter {
	if len(services) == 0 {
		return nil
	}
	versions := slices.Concat([]*kube.CSV{p.csv}, p.ancestors, p.descendants)
	return func(crd *extensionsv1.CustomResourceDefinition) bool {
		if !callsOneOf(crd, p.csv.Namespace, services) || install.Converts(versions, crd.Name) {
			return false
		}
		isKept := crd.Annotations[install.ConversionKept] != ""
		return !isKept && !install.AwaitsCA(crd) && !install.ConversionIsOthers(crd)
	}
}

func callsOneOf(crd *extensionsv1.CustomResourceDefinition, namespace string, services []string) bool {
	service := install.ConversionService(crd)
	return service != nil && service.Namespace == namespace && slices.Contains(services, service.Name)
}

// stopConversions reports whether none of a CSV's CRDs needs a leaving converter any more. If not, the CSV gets another
// pass.
func (c *controller) stopConversions(ctx context.Context, csv *kube.CSV, leaving leavingConverter) (stopped bool, err error) {
	if leaving == nil {
		return true, nil
	}
	stopped = true
	for _, described := range csv.Spec.CustomResourceDefinitions.Owned {
		crd, err := c.CRD(ctx, described.Name)
		if crd != nil && leaving(crd) {
			err = c.writer(csv).StopConversion(ctx, crd.Name, leaving)
		}
		if migrating, is := errors.AsType[*install.Migrating](err); is {
			stopped = false
			c.loop.WakeAfter(client.ObjectKeyFromObject(csv), migrating.Wait)
		} else if err != nil {
			return false, err
		}
	}
	return stopped, nil
}
