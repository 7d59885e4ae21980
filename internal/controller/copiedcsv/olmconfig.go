package copiedcsv

import (
	"context"
	"slices"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

const disabledReason = operatorsv1.DisabledCopiedCSVsConditionType

// reportConfig says on OLMConfig whether the copies of all-namespaces operators are as it asks.
func (c *controller) reportConfig(ctx context.Context, _ kube.Key) error {
	config := c.Config()
	enabled := config.CopiedCSVsAreEnabled()
	global := slices.DeleteFunc(kube.WithoutCopies(c.CSVs.By(kube.ByTarget, "")), func(csv *kube.CSV) bool { return !copiable(csv) })
	hidden := global
	if enabled {
		hidden = nil
	}
	if err := c.warn(ctx, hidden); err != nil || config == nil {
		return err
	}
	condition := metav1.Condition{Type: disabledReason, Status: metav1.ConditionFalse, Reason: "CopiedCSVsDisabled", ObservedGeneration: config.Generation}
	switch settled := c.settled(global); {
	case enabled && settled:
		condition.Reason, condition.Message = "CopiedCSVsEnabled", "Copied CSVs are enabled and present across the cluster"
	case enabled:
		condition.Reason, condition.Message = "CopiedCSVsEnabled", "Copied CSVs are enabled and at least one copied CSVs is missing"
	case settled:
		condition.Status = metav1.ConditionTrue
		condition.Message = "Copied CSVs are disabled and no unexpected copied CSVs were found for operators installed in AllNamespace mode"
	default:
		condition.Message = "Copied CSVs are disabled and at least one unexpected copied CSV was found for an operator installed in AllNamespace mode"
	}
	status := config.Status.DeepCopy()
	if !meta.SetStatusCondition(&status.Conditions, condition) {
		return nil
	}
	_, err := c.SetStatus(ctx, config, status)
	return err
}

// settled reports whether each active namespace has just the copies that belong there.
func (c *controller) settled(csvs []*kube.CSV) bool {
	for _, namespace := range c.Namespaces.All() {
		for _, csv := range csvs {
			if namespace.DeletionTimestamp != nil || c.Original(namespace.Name, csv.Name) != nil {
				continue
			}
			copied := c.Copies.Get(namespace.Name, csv.Name)
			if belongs := c.belongsIn(csv, namespace.Name); belongs && copied == nil || !belongs && copied != nil && copied.Labels[naming.CopiedFrom] == csv.Namespace {
				return false
			}
		}
	}
	return true
}

// warn keeps one Event on each of these CSVs, and on no other.
func (c *controller) warn(ctx context.Context, hidden []*kube.CSV) error {
	wanted := sets.New[types.UID]()
	for _, csv := range hidden {
		wanted.Insert(csv.UID)
	}
	if c.warned != nil && c.warned.Equal(wanted) {
		return nil
	}
	var events corev1.EventList
	if err := c.Reader.List(ctx, &events, client.MatchingFields{"reason": disabledReason}); err != nil {
		return err
	}
	missing := wanted.Clone()
	for _, event := range events.Items {
		if missing.Has(event.InvolvedObject.UID) {
			missing.Delete(event.InvolvedObject.UID)
		} else if err := c.Delete(ctx, kube.Davit, &event); err != nil {
			return err
		}
	}
	for _, csv := range hidden {
		if !missing.Has(csv.UID) {
			continue
		}
		now := metav1.Now()
		err := c.Create(ctx, kube.Davit, &corev1.Event{
			ObjectMeta: metav1.ObjectMeta{Namespace: csv.Namespace, Name: "disabled-copies." + string(csv.UID)},
			InvolvedObject: corev1.ObjectReference{
				APIVersion: kube.CSVKind.GroupVersion().String(), Kind: kube.CSVKind.Kind, Namespace: csv.Namespace, Name: csv.Name, UID: csv.UID,
			},
			Type: corev1.EventTypeWarning, Reason: disabledReason, Message: "CSV copying disabled for " + csv.Namespace + "/" + csv.Name,
			Source: corev1.EventSource{Component: kube.EventSource}, FirstTimestamp: now, LastTimestamp: now, Count: 1,
		})
		if err != nil {
			return err
		}
	}
	c.warned = wanted
	return nil
}
