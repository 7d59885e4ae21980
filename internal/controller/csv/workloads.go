package csv

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/certs"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/tuning"
)

// workload is one Deployment of the CSV's strategy.
type workload struct {
	entry         v1alpha1.StrategyDeploymentSpec
	live, desired *appsv1.Deployment
	// cert is set if the Deployment serves an API or a webhook.
	cert *certs.Plan
	// ceded says that a successor has taken the Deployment over.
	ceded bool
}

func (p *pass) findWorkloads(ctx context.Context) error {
	p.workloads = nil
	for _, entry := range p.csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs {
		w := &workload{entry: entry, live: p.Deployments.Get(p.csv.Namespace, entry.Name)}
		w.ceded = p.cedes(w)
		settings := tuning.Of(p.Cluster, p.csv, w.live)
		if len(render.Ports(p.csv, entry.Name)) > 0 {
			if err := p.planCertificate(ctx, w); err != nil {
				return err
			}
			settings.CAHash = certs.Hash(w.cert.CA)
		}
		w.desired = render.Deployment(p.csv, entry, settings)
		p.workloads = append(p.workloads, w)
	}
	return nil
}

func (p *pass) workload(name string) *workload {
	if i := slices.IndexFunc(p.workloads, func(w *workload) bool { return w.entry.Name == name }); i >= 0 {
		return p.workloads[i]
	}
	return nil
}

func (p *pass) cedes(w *workload) bool {
	if service := p.Services.Get(p.csv.Namespace, render.ServiceName(w.entry.Name)); service != nil && isOneOf(naming.OwnerOf(service), p.descendants) {
		return true
	}
	if w.live != nil {
		return isOneOf(naming.OwnerOf(w.live), p.descendants)
	}
	return slices.ContainsFunc(p.descendants, func(newer *kube.CSV) bool { return install.HasStarted(newer) && deploys(newer, w.entry.Name) })
}

func (p *pass) planCertificate(ctx context.Context, w *workload) error {
	key := kube.Key{Namespace: p.csv.Namespace, Name: render.SecretName(w.entry.Name)}
	secret := p.Certificates.Get(key.Namespace, key.Name)
	if secret == nil && w.live != nil {
		// Old releases of OLM did not label it, and a new certificate would restart the pods.
		secret = &corev1.Secret{}
		if err := p.Reader.Get(ctx, key, secret); client.IgnoreNotFound(err) != nil {
			return err
		}
	}
	if w.ceded {
		w.cert = &certs.Plan{Serving: certs.FromSecret(secret)}
		return nil
	}
	var inUse certs.InUse
	if w.live != nil {
		inUse = certs.InUse{CAHash: w.live.Spec.Template.Annotations[naming.CAHash], Settled: rolloutWait(w.live) == ""}
		for _, r := range p.routes {
			inUse.Trusted = append(inUse.Trusted, r.liveCA...)
		}
	}
	plan, err := certs.FromSecret(secret).Next(certs.Hosts(render.ServiceName(w.entry.Name), p.csv.Namespace), inUse, p.now)
	w.cert = &plan
	return err
}

// outdated compares by hash, never by the live spec, so that scaling by hand lasts.
func (w *workload) outdated(csv *kube.CSV) bool {
	return w.live.Labels[naming.DeploymentHash] != w.desired.Labels[naming.DeploymentHash] || !naming.References(w.live, csv.UID) ||
		!naming.Contains(w.live.Labels, w.entry.Label) || !naming.Contains(w.live.Spec.Template.Annotations, csv.Annotations)
}

// ready reports whether the pods that run are the ones that the CSV asks for.
func (w *workload) ready(csv *kube.CSV) bool {
	return w.live != nil && !w.outdated(csv) && rolloutWait(w.live) == ""
}

// rolloutWait says what a Deployment's health waits for.
func rolloutWait(d *appsv1.Deployment) string {
	wait := func(format string, args ...any) string {
		return fmt.Sprintf("waiting for deployment %s to become ready: %s", d.Name, fmt.Sprintf(format, args...))
	}
	available := condition(d, appsv1.DeploymentAvailable)
	switch {
	// One text for every step of an ordinary rollout spares the CSV, and its copies, a write for each.
	case d.Status.ObservedGeneration < d.Generation, d.Status.Replicas > d.Status.UpdatedReplicas, available.Status != corev1.ConditionTrue:
		if failure := condition(d, appsv1.DeploymentReplicaFailure); failure.Status == corev1.ConditionTrue {
			return wait("its pods cannot be created; see its %s condition", failure.Type)
		}
		return wait("its new pods are not all available")
	case stalled(d):
		return wait("it exceeded its progress deadline")
	}
	return ""
}

func stalled(d *appsv1.Deployment) bool {
	return d.Status.ObservedGeneration >= d.Generation && condition(d, appsv1.DeploymentProgressing).Reason == "ProgressDeadlineExceeded"
}

// unavailableSince is zero for a Deployment that is available.
func unavailableSince(d *appsv1.Deployment) time.Time {
	if available := condition(d, appsv1.DeploymentAvailable); available.Status == corev1.ConditionFalse {
		return available.LastTransitionTime.Time
	}
	return time.Time{}
}

func condition(d *appsv1.Deployment, kind appsv1.DeploymentConditionType) appsv1.DeploymentCondition {
	if i := slices.IndexFunc(d.Status.Conditions, func(c appsv1.DeploymentCondition) bool { return c.Type == kind }); i >= 0 {
		return d.Status.Conditions[i]
	}
	return appsv1.DeploymentCondition{}
}
