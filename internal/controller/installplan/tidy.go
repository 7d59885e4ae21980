package installplan

import (
	"context"
	"slices"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/plan"
)

// tidyCRD undoes what a plan that was cut short left on a CRD. The key's namespace is that plan's, if it is known.
func (c *controller) tidyCRD(ctx context.Context, key kube.Key) error {
	if key.Namespace == "" {
		return c.resumeCRD(ctx, key.Name)
	}
	// A plan names its CSV's converter in the CRD before that CSV exists.
	atWork := slices.ContainsFunc(c.Plans.In(key.Namespace), func(p *v1alpha1.InstallPlan) bool {
		return !plan.Finished(p)
	})
	if atWork && !c.Closing(key.Namespace) || install.Converts(c.Originals(key.Namespace), key.Name) {
		return nil
	}
	writer := install.WriterNamed(c.Cluster, kube.Key{Namespace: key.Namespace}, install.RightsUnder())
	return writer.StopConversion(ctx, key.Name, func(crd *crdcheck.CRD) bool {
		service := install.ConversionService(crd)
		return service != nil && service.Namespace == key.Namespace && install.AwaitsCA(crd) &&
			writer.WasShippedHere(crd) && !install.ConversionIsOthers(crd)
	})
}

// resumeCRD lets a CRD's objects be written again, once no plan is at work on it.
func (c *controller) resumeCRD(ctx context.Context, name string) error {
	_, group, _ := strings.Cut(name, ".")
	isWanted := func() bool {
		return slices.ContainsFunc(c.Plans.By(kube.ByAwaitedGroup, group), func(p *v1alpha1.InstallPlan) bool {
			return p.Spec.Approved && !plan.Finished(p) && slices.Contains(crdsOf(p), name)
		})
	}
	switch crd := c.CRDs.Get("", name); {
	case crd != nil && install.IsMigrating(crd) && !isWanted():
		return install.CancelMigration(ctx, c.Cluster, name, isWanted)
	case crd != nil && install.WritesArePaused(crd):
		return install.ResumeWrites(ctx, c.Cluster, name)
	}
	return nil
}

func crdsOf(p *v1alpha1.InstallPlan) (names []string) {
	for _, step := range p.Status.Plan {
		if step != nil && step.Resource.Kind == bundle.CRDKind {
			names = append(names, step.Resource.Name)
		}
	}
	return names
}

func (c *controller) watchForTidying() {
	c.CRDs.OnChange(func(_, after *kube.Metadata) {
		if after != nil && (install.WritesArePaused(after) || install.IsMigrating(after)) {
			c.tidying.WakeFor(after)
		}
	})
	c.Plans.OnChange(func(before, after *v1alpha1.InstallPlan) {
		if before == nil || plan.Finished(before) || after != nil && !plan.Finished(after) {
			return
		}
		for _, name := range crdsOf(before) {
			c.tidying.Wake(kube.Key{Name: name})
			if after == nil || after.Status.Phase == v1alpha1.InstallPlanPhaseFailed {
				c.tidying.Wake(kube.Key{Namespace: before.Namespace, Name: name})
			}
		}
	})
}
