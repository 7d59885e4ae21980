package explain

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/kballard/go-shellquote"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"

	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/settings"
)

// Finding is one cause, with what bears it out and what to do about it.
type Finding struct {
	Cause   string   `json:"cause"`
	Details []string `json:"details,omitempty"`
	Remedy  string   `json:"remedy,omitempty"`
	// Lasting says that waiting is unlikely to help.
	Lasting bool `json:"-"`
}

// command quotes its words, since people paste the line into a shell and a tenant may have chosen the names in it.
func command(namespace string, words ...string) string {
	return shellquote.Join(slices.Concat([]string{"davit"}, words, []string{"-n", namespace})...)
}

var advice = regexp.MustCompile(`; (see that \w+'s status|review it and set its spec.approved|correct the Subscription or the catalog|remove annotation \S+)$`)

// Obstacles are what keeps the operator from being ready: the Subscription's own account, and then what its pods say.
func (o *Operator) Obstacles() []Finding {
	var pods []Finding
	for _, workload := range o.Workloads {
		pods = append(pods, workload.faults(o.CSV.Name)...)
	}
	for i := range pods {
		pods[i].Remedy += o.orRollBack()
	}
	reason, message := o.account()
	if reason == Ready {
		return pods
	}
	// The message's own advice is for people who have only kubectl, and the remedy takes its place.
	own := Finding{Cause: advice.ReplaceAllString(message, "")}
	own.Remedy, own.Lasting = o.remedy(reason, message)
	if csv := o.CSV; csv != nil && !o.Runs() {
		if reason == settings.Installing {
			own.Cause = describeCSV(csv)
		} else if !strings.Contains(message, csv.Status.Message) {
			own.Details = append(own.Details, describeCSV(csv))
		}
		own.Details = append(own.Details, unmet(csv)...)
	}
	if len(pods) > 0 && (reason == settings.Installing || reason == settings.OperatorNotRunning) {
		own.Remedy = ""
	}
	return append([]Finding{own}, pods...)
}

// AilingProviders are the operators that this one needs, and that are not ready.
func (c *Cluster) AilingProviders(o *Operator) (found []Finding) {
	for _, other := range c.Operators() {
		if reason := other.State(); reason != Ready && o.Needs(other) {
			found = append(found, Finding{Cause: fmt.Sprintf("it needs %s, which is not ready (%s)", other, reason), Remedy: other.Command("why")})
		}
	}
	return found
}

func unmet(csv *CSV) []string {
	var lines []string
	for _, status := range csv.Status.RequirementStatus {
		if status.Status == v1alpha1.RequirementStatusReasonPresent {
			continue
		}
		lines = append(lines, fmt.Sprintf("%s %s: %s", status.Kind, status.Name, cmp.Or(status.Message, string(status.Status))))
		for _, dependent := range status.Dependents {
			if dependent.Status != v1alpha1.DependentStatusReasonSatisfied {
				lines = append(lines, "  "+dependent.Message)
			}
		}
	}
	return lines
}

func (o *Operator) orRollBack() string {
	if version := o.Condition(settings.RollbackAvailable); version != "" {
		return fmt.Sprintf("; or return to %s: %s", version, o.Command("rollback"))
	}
	return ""
}

func (o *Operator) remedy(reason, message string) (remedy string, lasting bool) {
	switch reason {
	case Unseen:
		return "if this lasts, see whether Davit runs: davit doctor", false
	case settings.SettingInvalid:
		if strings.Contains(message, settings.Version+":") {
			return "set another range: " + o.Command("pin", "RANGE"), true
		}
		return "correct or remove that annotation of Subscription " + o.Subscription.Name, true
	case settings.OperatorGroupInvalid:
		return "leave exactly one OperatorGroup in namespace " + o.Namespace, true
	case settings.CatalogUnreadable:
		return "correct the catalog, whose own account is in: davit catalog list", !strings.Contains(message, content.ErrLoading.Error())
	case settings.ResolutionFailed:
		spec := o.Subscription.Spec
		if strings.Contains(o.Condition(v1alpha1.SubscriptionCatalogSourcesUnhealthy), "missing") ||
			o.Subscription.Status.GetCondition(v1alpha1.SubscriptionCatalogSourcesUnhealthy).Reason == v1alpha1.NoCatalogSourcesFound {
			return "add the catalog: " + command(spec.CatalogSourceNamespace, "catalog", "add", spec.CatalogSource, "IMAGE"), true
		}
		return "see what the catalogs offer: " + o.Command("show") + o.orUnpin(), true
	case settings.OutsideRange:
		return "choose a range that an upgrade leads to, or add --allow-downgrade: " + o.Command("pin", "RANGE") + o.orUnpin(), true
	case settings.BundleUnpackFailed:
		return "push or correct the bundle's image" + o.orStay(), true
	case settings.RequiresApproval:
		// Ready lags behind an approval, which changes nothing in the Subscription.
		return o.approval(), o.Waiting() != nil
	case settings.InstallPlanBlocked:
		return "put right what the plan waits for, and it carries on by itself", false
	case settings.InstallPlanFailed:
		return "correct what the plan names" + cmp.Or(o.orStay(), o.orUnpin()), true
	case settings.PausedReason:
		return o.Command("resume"), true
	case settings.OperatorNotRunning:
		failed := o.CSV != nil && o.CSV.Status.Phase == v1alpha1.CSVPhaseFailed
		return "put right what the ClusterServiceVersion names" + o.orRollBack(), failed
	}
	return "wait: " + o.Command("wait"), false
}

