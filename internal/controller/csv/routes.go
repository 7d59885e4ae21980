package csv

import (
	"context"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/tuning"
)

// route is one way in which the API server calls a Deployment: an APIService, an admission webhook or a CRD's conversion.
type route struct {
	kind, name, deployment string
	liveCA                 []byte
	// current says that the live route is the CSV's and as described, its CA aside.
	current bool
	// inherited says that an earlier version still serves it, so it stays there until the Deployment is ready.
	inherited bool
	// elsewhere says that the earlier version does so behind another Service.
	elsewhere bool
	ceded     bool
	// refused says why the route must not be written, if so.
	refused error
	// object is the admission configuration in use, if any.
	object client.Object
	write  func(ctx context.Context, caBundle []byte) error
}

func (p *pass) findRoutes(ctx context.Context) error {
	p.routes = nil
	for _, api := range p.csv.GetOwnedAPIServiceDescriptions() {
		p.routes = append(p.routes, p.apiRoute(api))
	}
	for _, webhook := range p.csv.Spec.WebhookDefinitions {
		if webhook.Type != v1alpha1.ConversionWebhook {
			p.routes = append(p.routes, p.admissionRoute(webhook))
			continue
		}
		if err := render.CheckConversion(p.csv, webhook); err != nil {
			p.routes = append(p.routes, &route{kind: "conversion webhook", name: webhook.GenerateName, deployment: webhook.DeploymentName, refused: err})
			continue
		}
		for _, name := range webhook.ConversionCRDs {
			crd, err := p.CRD(ctx, name)
			if err != nil {
				return err
			}
			if crd != nil {
				p.routes = append(p.routes, p.conversionRoute(webhook, crd))
			}
		}
	}
	return nil
}

// servedByAncestor reports whether a Service is one that an earlier version has not handed over.
func (p *pass) servedByAncestor(namespace, service string) bool {
	live := p.Services.Get(namespace, service)
	return live != nil && isOneOf(naming.OwnerOf(live), p.ancestors)
}

func (p *pass) apiRoute(api v1alpha1.APIServiceDescription) *route {
	r := &route{kind: apiServiceKind.Kind, name: api.GetName(), deployment: api.DeploymentName}
	r.write = func(ctx context.Context, caBundle []byte) error {
		desired := render.APIService(p.csv, api, caBundle)
		if config := tuning.Of(p.Cluster, p.csv, p.Deployments.Get(p.csv.Namespace, api.DeploymentName)).Config; config != nil {
			desired.Annotations = config.Annotations
		}
		return p.writer(p.csv).Ensure(ctx, install.Install, []client.Object{desired}, keepPriorities)
	}
	if live := p.APIServices.Get("", r.name); live != nil {
		wanted := render.APIService(p.csv, api, nil).Spec.Service
		r.liveCA, r.ceded = live.Spec.CABundle, isOneOf(naming.OwnerOf(live), p.descendants)
		r.current = naming.OwnerOf(live) == naming.CSVOwner(p.csv) && kube.Same(live.Spec.Service, wanted)
		if service := live.Spec.Service; service != nil && isOneOf(naming.OwnerOf(live), p.ancestors) {
			r.elsewhere = service.Name != wanted.Name && p.servedByAncestor(service.Namespace, service.Name)
			r.inherited = r.elsewhere || service.Name == wanted.Name && !kube.Same(service, wanted)
		}
	}
	return r
}

// keepPriorities leaves an APIService's priorities to the administrator once it exists.
func keepPriorities(desired, live *unstructured.Unstructured) error {
	if live != nil {
		for _, field := range []string{"groupPriorityMinimum", "versionPriority"} {
			desired.Object["spec"].(map[string]any)[field] = live.Object["spec"].(map[string]any)[field]
		}
	}
	return nil
}

func (c *controller) admissionConfigurations(owner naming.Owner) []client.Object {
	return slices.Concat(c.Validating.Untyped().OwnedBy(owner), c.Mutating.Untyped().OwnedBy(owner))
}

func (p *pass) admissionRoute(webhook v1alpha1.WebhookDescription) *route {
	r := &route{kind: string(webhook.Type), name: webhook.GenerateName, deployment: webhook.DeploymentName}
	find := func(csv *kube.CSV) (client.Object, admissionv1.WebhookClientConfig) {
		for _, live := range p.admissionConfigurations(naming.CSVOwner(csv)) {
			if config, kind := clientConfig(live); kind == webhook.Type && live.GetLabels()[naming.WebhookName] == naming.LabelValue(webhook.GenerateName) {
				return live, config
			}
		}
		return nil, admissionv1.WebhookClientConfig{}
	}
	if live, config := find(p.csv); live != nil {
		r.object, r.liveCA, r.current = live, config.CABundle, live.GetLabels()[naming.WebhookHash] == naming.HashJSON(webhook)
	} else if len(p.ancestors) > 0 && p.status.Phase != v1alpha1.CSVPhaseSucceeded {
		earlier, config := find(p.ancestors[0])
		r.inherited, r.liveCA = earlier != nil, config.CABundle
		r.elsewhere = config.Service != nil && config.Service.Name != render.ServiceName(webhook.DeploymentName)
	}
	r.write = func(ctx context.Context, caBundle []byte) error {
		desired, err := render.Admission(p.csv, webhook, p.group, caBundle)
		if err != nil {
			return err
		}
		if r.object != nil {
			desired.SetName(r.object.GetName()) // OLM's have random names.
		}
		r.object = desired
		return p.writer(p.csv).Ensure(ctx, install.Install, []client.Object{desired})
	}
	return r
}

func clientConfig(configuration client.Object) (config admissionv1.WebhookClientConfig, kind v1alpha1.WebhookAdmissionType) {
	switch typed := configuration.(type) {
	case *admissionv1.ValidatingWebhookConfiguration:
		kind = v1alpha1.ValidatingAdmissionWebhook
		if len(typed.Webhooks) > 0 {
			config = typed.Webhooks[0].ClientConfig
		}
	case *admissionv1.MutatingWebhookConfiguration:
		kind = v1alpha1.MutatingAdmissionWebhook
		if len(typed.Webhooks) > 0 {
			config = typed.Webhooks[0].ClientConfig
		}
	}
	return config, kind
}
