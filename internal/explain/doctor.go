package explain

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
)

// Kinds of ailment. What is orphaned stops nothing, and may be so on purpose.
const (
	Stuck    = "stuck"
	Orphaned = "orphaned"
)

// Ailment is one thing that is stuck or orphaned.
type Ailment struct {
	Kind     string    `json:"kind"`
	Subject  string    `json:"subject"`
	Findings []Finding `json:"findings"`
}

// Checkup is what is examined beside the Cluster.
type Checkup struct {
	// Silent says why Davit's own API does not answer, if so.
	Silent   error
	Catalogs v1alpha1.CatalogSourceList
	// OLM are the Deployments that have the labels of its controllers.
	OLM appsv1.DeploymentList
	// Recorded has the CSVs that Davit has a record of, and is nil if that is unknown.
	Recorded sets.Set[types.UID]
	// Parts are CRDs, copied CSVs, and the cluster-scoped objects that are labelled as a CSV's. They need every namespace's CSVs.
	Parts []metav1.PartialObjectMetadata
	// LeftBehind are the edited ConfigMaps and Secrets that no release ships any more.
	LeftBehind []metav1.PartialObjectMetadata
}

type ailments []Ailment

func (a *ailments) add(kind, what string, object metav1.Object, cause, remedy string) {
	*a = append(*a, Ailment{kind, what + " " + Name(object), []Finding{{Cause: cause, Remedy: remedy}}})
}

// CatalogState is a catalog's last observed state.
func CatalogState(source *v1alpha1.CatalogSource) string {
	return cmp.Or(source.Status.GRPCConnectionState, &v1alpha1.GRPCConnectionState{}).LastObservedState
}

// Examine lists what is stuck, and then what is orphaned.
func (c *Cluster) Examine(checkup Checkup) []Ailment {
	found := ailments{}
	if checkup.Silent != nil {
		remedy := `look at the pod of Deployment davit, or install it: davit manifests --help`
		found = append(found, Ailment{Stuck, "Davit", []Finding{{Cause: checkup.Silent.Error(), Remedy: remedy}}})
	}
	for _, deployment := range checkup.OLM.Items {
		if *deployment.Spec.Replicas > 0 && slices.ContainsFunc(deployment.Spec.Template.Spec.Containers, naming.RunsOLM) {
			found.add(Stuck, "Deployment", &deployment, "it runs OLM, and Davit manages nothing meanwhile", "davit takeover")
		}
	}
	for i := range checkup.Catalogs.Items {
		source := &checkup.Catalogs.Items[i]
		// A ready one may still name an invalid package, or a poll that failed.
		if source.Status.Message != "" || CatalogState(source) != "READY" {
			found.add(Stuck, "catalog", source, cmp.Or(source.Status.Message, "it has not been read yet"),
				"correct it, or remove it: "+command(source.Namespace, "catalog", "remove", source.Name))
		}
	}
	for i := range c.Subscriptions {
		if cause := c.Subscriptions[i].Annotations[naming.Unreadable]; cause != "" {
			found.add(Stuck, "Subscription", &c.Subscriptions[i], "its spec cannot be read: "+cause, "correct it")
		}
	}
	groups := map[string][]string{}
	for _, group := range c.Groups {
		groups[group.Namespace] = append(groups[group.Namespace], group.Name)
	}
	for _, namespace := range slices.Sorted(maps.Keys(groups)) {
		if names := groups[namespace]; len(names) > 1 {
			found.add(Stuck, "namespace", &metav1.ObjectMeta{Name: namespace}, "it has several OperatorGroups: "+strings.Join(names, ", "), "delete all but one")
		}
	}
	for _, o := range c.Operators() {
		found.operator(c, o, checkup)
	}
	found.plans(c)
	found.parts(c, checkup.Parts)
	for i := range checkup.LeftBehind {
		object := &checkup.LeftBehind[i]
		found.add(Orphaned, object.Kind, object, "its operator no longer ships it, and it stayed because it holds edits", "delete it once you need none of them")
	}
	slices.SortStableFunc(found, func(a, b Ailment) int { return cmp.Compare(b.Kind, a.Kind) })
	return found
}

