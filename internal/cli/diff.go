package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/live"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/review"
)

type planDiff struct {
	Plan     string   `json:"plan"`
	Installs []string `json:"installs"`
	// DataLoss names the stored values that the plan would drop.
	DataLoss string `json:"dataLoss,omitempty"`
	// NotOwned names the objects that would have to be handed over.
	NotOwned string `json:"notOwned,omitempty"`
	review.Diff
	Notes []string `json:"notes,omitempty"`
}

func diffCommand() *cobra.Command {
	c := newCommand("diff OPERATOR", "Show what the plan that waits for approval would change, new rights and CRDs first", cobra.ExactArgs(1),
		"davit diff greeter", "davit diff greeter --mirror quay.io=mirror.example.com -o json")
	c.pullFlags()
	return c.onSubscription(func(o *explain.Operator, _ []string) error {
		if o.Waiting() == nil {
			return noPlanWaits(o)
		}
		diff, err := c.diff(o.Waiting())
		if err != nil {
			return err
		}
		return c.print(diff, func() { diff.write(c.out) })
	})
}

func noPlanWaits(o *explain.Operator) error {
	return exitf(exitNo, "no plan of %s waits for approval; see: %s", o.Name, o.Command("why"))
}

func (c *command) diff(waiting *v1alpha1.InstallPlan) (*planDiff, error) {
	diff := &planDiff{Plan: waiting.Name, Installs: waiting.Spec.ClusterServiceVersionNames}
	if slices.ContainsFunc(install.RequestsOf(waiting), func(request install.Request) bool { return request.Annotation == install.MayDrop }) {
		diff.DataLoss = waiting.Status.Message
	} else if len(install.RequestsOf(waiting)) > 0 {
		diff.NotOwned = waiting.Status.Message
	}
	after, err := review.Planned(waiting.Namespace, waiting.Status, c.pullBundle)
	if err != nil {
		return nil, fmt.Errorf("what InstallPlan %s would change cannot be shown: %w", waiting.Name, err)
	}
	cluster, err := c.cluster.Read(waiting.Namespace)
	if err != nil {
		return nil, err
	}
	var replaced, names []*review.Object
	for _, object := range after {
		if object.GetKind() != naming.CSVKind {
			names = append(names, object)
			continue
		}
		replaces, _, _ := unstructured.NestedString(object.Object, "spec", "replaces")
		if at := slices.IndexFunc(cluster.CSVs, func(csv explain.CSV) bool { return csv.Name == replaces }); at >= 0 {
			made, complete, err := review.MadeFor(&cluster.CSVs[at], cluster.Plans)
			if err != nil {
				return nil, err
			}
			if replaced, names = append(replaced, made[0]), append(names, made[1:]...); !complete {
				diff.Notes = append(diff.Notes, "The plan of "+replaces+" is gone, so objects of its bundle that this one removes are not listed.")
			}
		}
	}
	// The old rights are read from the cluster, since a tenant can edit what a CSV claims to have.
	before, unread, err := c.existing(waiting.Namespace, names)
	if len(unread) > 0 {
		diff.Notes = append(diff.Notes, "You may not read these, so they count as new: "+strings.Join(unread, ", "))
	}
	before, beforeErr := review.WithRunning(append(before, replaced...))
	after, afterErr := review.WithRunning(after)
	diff.Diff = review.Compare(waiting.Namespace, before, after)
	if waiting.Annotations[plan.BackAnnotation] != "" && len(diff.CRDs) > 0 {
		diff.Notes = append(diff.Notes, "A step back keeps the newer CRDs, so those are differences and not changes.")
	}
	return diff, cmp.Or(err, beforeErr, afterErr)
}

// existing reads those of the objects that exist, each once.
func (c *command) existing(namespace string, names []*review.Object) (found []*review.Object, forbidden []string, err error) {
	var mutex sync.Mutex
	err = live.Each(review.Distinct(names), func(_ int, name *review.Object) error {
		object := kube.Empty(name.GroupVersionKind())
		err := c.cluster.Get(namespace, name.GetName(), object)
		mutex.Lock()
		defer mutex.Unlock()
		switch {
		case err == nil:
			found = append(found, object)
		case apierrors.IsForbidden(err):
			forbidden = append(forbidden, review.Key(name))
		case !apierrors.IsNotFound(err) && !meta.IsNoMatchError(err):
			return err
		}
		return nil
	})
	slices.Sort(forbidden)
	return found, forbidden, err
}

func (d *planDiff) write(out *console) {
	out.linef("InstallPlan %s installs %s.", d.Plan, strings.Join(d.Installs, ", "))
	if d.NotOwned != "" {
		out.heading("NOT THE OPERATOR'S: %s", d.NotOwned)
	}
	if d.DataLoss != "" {
		out.heading("DATA LOSS: %s", d.DataLoss)
	}
	writeRights(out, "New rights", d.NewRights)
	writeChanges(out, "CRD changes", d.CRDs)
	writeChanges(out, "Other changes", d.Objects)
	if len(d.DroppedRights) > 0 {
		writeRights(out, "Rights given up", d.DroppedRights)
	}
	for _, note := range d.Notes {
		out.heading("%s", note)
	}
}

func writeChanges(out *console, title string, changes []review.Change) {
	out.heading("%s:%s", title, map[bool]string{true: " none"}[len(changes) == 0])
	for _, change := range changes {
		out.linef("  %-6s  %s", change.Action, change.Object)
		for _, detail := range change.Details {
			out.linef("            %s", detail)
		}
	}
}
