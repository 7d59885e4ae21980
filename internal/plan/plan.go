// Package plan is the format of an InstallPlan's steps: it writes them for chosen bundles and reads them back.
package plan

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/resolve"
)

// Annotations of the plans that Davit makes.
const (
	// KeyAnnotation identifies the choices that a plan carries out.
	KeyAnnotation = "davit.dev/plan-key"
	// ContentAnnotation identifies the content that those choices had.
	ContentAnnotation = "davit.dev/plan-content"
	// BackAnnotation lists, with commas, the CSVs that are a rollback or a downgrade.
	BackAnnotation = "davit.dev/goes-back-to"
)

// BundleSecretKind is the step kind of a Secret that a bundle ships.
const BundleSecretKind = "BundleSecret"

// Installable are the kinds that a step may have.
var Installable = sets.New(naming.CSVKind, bundle.CRDKind, v1alpha1.SubscriptionKind, BundleSecretKind, "Secret", "ConfigMap", "Service",
	"ServiceAccount", "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding", "PrometheusRule", "ServiceMonitor", "PodMonitor",
	"PodDisruptionBudget", "PriorityClass", "VerticalPodAutoscaler", "NetworkPolicy",
	"ConsoleYAMLSample", "ConsoleQuickStart", "ConsoleCLIDownload", "ConsoleLink", "ConsolePlugin")

// Reference stands in a step's manifest for content that is in a bundle image. Its kind is the one that OLM's clients expect.
type Reference struct {
	Kind                   string `json:"kind"`
	Name                   string `json:"name"`
	Namespace              string `json:"namespace"`
	CatalogSourceName      string `json:"catalogSourceName"`
	CatalogSourceNamespace string `json:"catalogSourceNamespace"`
	Replaces               string `json:"replaces"`
	// Properties is set on the CSV's step alone.
	Properties string `json:"properties"`
	// Image pins the content by digest, so what was reviewed is what is installed.
	Image string `json:"image,omitempty"`
}

// ReferenceIn returns a step's reference, or nil if its manifest is the object itself.
func ReferenceIn(step *v1alpha1.Step) *Reference {
	var reference Reference
	if json.Unmarshal([]byte(step.Resource.Manifest), &reference) != nil || reference.Kind != "ConfigMap" || reference.CatalogSourceName == "" {
		return nil
	}
	return &reference
}

// StepKind is an object's kind as a step names it.
func StepKind(object *unstructured.Unstructured) string {
	if object.GetKind() == "Secret" {
		return BundleSecretKind
	}
	return object.GetKind()
}

// Key identifies a set of choices.
func Key(choices []*resolve.Choice) string {
	var parts []string
	for _, choice := range choices {
		parts = append(parts, strings.Join([]string{choice.Catalog.String(), choice.Entry.Name, choice.Entry.Bundle.Image, choice.Replaces}, " "))
	}
	slices.Sort(parts)
	return naming.FNV(strings.Join(parts, "\n"))
}

// Status lists the steps that install the choices, whose bundles are given in the same order.
func Status(namespace string, choices []*resolve.Choice, bundles []*bundle.Bundle) (v1alpha1.InstallPlanStatus, error) {
	var status v1alpha1.InstallPlanStatus
	var inline, referenced []*v1alpha1.Step
	catalogs := sets.New[string]()
	for i, choice := range choices {
		catalogs.Insert(choice.Catalog.Name)
		properties := string(naming.JSON(bundle.PropertyList{Properties: choice.Entry.Bundle.Properties}))
		steps, err := bundleSteps(choice, bundles[i], render.Install{Namespace: namespace, Replaces: choice.Replaces, Properties: properties})
		if err != nil {
			return status, err
		}
		if bundles[i].Image == "" {
			inline = append(inline, steps...)
		} else {
			referenced = append(referenced, steps...)
			status.BundleLookups = append(status.BundleLookups, v1alpha1.BundleLookup{
				Path: choice.Entry.Bundle.Image, Identifier: choice.Entry.Name, Replaces: choice.Replaces, Properties: properties,
				CatalogSourceRef: &corev1.ObjectReference{Namespace: choice.Catalog.Namespace, Name: choice.Catalog.Name},
			})
		}
		if len(choice.Wants) == 0 {
			subscription, err := render.Unstructured(generatedSubscription(namespace, choice))
			if err != nil {
				return status, err
			}
			inline = append(inline, newStep(choice, subscription, subscription.Object))
		}
	}
	rank := map[string]int{naming.CSVKind: -2, bundle.CRDKind: -1}
	slices.SortStableFunc(inline, func(a, b *v1alpha1.Step) int { return rank[a.Resource.Kind] - rank[b.Resource.Kind] })
	status.Plan, status.CatalogSources = slices.Concat(inline, referenced), sets.List(catalogs)
	return status, nil
}

