package csv

import (
	"context"
	"fmt"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/render"
)

// serviceWarmUp is how long a new Service gets, once its pods are ready, for every node to learn of them.
const serviceWarmUp = 3 * time.Second

// install makes everything that the CSV describes as it should be. Where all is well it writes nothing.
func (p *pass) install(ctx context.Context) error {
	if _, err := p.Group(p.csv.Namespace); err != nil {
		return apierrors.NewForbidden(corev1.Resource("serviceaccounts"), p.group.Spec.ServiceAccountName, err)
	}
	for _, r := range p.routes {
		if p.workload(r.deployment) == nil {
			return fmt.Errorf("%s %s names deployment %q, which the strategy lacks", r.kind, r.name, r.deployment)
		}
		if r.refused != nil {
			return r.refused
		}
	}
	if err := p.promote(ctx); err != nil {
		return err
	}
	// Routes learn of a new CA before any pod can serve under it, but a new route comes after its pods:
	// a webhook may cover the very Deployment that serves it.
	if err := p.writeRoutes(ctx, func(r *route) bool { return r.current }); err != nil {
		return err
	}
	for _, w := range p.workloads {
		if err := p.installWorkload(ctx, w); err != nil {
			return err
		}
	}
	if err := p.writeRoutes(ctx, func(r *route) bool { return !r.current && p.mayTakeOver(r) }); err != nil {
		return err
	}
	return p.prune(ctx)
}

