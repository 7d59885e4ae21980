package installplan

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/tenancy"
)

const rehearsalWidth = 8

// execute rehearses the plan and then applies it: CRDs, CSVs, roles, and the rest.
func (r *run) execute(ctx context.Context) error {
	if later := r.Superseder(r.plan); later != nil { // Running both would install two versions.
		return plan.Lasting(fmt.Errorf("superseded by InstallPlan %s", later.Name))
	}
	if err := r.load(ctx); err != nil {
		return err
	}
	for _, it := range r.items {
		if it.kind() == naming.CSVKind {
			if err := r.vouch(ctx, it); err != nil {
				return err
			}
		}
	}
	r.plan.Status.AttenuatedServiceAccountRef = cmp.Or(r.group.Status.ServiceAccountRef, r.plan.Status.AttenuatedServiceAccountRef)
	if err := r.rehearse(kube.Rehearse(ctx)); err != nil {
		return err
	}
	for _, it := range r.inOrder() {
		if err := r.carryOut(ctx, it); err != nil {
			return err
		}
		if it.kind() == naming.CSVKind {
			if err := r.record(ctx, it); err != nil {
				return err
			}
		}
	}
	return r.noteEstablished(ctx)
}

func (r *run) inOrder() []*item {
	rank := map[string]int{bundle.CRDKind: -3, naming.CSVKind: -2, "Role": -1, "ClusterRole": -1, v1alpha1.SubscriptionKind: 1}
	return slices.SortedStableFunc(slices.Values(r.items), func(a, b *item) int { return rank[a.kind()] - rank[b.kind()] })
}

// scoped is the context for a step's writes. CRDs are always Davit's to write.
func (r *run) scoped(ctx context.Context) context.Context {
	user := tenancy.ScopedUser(r.group)
	if ref := r.plan.Status.AttenuatedServiceAccountRef; user == "" && ref != nil && !plan.Own(r.plan) {
		user = serviceaccount.MakeUsername(r.plan.Namespace, ref.Name)
	}
	return kube.As(ctx, user)
}

func pending(it *item) bool {
	return !plan.Done(it.step) && it.step.Status != v1alpha1.StepStatusWaitingForAPI
}

// rehearse tries each step that is still to come as a dry run, so that a plan that would be refused changes nothing.
func (r *run) rehearse(ctx context.Context) error {
	failures := make([]error, len(r.items))
	var losses lossError
	var mutex sync.Mutex
	var group errgroup.Group
	group.SetLimit(rehearsalWidth)
	for i, it := range r.items {
		// Whoever can edit a plan can mark a step as done, and the record would extend its role to other namespaces.
		if !pending(it) && (it.kind() != "Role" || r.group.Spec.ServiceAccountName == "") || r.needsEarlierStep(it) {
			continue
		}
		group.Go(func() error {
			if it.kind() == bundle.CRDKind {
				var lost []string
				lost, failures[i] = r.checkStored(ctx, it)
				mutex.Lock()
				losses = append(losses, lost...)
				mutex.Unlock()
			}
			if failures[i] == nil {
				_, failures[i] = r.write(ctx, it)
			}
			if failures[i] == nil && it.kind() == naming.CSVKind {
				failures[i] = r.rehearseDeployments(ctx, it.csv)
			}
			return nil
		})
	}
	_ = group.Wait() // The first failure in the plan's order is reported, so that the message holds still.
	if err := cmp.Or(failures...); err != nil {
		return err
	}
	if slices.Sort(losses); len(losses) > 0 && r.plan.Annotations[lossAnnotation] != strings.Join(losses, ", ") {
		return losses
	}
	return nil
}

// needsEarlierStep reports whether a dry run would fail only for want of a role or a CRD that the plan has yet to make.
func (r *run) needsEarlierStep(it *item) bool {
	role, _, _ := unstructured.NestedString(it.object.Object, "roleRef", "name")
	return slices.ContainsFunc(r.items, func(other *item) bool {
		switch other.kind() {
		case "Role", "ClusterRole":
			return pending(other) && other.object.GetName() == role && r.group.Spec.ServiceAccountName != ""
		case bundle.CRDKind:
			return !plan.Done(other.step) && slices.ContainsFunc(bundle.CRDAPIs(other.object), func(api bundle.API) bool {
				return api.Kind == it.object.GetKind() && api.Group == it.object.GroupVersionKind().Group
			})
		}
		return false
	})
}

// rehearseDeployments protects a running version from an upgrade whose Deployments would be refused.
// A first install has nothing to protect, and its CSV reports the refusal.
func (r *run) rehearseDeployments(ctx context.Context, csv *kube.CSV) error {
	if r.Original(r.plan.Namespace, csv.Spec.Replaces) == nil {
		return nil
	}
	for _, entry := range csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs {
		var settings render.Settings
		if len(render.Ports(csv, entry.Name)) > 0 {
			settings.CAHash = "rehearsal"
		}
		deployment := render.Deployment(csv, entry, settings)
		deployment.OwnerReferences = nil
		if err := apply.Deployment(r.scoped(ctx), r.Cluster, deployment); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) carryOut(ctx context.Context, it *item) error {
	if !pending(it) {
		return nil
	}
	ctx, warnings := kube.CollectWarnings(ctx)
	created, err := r.write(ctx, it)
	switch {
	case err != nil:
		return err
	case created && it.kind() == bundle.CRDKind:
		it.step.Status = v1alpha1.StepStatusWaitingForAPI
	case created:
		it.step.Status = v1alpha1.StepStatusCreated
	default:
		it.step.Status = v1alpha1.StepStatusPresent
	}
	if texts := warnings(); len(texts) > 0 {
		r.metrics.PlanWarnings.Inc()
		r.Eventf(&corev1.ObjectReference{
			APIVersion: v1alpha1.InstallPlanAPIVersion, Kind: v1alpha1.InstallPlanKind, Namespace: r.plan.Namespace, Name: r.plan.Name, UID: r.plan.UID,
			FieldPath: fmt.Sprintf("status.plan[%d]", it.index),
		}, corev1.EventTypeWarning, "AppliedWithWarnings", "%d warning(s) generated during installation of operator %q (%s %q): %s",
			len(texts), it.step.Resolving, it.kind(), it.step.Resource.Name, strings.Join(texts, ", "))
	}
	return nil
}

func (r *run) noteEstablished(ctx context.Context) error {
	for _, it := range r.items {
		if it.step.Status != v1alpha1.StepStatusWaitingForAPI {
			continue
		}
		crd, err := r.CRD(ctx, it.object.GetName())
		switch {
		case err != nil:
			return err
		case crd == nil:
			it.step.Status = v1alpha1.StepStatusNotPresent
		case kube.Established(crd):
			it.step.Status = v1alpha1.StepStatusCreated
		}
	}
	return nil
}

// createOnce leaves an existing object untouched.
func (r *run) createOnce(ctx context.Context, object client.Object) (bool, error) {
	if csv := r.Copies.Get(object.GetNamespace(), object.GetName()); csv != nil && r.KindOf(object) == kube.CSVKind {
		return false, fmt.Errorf("%s already serves this namespace from namespace %s", csv.Name, csv.Labels[naming.CopiedFrom])
	}
	if live := r.Cached(object); live != nil && live.GetDeletionTimestamp() != nil {
		return false, fmt.Errorf("an earlier %s is still being deleted", live.GetName())
	}
	err := r.Create(r.scoped(ctx), object)
	if apierrors.IsAlreadyExists(err) {
		return false, nil
	}
	return err == nil, err
}