func bundleSteps(choice *resolve.Choice, content *bundle.Bundle, install render.Install) ([]*v1alpha1.Step, error) {
	if content.CSV.Name != choice.Entry.Name {
		return nil, fmt.Errorf("the catalog's bundle %s holds ClusterServiceVersion %q; the names must agree", choice.Entry.Name, content.CSV.Name)
	}
	objects, err := render.Bundle(content, install)
	if err != nil {
		return nil, err
	}
	reference := Reference{
		Kind: "ConfigMap", Name: naming.FNV(content.Image), Namespace: choice.Catalog.Namespace, Image: content.Image,
		CatalogSourceName: choice.Catalog.Name, CatalogSourceNamespace: choice.Catalog.Namespace, Replaces: install.Replaces, Properties: install.Properties,
	}
	var steps []*v1alpha1.Step
	for _, object := range objects {
		var manifest any = reference
		if content.Image == "" {
			manifest = object.Object
		}
		steps, reference.Properties = append(steps, newStep(choice, object, manifest)), ""
	}
	return steps, nil
}

func newStep(choice *resolve.Choice, object *unstructured.Unstructured, manifest any) *v1alpha1.Step {
	kind := object.GroupVersionKind()
	return &v1alpha1.Step{Resolving: choice.Entry.Name, Status: v1alpha1.StepStatusUnknown, Resource: v1alpha1.StepResource{
		CatalogSource: choice.Catalog.Name, CatalogSourceNamespace: choice.Catalog.Namespace,
		Group: kind.Group, Version: kind.Version, Kind: StepKind(object), Name: object.GetName(), Manifest: string(naming.JSON(manifest)),
	}}
}

var notInLabels = regexp.MustCompile(`[^a-z0-9]+`)

func generatedSubscription(namespace string, choice *resolve.Choice) *v1alpha1.Subscription {
	pkg, channel := choice.Entry.Bundle.Package, choice.Entry.Channel.Name
	name := strings.Join([]string{pkg, channel, choice.Catalog.Name, choice.Catalog.Namespace}, "-")
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		tidy := strings.Trim(notInLabels.ReplaceAllString(strings.ToLower(name), "-"), "-")
		name = naming.Fit(tidy+"-"+naming.FNV(name), validation.DNS1123SubdomainMaxLength)
	}
	return &v1alpha1.Subscription{
		TypeMeta:   metav1.TypeMeta{APIVersion: v1alpha1.SubscriptionCRDAPIVersion, Kind: v1alpha1.SubscriptionKind},
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Spec: &v1alpha1.SubscriptionSpec{
			CatalogSource: choice.Catalog.Name, CatalogSourceNamespace: choice.Catalog.Namespace, Package: pkg, Channel: channel,
			StartingCSV: choice.Entry.Name, InstallPlanApproval: v1alpha1.ApprovalAutomatic,
		},
	}
}

// Done reports whether a step has been carried out.
func Done(step *v1alpha1.Step) bool {
	return step.Status == v1alpha1.StepStatusCreated || step.Status == v1alpha1.StepStatusPresent
}

// Finished reports whether a plan will do nothing more.
func Finished(p *v1alpha1.InstallPlan) bool {
	return p.Status.Phase == v1alpha1.InstallPlanPhaseComplete || p.Status.Phase == v1alpha1.InstallPlanPhaseFailed
}

// Created reports whether a plan has got as far as creating the named CSV.
func Created(p *v1alpha1.InstallPlan, csv string) bool {
	return slices.ContainsFunc(p.Status.Plan, func(step *v1alpha1.Step) bool {
		return step != nil && step.Resource.Kind == naming.CSVKind && step.Resource.Name == csv && Done(step)
	})
}

// GoesBackTo reports whether the plan installs a CSV in place of a later version.
func GoesBackTo(p *v1alpha1.InstallPlan, csv string) bool {
	return slices.Contains(strings.Split(p.Annotations[BackAnnotation], ","), csv)
}

// Own reports whether a plan is one that Davit made.
func Own(p *v1alpha1.InstallPlan) bool { return p.Annotations[KeyAnnotation] != "" }

// Begun reports whether a plan has carried out any step.
func Begun(p *v1alpha1.InstallPlan) bool {
	return slices.ContainsFunc(p.Status.Plan, func(step *v1alpha1.Step) bool { return step != nil && Done(step) })
}

// Supersedes reports whether a later plan has taken the place of one of Davit's that has done nothing yet.
func Supersedes(later, earlier *v1alpha1.InstallPlan) bool {
	return later.Spec.Generation > earlier.Spec.Generation && Own(earlier) && !Begun(earlier) &&
		slices.ContainsFunc(earlier.OwnerReferences, func(ref metav1.OwnerReference) bool { return naming.References(later, ref.UID) })
}