func (p *pass) writeRoutes(ctx context.Context, due func(*route) bool) error {
	for _, r := range p.routes {
		// A ceded Deployment's certificate may be gone for a moment. Its new owner issues the next.
		if cert := p.workload(r.deployment).cert; !r.ceded && len(cert.CA) > 0 && due(r) {
			if err := r.write(ctx, cert.Bundle()); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *pass) mayTakeOver(r *route) bool {
	w := p.workload(r.deployment)
	if !r.inherited {
		return true
	}
	if !w.ready(p.csv) {
		return false
	}
	warm := condition(w.live, appsv1.DeploymentAvailable).LastTransitionTime.Add(serviceWarmUp)
	if r.elsewhere && p.now.Before(warm) {
		p.lookAgainAt(warm)
		return false
	}
	return true
}

func (p *pass) installWorkload(ctx context.Context, w *workload) error {
	if w.ceded {
		return nil
	}
	if w.cert != nil {
		service, err := p.service(ctx, w)
		if err != nil {
			return err
		}
		if err := p.writer(p.csv).Ensure(ctx, install.Install, render.ServingObjects(p.csv, w.entry, service, w.cert.Serving)); err != nil {
			return err
		}
		if err := p.bindForAuthentication(ctx, w); err != nil {
			return err
		}
		p.lookAgainAt(w.cert.Review)
		if due := metav1.NewTime(w.cert.Due); w.cert.Renewed || p.status.CertsRotateAt == nil {
			p.status.CertsLastUpdated, p.status.CertsRotateAt = new(metav1.NewTime(w.cert.Issued)), &due
		}
	}
	if w.live != nil && !w.outdated(p.csv) {
		return nil
	}
	return p.writer(p.csv).EnsureDeployment(ctx, w.desired)
}

// service is the one in front of a Deployment. It also has the ports of the bundle's Service of that name, if there is one.
func (p *pass) service(ctx context.Context, w *workload) (*corev1.Service, error) {
	var earlier []corev1.ServicePort
	for _, older := range p.ancestors {
		earlier = append(earlier, render.Ports(older, w.entry.Name)...)
	}
	service := render.Service(p.csv, w.entry, earlier)
	installed, err := record.Of(p.Cluster, p.csv)
	if installed == nil || !installed.Repairs("Service", service.Name) {
		return service, err
	}
	untyped, err := installed.Object(ctx, p.Cluster, "Service", service.Name)
	if untyped == nil {
		return service, err
	}
	shipped := &corev1.Service{}
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(untyped.Object, shipped); err != nil {
		return nil, fmt.Errorf("the bundle's Service %s: %w", service.Name, err)
	}
	shipped.Labels, shipped.Annotations = install.WithoutMarks(shipped.Labels), install.WithoutMarks(shipped.Annotations)
	render.JoinShipped(service, shipped)
	return service, nil
}

// bindForAuthentication uses OLM's names, which omit the namespace, unless an operator elsewhere has them.
func (p *pass) bindForAuthentication(ctx context.Context, w *workload) error {
	p.binding.Lock()
	defer p.binding.Unlock()
	delegator, reader := render.AuthBindings(p.csv, w.entry, "")
	ownDelegator, ownReader := render.AuthBindings(p.csv, w.entry, "-"+naming.FNV(p.csv.Namespace))
	if p.Cached(ownDelegator) != nil || p.heldElsewhere(delegator) || p.heldElsewhere(reader) {
		delegator, reader = ownDelegator, ownReader
	}
	return p.writer(p.csv).Ensure(ctx, install.Install, []client.Object{delegator, reader})
}

// heldElsewhere reports whether a binding of that name serves an operator of another namespace.
func (p *pass) heldElsewhere(binding client.Object) bool {
	live := p.Cached(binding)
	if live == nil {
		return false
	}
	_, subjects := kube.Binding(live)
	return len(subjects) > 0 && subjects[0].Namespace != p.csv.Namespace
}

// prune deletes what the CSV no longer describes.
func (p *pass) prune(ctx context.Context) error {
	owner := naming.CSVOwner(p.csv)
	stale := slices.DeleteFunc(p.deployments(p.csv), func(live client.Object) bool { return deploys(p.csv, live.GetName()) })
	for _, live := range p.admissionConfigurations(owner) {
		if !slices.ContainsFunc(p.routes, func(r *route) bool {
			return r.object != nil && r.object.GetName() == live.GetName() && p.KindOf(r.object) == p.KindOf(live)
		}) {
			stale = append(stale, live)
		}
	}
	for _, live := range p.APIServices.OwnedBy(owner) {
		if !p.csv.OwnsAPIService(live.Name) {
			stale = append(stale, live)
		}
	}
	var services []string
	for _, live := range p.Services.OwnedBy(owner) {
		if naming.OwnerOf(live) == owner && live.Annotations[apply.Stamp] != "" {
			services = append(services, live.Name)
			stale = append(stale, p.staleServing(live)...)
		}
	}
	if stopped, err := p.stopConversions(ctx, p.csv, p.droppedConversions(services)); !stopped {
		return err
	}
	return p.writer(p.csv).Remove(ctx, stale...)
}

// staleServing lists a Service that no route needs any more, after the objects that were made with it.
func (p *pass) staleServing(service *corev1.Service) []client.Object {
	if slices.ContainsFunc(p.routes, func(r *route) bool { return render.ServiceName(r.deployment) == service.Name }) {
		return nil
	}
	owner := naming.CSVOwner(p.csv)
	made := slices.Concat(p.Certificates.Untyped().OwnedBy(owner), p.Roles.Untyped().OwnedBy(owner),
		p.RoleBindings.Untyped().OwnedBy(owner), p.ClusterRoleBindings.Untyped().OwnedBy(owner))
	made = slices.DeleteFunc(made, func(object client.Object) bool { return !render.MadeWith(service.Name, object.GetName()) })
	return append(made, service)
}

// pruneOldNames deletes what early OLM releases made for the CSV's APIs.
func (p *pass) pruneOldNames(ctx context.Context) error {
	for _, api := range p.csv.GetOwnedAPIServiceDescriptions() {
		for _, old := range render.OldNames(p.csv.Namespace, api) {
			err := p.Reader.Get(ctx, client.ObjectKeyFromObject(old), old)
			if err == nil && naming.OwnerOf(old) == naming.CSVOwner(p.csv) {
				err = p.writer(p.csv).Remove(ctx, old)
			}
			if client.IgnoreNotFound(err) != nil {
				return err
			}
		}
	}
	return nil
}
