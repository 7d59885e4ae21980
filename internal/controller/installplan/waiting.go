package installplan

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// recheckInterval paces the attempts of a plan that waits for something unwatched: a user's object, or a stored value.
const recheckInterval = 20 * time.Second

// questions are all that a plan needs consent for, so that it asks once.
type questions []*install.ConsentNeeded

func (q questions) Error() string {
	var messages []string
	for _, question := range q {
		messages = append(messages, question.Error())
	}
	const shown = 10
	return strings.Join(naming.Abridge(messages, shown, "and "), ". Also, ")
}

func questionsIn(err error) questions {
	if one, is := errors.AsType[*install.ConsentNeeded](err); is {
		return questions{one}
	}
	all, _ := errors.AsType[questions](err)
	return all
}

// approvalTakenBack annotates, in format 1, an approved plan that was made to wait for a second approval over stored
// values.
const approvalTakenBack = "davit.dev/drops-values"

// restoreApproval lets such a plan ask for consent, as any other does.
func (r *run) restoreApproval(ctx context.Context) error {
	if r.plan.Annotations[approvalTakenBack] == "" {
		return nil
	}
	restored, err := kube.Change(ctx, r.Cluster, kube.Davit, r.plan, func(p *v1alpha1.InstallPlan) {
		delete(p.Annotations, approvalTakenBack)
		p.Spec.Approved = true
	})
	r.plan = restored
	return err
}

// noteQuestions lists on the plan the annotations that it waits for, for "davit approve" and for people.
func (r *run) noteQuestions(ctx context.Context, asked questions) error {
	var requests []install.Request
	for _, question := range asked {
		requests = append(requests, question.Request)
	}
	noted, err := kube.Change(ctx, r.Cluster, kube.Davit, r.plan, func(p *v1alpha1.InstallPlan) {
		delete(p.Annotations, install.AwaitsConsent)
		if len(requests) > 0 {
			metav1.SetMetaDataAnnotation(&p.ObjectMeta, install.AwaitsConsent, string(naming.JSON(requests)))
		}
	})
	r.plan.ObjectMeta = noted.ObjectMeta
	return err
}

// waitFor reports whether an error only says that the plan has to wait. If so, the plan's status then says for what.
func (r *run) waitFor(err error) bool {
	asked := questionsIn(err)
	migrating, isMigrating := errors.AsType[*install.Migrating](err)
	var reason string
	delay := recheckInterval
	switch {
	case len(asked) > 0:
		reason, r.plan.Status.Phase = asked[0].Reason, v1alpha1.InstallPlanPhaseRequiresApproval
	case errors.As(err, new(*install.APIInUse)):
		reason = install.APIInUseReason
	case isMigrating && migrating.Obstacle != nil:
		reason, delay = install.MigrationBlockedReason, migrating.Wait
	case isMigrating:
		reason, delay = install.MigratingReason, migrating.Wait
	default:
		return false
	}
	r.setInstalled(corev1.ConditionFalse, v1alpha1.InstallPlanConditionReason(reason), err.Error())
	r.loop.WakeAfter(client.ObjectKeyFromObject(r.plan), delay)
	return true
}

// stopWaiting takes back the condition of a plan whose wait is over.
func (r *run) stopWaiting() {
	if installed := r.plan.Status.GetCondition(v1alpha1.InstallPlanInstalled); installed.Message != "" {
		r.setInstalled(corev1.ConditionFalse, v1alpha1.InstallPlanConditionReason(corev1.ConditionUnknown), "")
	}
}
