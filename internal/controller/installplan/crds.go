package installplan

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/crdcheck"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/tenancy"
)

// fitCRD keeps what other installs, and the CSV's own conversion webhook, have put on a CRD.
func (r *run) fitCRD(it *item) apply.Adjust {
	return func(desired, live *unstructured.Unstructured) error {
		annotations := naming.Merge(desired.GetAnnotations(), naming.Alongside(r.plan.Namespace, it.step.Resolving))
		if it.converts() {
			unstructured.RemoveNestedField(desired.Object, "spec", "conversion")
		}
		if live != nil {
			for key, csv := range naming.InstalledAlongside(live) {
				if r.Original(csv.Namespace, csv.Name) != nil {
					annotations[key] = csv.String()
				}
			}
			conversion, _, _ := unstructured.NestedMap(live.Object, "spec", "conversion")
			if r.usedByNewer(it, live) || plan.GoesBackTo(r.plan, it.step.Resolving) {
				desired.Object["spec"] = live.DeepCopy().Object["spec"]
			} else if it.converts() && conversion != nil {
				if err := unstructured.SetNestedMap(desired.Object, conversion, "spec", "conversion"); err != nil {
					return plan.Lasting(err)
				}
			}
		}
		desired.SetAnnotations(annotations)
		return nil
	}
}

func (it *item) converts() bool {
	return it.csv != nil && slices.Contains(render.ConvertedCRDs(it.csv), it.object.GetName())
}

// usedByNewer reports whether a later version of the same package, elsewhere in the cluster, relies on the live CRD.
func (r *run) usedByNewer(it *item, live metav1.Object) bool {
	var others []*kube.CSV
	for _, key := range naming.InstalledAlongside(live) {
		others = append(others, r.Original(key.Namespace, key.Name))
	}
	return it.csv != nil && anyNewer(it.csv, others)
}

// anyNewer reports whether any of the CSVs, which may be nil, is a later version of the same package in another namespace.
func anyNewer(csv *kube.CSV, others []*kube.CSV) bool {
	mine, _ := bundle.InstalledTraits(csv, "")
	return slices.ContainsFunc(others, func(other *kube.CSV) bool {
		if other == nil || other.Namespace == csv.Namespace {
			return false
		}
		theirs, _ := bundle.InstalledTraits(other, "")
		return theirs.Package == mine.Package && theirs.Version.GT(mine.Version)
	})
}

// checkStored refuses a CRD that stored objects would not survive, and lists the values that they would lose.
func (r *run) checkStored(ctx context.Context, it *item) ([]string, error) {
	watched := r.CRDs.Get("", it.object.GetName())
	back := plan.GoesBackTo(r.plan, it.step.Resolving)
	if watched == nil || it.object.GroupVersionKind() != kube.CRDKind || !back && r.usedByNewer(it, watched) {
		return nil, nil
	}
	live, next := &extensionsv1.CustomResourceDefinition{}, &extensionsv1.CustomResourceDefinition{}
	if err := r.Reader.Get(ctx, client.ObjectKeyFromObject(watched), live); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(it.object.Object, next); err != nil {
		return nil, plan.Lasting(err)
	}
	if back {
		// Objects elsewhere may be those of another install, which stays.
		return nil, crdcheck.Backward(ctx, r.Reader, live, next, tenancy.TargetsOf(r.group))
	}
	byWebhook := it.converts() || next.Spec.Conversion != nil && next.Spec.Conversion.Strategy == extensionsv1.WebhookConverter
	findings, err := crdcheck.Check(ctx, r.Reader, live, next, byWebhook)
	if err == nil && findings.Violation != "" {
		r.Eventf(r.plan, corev1.EventTypeWarning, "CRDValidation", "a stored object fails the new schema of %s unless conversion changes it: %s", live.Name, findings.Violation)
	}
	return findings.Losses, err
}
