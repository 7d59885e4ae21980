// Package explain says, from a cluster's public objects, how its operators stand, why, and what to do. It reads no cluster.
package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/resolve"
	"davit.dev/davit/internal/settings"
	"davit.dev/davit/internal/tenancy"
)

// CSV is a ClusterServiceVersion.
type CSV = v1alpha1.ClusterServiceVersion

// Cluster is what was read of one namespace, or of all. CSVs leaves copies out.
type Cluster struct {
	Subscriptions []v1alpha1.Subscription
	CSVs          []CSV
	Plans         []v1alpha1.InstallPlan
	Groups        []operatorsv1.OperatorGroup
	// Refusal says why some operators are unknown, where all were asked for.
	Refusal error

	operators []*Operator
}

// Operator is a Subscription, or a CSV that has none.
type Operator struct {
	Namespace string
	// Name is the package's or, where that is unknown, the CSV's.
	Name         string
	Subscription *v1alpha1.Subscription
	// CSV is the newest that exists, and Older are those that it has yet to replace.
	CSV   *CSV
	Older []*CSV
	// Plan is the one that the Subscription refers to.
	Plan *v1alpha1.InstallPlan
	// Workloads are empty until someone looks at them.
	Workloads []Workload

	traits bundle.Traits
	// global says that it works in all namespaces.
	global bool
}

type key struct{ namespace, name string }

