package takeover

import (
	"fmt"
	"slices"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/settings"
)

// Report is what a takeover, or its undoing, says before it begins. It does not begin while there are Refusals.
type Report struct {
	Found      []string `json:"found"`
	Differs    []string `json:"differs,omitempty"`
	NotCarried []string `json:"notCarried,omitempty"`
	Refusals   []string `json:"refusals,omitempty"`
}

// keeperMarks are the labels and annotations of tools that put back what they manage.
var keeperMarks = [][2]string{
	{"argocd.argoproj.io/instance", "Argo CD"}, {"argocd.argoproj.io/tracking-id", "Argo CD"}, {"kustomize.toolkit.fluxcd.io/name", "Flux"},
	{"helm.toolkit.fluxcd.io/name", "Flux"}, {"addonmanager.kubernetes.io/mode", "the add-on manager"}, {"objectset.rio.cattle.io/hash", "Fleet"},
}

// namesShown bounds a list of names in a report.
const namesShown = 50

// note adds a sentence that ends with the names of the items that match, if any do.
func note[T any, P interface {
	*T
	metav1.Object
}](to *[]string, sentence string, items []T, matches func(P) bool) {
	var names []string
	for i := range items {
		if item := P(&items[i]); matches(item) {
			names = append(names, explain.Name(item))
		}
	}
	if len(names) > 0 {
		*to = append(*to, sentence+": "+strings.Join(naming.Abridge(names, namesShown, "and "), ", "))
	}
}

func (s *Survey) found() []string {
	found := []string{
		fmt.Sprintf("OLM in namespace %s, running %s", s.Namespace, s.Controllers[naming.OLMProgram].Spec.Template.Spec.Containers[0].Image),
		fmt.Sprintf("ClusterServiceVersions: %d, Subscriptions: %d, catalogs: %d, OperatorGroups: %d", len(s.CSVs), len(s.Subscriptions), len(s.Catalogs.Items), len(s.Groups)),
	}
	note(&found, "plans that wait for approval", s.Plans, func(p *v1alpha1.InstallPlan) bool { return p.Status.Phase == v1alpha1.InstallPlanPhaseRequiresApproval })
	note(&found, "installs and upgrades under way", s.Subscriptions, s.underWay())
	note(&found, "operators that have failed", s.CSVs, func(csv *kube.CSV) bool { return csv.Status.Phase == v1alpha1.CSVPhaseFailed })
	return found
}

// Report describes the takeover.
func (s *Survey) Report() Report {
	r := Report{Found: s.found(), Refusals: s.refusals(), Differs: []string{
		"Davit reads catalogs and bundles itself, so their pods and Jobs go",
		"what a plan made is restored when it is deleted or edited, and so is a deleted CSV whose Subscription exists",
		"an upgrade that OLM had not planned by now gets " + settings.Hold + ", and waits for approval",
	}}
	note(&r.Differs, "these get "+settings.Hold+", since a Manual Subscription beside them made them wait", s.Subscriptions, s.frozen())
	r.Differs = append(r.Differs, s.subscriberNotes()...)
	if len(s.ImageRules) > 0 {
		r.Differs = append(r.Differs, "Davit pulls only through nodes (--node-route-only), so that these still apply: "+strings.Join(s.ImageRules, ", "))
	}
	note(&r.NotCarried, "no plan installed these, so they have no record for repair or rollback", s.CSVs, func(csv *kube.CSV) bool { return csv.Annotations[naming.Properties] == "" })
	if s.flag(naming.OLMProgram, "tls-cert") != "" {
		r.NotCarried = append(r.NotCarried, "OLM serves its metrics over TLS; Davit serves them on port 8080 until it is given --tls-cert")
	}
	r.NotCarried = append(r.NotCarried, "whatever scrapes OLM's pods for metrics must be pointed at Davit's")
	return r
}

func (s *Survey) refusals() (refusals []string) {
	parts := []metav1.Object{s.Controllers[naming.OLMProgram], s.Controllers[naming.CatalogProgram]}
	if s.PackageServer != nil {
		parts = append(parts, s.PackageServer)
	}
	for _, part := range parts {
		if keeper := s.keeperOf(part); keeper != "" {
			refusals = append(refusals, fmt.Sprintf("%s would bring %s back; take it out of that one's care first", keeper, explain.Name(part)))
		}
	}
	if watched := s.flag(naming.OLMProgram, "watchedNamespaces"); watched != "" {
		refusals = append(refusals, "OLM manages only the namespaces "+watched+", and Davit would manage all")
	}
	if len(s.OutdatedCRDs) > 0 {
		refusals = append(refusals, "these CRDs are missing or too old; upgrade OLM first: "+strings.Join(s.OutdatedCRDs, ", "))
	}
	return refusals
}

func (s *Survey) keeperOf(part metav1.Object) string {
	for _, version := range s.ClusterVersions {
		overrides, _, _ := unstructured.NestedSlice(version.Object, "spec", "overrides")
		released := slices.ContainsFunc(overrides, func(item any) bool {
			override, _ := item.(map[string]any)
			return override["namespace"] == part.GetNamespace() && override["name"] == part.GetName() && override["unmanaged"] == true
		})
		if !released {
			return "OpenShift's cluster version operator"
		}
	}
	if owners := part.GetOwnerReferences(); len(owners) > 0 {
		return owners[0].Kind + " " + owners[0].Name
	}
	for _, mark := range keeperMarks {
		if part.GetLabels()[mark[0]] != "" || part.GetAnnotations()[mark[0]] != "" {
			return mark[1]
		}
	}
	return ""
}

// UndoReport describes the way back.
func (s *Survey) UndoReport() Report {
	r := Report{Found: s.found(), Differs: []string{"PackageManifests cannot be read for a moment, until OLM's package server runs"}}
	note(&r.Differs, "these plans of Davit's are deleted, and OLM plans again", s.Plans, func(p *v1alpha1.InstallPlan) bool { return unfinished(p) && !plan.Begun(p) })
	note(&r.Differs, "these become Manual, since OLM would upgrade past their settings, and their namespaces then wait for approval", s.Subscriptions, restrained)
	note(&r.NotCarried, "OLM restarts these operators without their patches", s.Subscriptions, func(subscription *v1alpha1.Subscription) bool {
		return subscription.Annotations[settings.Patches] != ""
	})
	note(&r.Refusals, "OLM cannot finish these plans; let them finish, or correct what blocks them", s.Plans, func(p *v1alpha1.InstallPlan) bool { return unfinished(p) && plan.Begun(p) })
	return r
}

func unfinished(p *v1alpha1.InstallPlan) bool { return plan.Own(p) && !plan.Finished(p) }
