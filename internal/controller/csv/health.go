package csv

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"time"

	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	registration "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1/helper"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/lifecycle"
	"davit.dev/davit/internal/naming"
)

// discoveryInterval paces questions to an aggregated API, which announces no change to its kinds.
const discoveryInterval = 2 * time.Second

// judge looks at what is installed, and fills in the facts about its drift and its health.
func (p *pass) judge(ctx context.Context, facts *lifecycle.Facts) error {
	if err := p.findRoutes(ctx); err != nil {
		return err
	}
	if err := p.findWorkloads(ctx); err != nil {
		return err
	}
	facts.Waiting, facts.Stalled, facts.BrokenAPI, facts.Outage = "", "", "", 0
	for _, w := range p.workloads {
		if !w.ceded {
			p.judgeWorkload(w, facts)
		}
	}
	for _, r := range p.routes {
		p.judgeRoute(r, facts)
	}
	if facts.Waiting == "" || facts.Outage == 0 {
		p.judgeAPIs(ctx, facts)
	}
	return nil
}

func (p *pass) judgeWorkload(w *workload, facts *lifecycle.Facts) {
	if w.cert != nil {
		facts.CertDue = facts.CertDue || w.cert.Renewed
	}
	if w.live == nil {
		facts.Missing = "missing deployment with name=" + w.entry.Name
		facts.Waiting = "installing: " + facts.Missing
		return
	}
	if w.outdated(p.csv) {
		facts.Outdated = fmt.Sprintf("deployment %s is out of date", w.entry.Name)
	}
	if wait := rolloutWait(w.live); wait != "" {
		facts.Waiting = cmp.Or(facts.Waiting, "installing: "+wait)
	}
	if stalled(w.live) {
		facts.Stalled = fmt.Sprintf("deployment %s exceeded its progress deadline", w.entry.Name)
	}
	p.noteOutage(unavailableSince(w.live), facts)
}

func (p *pass) noteOutage(since time.Time, facts *lifecycle.Facts) {
	if !since.IsZero() {
		facts.Outage = max(facts.Outage, p.now.Sub(since), time.Nanosecond)
	}
}

func (p *pass) judgeRoute(r *route, facts *lifecycle.Facts) {
	w := p.workload(r.deployment)
	if r.ceded || w != nil && r.current && bytes.HasPrefix(r.liveCA, w.cert.CA) {
		return
	}
	fault, waiting := &facts.WebhookFault, "webhooks not installed"
	if r.kind == apiServiceKind.Kind {
		fault, waiting = &facts.APIFault, "apiServices not installed"
	}
	facts.Waiting = cmp.Or(facts.Waiting, waiting)
	if !r.inherited || w == nil {
		*fault = fmt.Sprintf("%s %s is missing, or has the wrong service or CA", r.kind, r.name)
	}
}

func (p *pass) judgeAPIs(ctx context.Context, facts *lifecycle.Facts) {
	for _, api := range p.csv.Spec.APIServiceDefinitions.Owned {
		live := p.APIServices.Get("", api.GetName())
		if live == nil || naming.OwnerOf(live) != naming.CSVOwner(p.csv) {
			continue
		}
		served, err := p.answers(ctx, api)
		if served {
			continue
		}
		if err != nil && facts.Waiting == "" && !kube.Passing(err) {
			facts.BrokenAPI = fmt.Sprintf("discovery of %s fails", api.GetName())
		}
		facts.Waiting = cmp.Or(facts.Waiting, "apiServices not installed")
		if available := registration.GetAPIServiceConditionByType(live, registrationv1.Available); available != nil && available.Status == registrationv1.ConditionFalse {
			p.noteOutage(available.LastTransitionTime.Time, facts)
		}
	}
}