// Operators are sorted by namespace and name, and are the same on each call.
func (c *Cluster) Operators() []*Operator {
	if c.operators != nil {
		return c.operators
	}
	csvs, successors, plans := map[key]*CSV{}, map[key]*CSV{}, map[key]*v1alpha1.InstallPlan{}
	for i := range c.CSVs {
		csv := &c.CSVs[i]
		csvs[key{csv.Namespace, csv.Name}], successors[key{csv.Namespace, csv.Spec.Replaces}] = csv, csv
	}
	for i := range c.Plans {
		plans[key{c.Plans[i].Namespace, c.Plans[i].Name}] = &c.Plans[i]
	}
	taken := map[*CSV]bool{}
	add := func(o *Operator) {
		if o.CSV != nil {
			o.traits, _ = bundle.InstalledTraits(o.CSV, o.Name)
			o.Name = cmp.Or(o.Name, o.traits.Package, o.CSV.Name)
			o.global, taken[o.CSV] = tenancy.MemberTargets(o.CSV).All(), true
			for old := csvs[key{o.Namespace, o.CSV.Spec.Replaces}]; old != nil && !taken[old]; old = csvs[key{o.Namespace, old.Spec.Replaces}] {
				o.Older, taken[old] = append(o.Older, old), true
			}
		}
		c.operators = append(c.operators, o)
	}
	for i := range c.Subscriptions {
		s := &c.Subscriptions[i]
		if s.Spec == nil {
			continue
		}
		o := &Operator{Namespace: s.Namespace, Name: s.Spec.Package, Subscription: s}
		o.CSV = cmp.Or(csvs[key{s.Namespace, s.Status.CurrentCSV}], csvs[key{s.Namespace, s.Status.InstalledCSV}])
		if ref := s.Status.InstallPlanRef; ref != nil {
			o.Plan = plans[key{s.Namespace, ref.Name}]
		}
		add(o)
	}
	// The newest of each chain goes first, and then whatever a cycle has left.
	for _, newestOnly := range []bool{true, false} {
		for i := range c.CSVs {
			if csv := &c.CSVs[i]; !taken[csv] && (!newestOnly || successors[key{csv.Namespace, csv.Name}] == nil) {
				add(&Operator{Namespace: csv.Namespace, CSV: csv})
			}
		}
	}
	slices.SortStableFunc(c.operators, func(a, b *Operator) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return c.operators
}

// Named picks the operators whose Subscription has a name or, failing that, whose package or CSV has. The empty namespace is all.
func (c *Cluster) Named(namespace, name string) []*Operator {
	var exact, others []*Operator
	for _, o := range c.Operators() {
		if namespace != "" && o.Namespace != namespace {
			continue
		}
		if o.Subscription != nil && o.Subscription.Name == name {
			exact = append(exact, o)
		} else if o.Name == name || o.CSV != nil && o.CSV.Name == name {
			others = append(others, o)
		}
	}
	if len(exact) > 0 {
		return exact
	}
	return others
}

// Version is the installed one, or empty.
func (o *Operator) Version() string {
	if o.CSV == nil {
		return ""
	}
	return o.CSV.Spec.Version.String()
}

func (o *Operator) String() string { return strings.TrimSpace(o.Name + " " + o.Version()) }

// Command is a line that runs one of Davit's commands on the operator.
func (o *Operator) Command(verb string, flags ...string) string {
	return command(o.Namespace, append([]string{verb, o.Name}, flags...)...)
}

// States that no Subscription reports.
const (
	Ready = "Ready"
	// Unseen says that Davit has not yet described the Subscription as it now stands.
	Unseen = "Unseen"
)

// State is Ready, Unseen, or the reason why the operator is not ready.
func (o *Operator) State() string {
	reason, _ := o.account()
	return reason
}

// Runs reports whether the operator's newest CSV has succeeded.
func (o *Operator) Runs() bool {
	return o.CSV != nil && o.CSV.Status.Phase == v1alpha1.CSVPhaseSucceeded
}

func (o *Operator) account() (reason, message string) {
	if o.Subscription == nil {
		if o.Runs() {
			return Ready, ""
		}
		return settings.OperatorNotRunning, describeCSV(o.CSV)
	}
	switch ready, current := settings.Readiness(o.Subscription); {
	case !current:
		return Unseen, "Davit has not yet seen the Subscription as it now stands"
	case ready.Status == corev1.ConditionTrue:
		return Ready, ""
	default:
		return ready.Reason, ready.Message
	}
}

func describeCSV(csv *CSV) string {
	return strings.TrimSuffix(fmt.Sprintf("%s is %s: %s", csv.Name, cmp.Or(csv.Status.Phase, "new"), csv.Status.Message), ": ")
}

// Settings are the well-formed ones of the Subscription.
func (o *Operator) Settings() settings.Settings {
	if o.Subscription == nil {
		return settings.Settings{}
	}
	parsed, _ := settings.Of(o.Subscription)
	return parsed
}

// Condition is the message of a condition of the Subscription that is True, or empty.
func (o *Operator) Condition(kind v1alpha1.SubscriptionConditionType) string {
	if o.Subscription == nil || o.Subscription.Status.GetCondition(kind).Status != corev1.ConditionTrue {
		return ""
	}
	return o.Subscription.Status.GetCondition(kind).Message
}

// Waiting is the plan that waits for approval or for consent, or nil.
func (o *Operator) Waiting() *v1alpha1.InstallPlan {
	if o.Plan == nil || o.Plan.Status.Phase != v1alpha1.InstallPlanPhaseRequiresApproval {
		return nil
	}
	if o.Plan.Spec.Approved && len(install.RequestsOf(o.Plan)) == 0 {
		return nil
	}
	return o.Plan
}

// ApproveCommand is the line that lets the waiting plan go on, with the flags for all that it asks.
func (o *Operator) ApproveCommand() string {
	flags := sets.New[string]()
	if waiting := o.Waiting(); waiting != nil {
		for _, request := range install.RequestsOf(waiting) {
			flags.Insert(consentFlags[request.Annotation])
		}
	}
	return o.Command("approve", sets.List(flags)...)
}

var consentFlags = map[string]string{install.MayDrop: "--allow-data-loss", install.HandOverTo: "--hand-over"}

// Catalog is the Subscription's as NAMESPACE/NAME, or empty.
func (o *Operator) Catalog() string {
	if o.Subscription == nil {
		return ""
	}
	return o.Subscription.Spec.CatalogSourceNamespace + "/" + o.Subscription.Spec.CatalogSource
}

// Generated reports whether Davit made the Subscription, for another operator's sake.
func (o *Operator) Generated() bool {
	return o.Subscription != nil && metav1.HasAnnotation(o.Subscription.ObjectMeta, naming.GeneratedBy)
}

// Needs reports whether the provider meets one of the operator's requirements, from where it runs.
func (o *Operator) Needs(provider *Operator) bool {
	return o != provider && provider.CSV != nil && (o.Namespace == provider.Namespace || provider.global) && resolve.Needs(o.traits, provider.traits)
}

// Dependents are the operators that need this one.
func (c *Cluster) Dependents(o *Operator) []*Operator {
	return slices.DeleteFunc(slices.Clone(c.Operators()), func(other *Operator) bool { return !other.Needs(o) })
}

// Names lists operators for someone in a namespace.
func Names(operators []*Operator, namespace string) string {
	var names []string
	for _, o := range operators {
		if names = append(names, o.String()); o.Namespace != namespace {
			names[len(names)-1] += " in namespace " + o.Namespace
		}
	}
	return strings.Join(names, ", ")
}
