package install

import (
	"context"

	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"

	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
)

// conversionPlan is what becomes of a CRD's conversion in an upgrade.
type conversionPlan struct {
	// wanted is what the upgrade writes. It never switches a webhook off: the CSV's controller does, when its server
	// goes.
	wanted *extensionsv1.CustomResourceConversion
	// ends says that the release which is being replaced converts the CRD, and that the new one does not.
	ends bool
	// awaitsRelease says that the storage version cannot move before the new release runs.
	awaitsRelease bool
	// carries says that a webhook takes the objects to the new storage version.
	carries bool
	// isDown says that the live converter has failed.
	isDown bool
}

// hasWebhook reports whether a webhook converts the CRD once the upgrade is over.
func (p conversionPlan) hasWebhook() bool { return isWebhook(p.wanted) && !p.ends }

func isWebhook(conversion *extensionsv1.CustomResourceConversion) bool {
	return conversion != nil && conversion.Strategy == extensionsv1.WebhookConverter
}

// planConversion takes the release, which is nil for a plan that holds no CSV.
func (w Writer) planConversion(live, next *crdcheck.CRD, release *kube.CSV) conversionPlan {
	p := conversionPlan{wanted: plannedConversion(release, next)}
	convertsNow := crdcheck.HasWebhook(live)
	if convertsNow {
		p.ends = !isWebhook(p.wanted) && w.webhookEnds(live, release)
		// Only a webhook that the CRD's own file names takes the place of the live one. A CSV re-points its own once it
		// is ready.
		if !isWebhook(p.wanted) || Converts([]*kube.CSV{release}, live.Name) || ConversionIsOthers(live) {
			p.wanted = live.Spec.Conversion
		}
	}
	storage := crdcheck.StorageVersion(next).Name
	present := crdcheck.VersionOf(live, storage)
	isServed := present != nil && present.Served
	liveConverterKnowsIt := convertsNow && isServed && live.Annotations[awaitsConverter] != storage
	switch {
	case storage == crdcheck.StorageVersion(live).Name, liveConverterKnowsIt:
		p.carries = convertsNow
	case isWebhook(p.wanted) && release != nil && !w.Runs():
		p.awaitsRelease, p.carries = true, p.hasWebhook()
	default:
		p.carries = convertsNow && p.hasWebhook()
	}
	return p
}

// webhookEnds reports whether a CRD's webhook is that of a release which this one replaces, and which alone has one.
func (w Writer) webhookEnds(live *crdcheck.CRD, release *kube.CSV) bool {
	if release == nil || Converts([]*kube.CSV{release}, live.Name) {
		return false
	}
	replaced := append(w.cluster.Ancestors(release), w.cluster.Original(release.Namespace, release.Spec.Replaces))
	return Converts(replaced, live.Name)
}

// converterOf returns nil for a CRD that no Service converts. A converter at a URL is out of Davit's reach.
func converterOf(c *kube.Cluster, crd *crdcheck.CRD) crdcheck.Converter {
	if ConversionService(crd) == nil {
		return nil
	}
	return func(ctx context.Context, objects crdcheck.Objects, version string) (crdcheck.Objects, error) {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		return c.Convert(ctx, crd.Spec.Conversion.Webhook, objects, crd.Spec.Group+"/"+version)
	}
}