func (o *Operator) approval() string {
	return fmt.Sprintf("review it: %s; then: %s", o.Command("diff"), o.ApproveCommand())
}

func (o *Operator) orUnpin() string {
	if o.Settings().Range == nil {
		return ""
	}
	return "; or lift the pin: " + o.Command("pin", "--remove")
}

func (o *Operator) orStay() string {
	if !o.Runs() {
		return ""
	}
	return fmt.Sprintf("; or stay on %s: %s", o.Version(), o.Command("pin"))
}

// Channel is the one that the operator follows.
func (o *Operator) Channel(offer Offer) string {
	if o.Subscription == nil {
		return ""
	}
	return cmp.Or(o.Subscription.Spec.Channel, offer.DefaultChannel)
}

// Upgrade is the version at the head of the operator's channel if that is another and no older, and what keeps it from coming.
func (o *Operator) Upgrade(offer Offer) (version string, hold *Finding) {
	if o.Subscription == nil {
		return "", &Finding{Cause: "it has no Subscription", Remedy: "subscribe, which adopts it: " + o.Command("install")}
	}
	if c := offer.Channel(o.Subscription.Spec.Channel); c != nil && o.CSV != nil && c.CurrentCSV != o.CSV.Name && c.Head.Version.GTE(o.CSV.Spec.Version.Version) {
		version = c.Head.Version.String()
	}
	switch reason, heldBack := o.State(), o.Condition(settings.HeldBack); {
	case o.Settings().Paused:
		hold = &Finding{Cause: "it is paused", Remedy: o.Command("resume")}
	case o.Waiting() != nil:
		hold = &Finding{Cause: "InstallPlan " + o.Plan.Name + " waits for approval", Remedy: o.approval()}
		if o.Plan.Status.Message != "" {
			hold.Details = []string{o.Plan.Status.Message}
		}
	case heldBack != "" && reason != settings.OutsideRange:
		hold = &Finding{Cause: heldBack, Remedy: "Davit carries on by itself once that is no longer so"}
		if strings.Contains(heldBack, settings.Version) {
			hold.Remedy = "widen the range: " + o.Command("pin", "RANGE") + o.orUnpin()
		}
	case version == "", reason == settings.Installing, reason == Unseen:
	case reason != Ready:
		hold = &Finding{Cause: "it is not ready"}
	default:
		hold = &Finding{Cause: fmt.Sprintf("no upgrade in channel %s leads on from %s", o.Channel(offer), o.Version()), Remedy: "look for another channel: " + o.Command("show")}
	}
	return version, hold
}

// NewerChannels names the other channels whose head is past the installed version.
func (o *Operator) NewerChannels(offer Offer) (found []Finding) {
	for _, c := range offer.Channels {
		if o.CSV != nil && c.Name != o.Channel(offer) && c.Head.Version.GT(o.CSV.Spec.Version.Version) {
			found = append(found, Finding{Cause: fmt.Sprintf("channel %s, which it does not follow, has %s", c.Name, c.Head.Version), Remedy: o.Command("upgrade", "--channel", c.Name)})
		}
	}
	return found
}

// Purpose says why the operator is installed at all.
func (c *Cluster) Purpose(o *Operator) Finding {
	var purpose Finding
	switch s := o.Subscription; {
	case s == nil:
		purpose.Cause = "its ClusterServiceVersion was applied by hand, or has outlived its Subscription"
	case o.Generated():
		purpose.Cause = "Davit subscribed to it as a dependency"
	default:
		purpose.Cause = fmt.Sprintf("Subscription %s asks for it from catalog %s", s.Name, o.Catalog())
	}
	if dependents := c.Dependents(o); len(dependents) > 0 {
		purpose.Details = []string{"needed by " + Names(dependents, o.Namespace)}
	} else if o.Generated() && o.CSV != nil && c.Refusal == nil {
		purpose.Details, purpose.Remedy = []string{"nothing needs it any more"}, o.Command("uninstall")
	}
	if c.Refusal != nil {
		purpose.Details = append(purpose.Details, c.Refusal.Error())
	}
	return purpose
}