func (a *ailments) operator(c *Cluster, o *Operator, checkup Checkup) {
	name := &metav1.ObjectMeta{Namespace: o.Namespace, Name: o.Name}
	obstacles := o.Obstacles()
	if _, hold := o.Upgrade(Offer{}); len(obstacles) == 0 && (o.Settings().Paused || o.Waiting() != nil) {
		obstacles = []Finding{*hold}
	}
	if len(obstacles) > 0 {
		*a = append(*a, Ailment{Stuck, "operator " + Name(name), obstacles})
	}
	switch {
	case o.CSV != nil && o.CSV.DeletionTimestamp != nil:
		a.add(Stuck, "operator", name, "its deletion waits for finalizers: "+strings.Join(o.CSV.Finalizers, ", "), "see that whatever owns them runs")
	case o.Subscription == nil:
		a.add(Orphaned, "operator", name, "it has no Subscription, so it gets no upgrades", "adopt it: "+o.Command("install")+"; or remove it: "+o.Command("uninstall"))
	case o.Generated() && o.CSV != nil && !slices.ContainsFunc(c.Operators(), func(other *Operator) bool { return other.Needs(o) }):
		a.add(Orphaned, "operator", name, "it came as a dependency, and nothing needs it any more", o.Command("uninstall"))
	case checkup.Recorded != nil && o.CSV != nil && o.State() == Ready && !checkup.Recorded.Has(o.CSV.UID):
		a.add(Orphaned, "operator", name, "Davit has no record of its bundle, so cannot repair it", "its next upgrade writes one")
	}
}

func (a *ailments) plans(c *Cluster) {
	followed, subscribed := sets.New[*v1alpha1.InstallPlan](), sets.New[types.UID]()
	for _, o := range c.Operators() {
		if followed.Insert(o.Plan); o.Subscription != nil {
			subscribed.Insert(o.Subscription.UID)
		}
	}
	for i := range c.Plans {
		// A Subscription's earlier plans are history, which Davit collects.
		p := &c.Plans[i]
		if !followed.Has(p) && !plan.Finished(p) && !slices.ContainsFunc(p.OwnerReferences, func(ref metav1.OwnerReference) bool { return subscribed.Has(ref.UID) }) {
			a.add(Orphaned, "InstallPlan", p, "it is unfinished, and belongs to no Subscription", "delete it")
		}
	}
}

func (a *ailments) parts(c *Cluster, parts []metav1.PartialObjectMetadata) {
	owners, crds := sets.New[naming.Owner](), sets.New[string]()
	for i := range c.CSVs {
		owners.Insert(naming.CSVOwner(&c.CSVs[i]))
		crds.Insert(bundle.UsedCRDs(&c.CSVs[i])...)
	}
	for i := range parts {
		switch part := &parts[i]; part.Kind {
		case bundle.CRDKind:
			used := crds.Has(part.Name)
			for _, csv := range naming.InstalledAlongside(part) {
				used = used || owners.Has(naming.NewOwner(naming.CSVKind, csv.Namespace, csv.Name))
			}
			switch {
			case part.Annotations[install.ConversionKept] != "":
				a.add(Stuck, "CRD", part, part.Annotations[install.ConversionKept], "install its operator again")
			case install.Predates(part), len(naming.InstalledAlongside(part)) == 0 && part.Labels[naming.Managed] == "":
			case part.DeletionTimestamp != nil:
				a.add(Stuck, "CRD", part, "its deletion waits for custom resources that have finalizers", "run its operator until they are gone")
			case !used:
				a.add(Orphaned, "CRD", part, "its operator is gone", "install that again, or delete the CRD, which deletes its custom resources")
			}
		case naming.CSVKind:
			if !owners.Has(naming.NewOwner(naming.CSVKind, part.Labels[naming.CopiedFrom], part.Name)) {
				a.add(Orphaned, "copied CSV", part, "its original is gone", "delete it")
			}
		default:
			if owner := naming.OwnerOf(part); !owners.Has(owner) {
				// A webhook or an API that nothing answers fails other people's requests.
				kind := map[bool]string{true: Orphaned, false: Stuck}[strings.HasPrefix(part.Kind, "ClusterRole")]
				a.add(kind, part.Kind, part, fmt.Sprintf("its operator %s/%s is gone", owner.Namespace, owner.Name), "delete it")
			}
		}
	}
}
