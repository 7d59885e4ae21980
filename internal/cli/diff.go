package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	k8syaml "k8s.io/apimachinery/pkg/util/yaml"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/review"
)

type planDiff struct {
	Plan     string   `json:"plan"`
	Installs []string `json:"installs"`
	// DataLoss names the stored values that the plan would drop.
	DataLoss string `json:"dataLoss,omitempty"`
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

// stepObjects gets the object of each step, from the bundle's image where the step only refers to it.
func (c *command) stepObjects(namespace string, status v1alpha1.InstallPlanStatus) ([]*review.Object, error) {
	var objects []*review.Object
	rendered := map[string][]*review.Object{}
	for _, step := range status.Plan {
		if step == nil {
			return nil, errors.New("a step is empty")
		}
		reference := plan.ReferenceIn(step)
		if reference == nil {
			object := stepReference(step)
			if err := k8syaml.Unmarshal([]byte(step.Resource.Manifest), &object.Object); err != nil {
				return nil, fmt.Errorf("the manifest of %s: %w", review.Key(object), err)
			}
			objects = append(objects, object)
			continue
		}
		if rendered[step.Resolving] == nil {
			for _, lookup := range status.BundleLookups {
				if lookup.Identifier == step.Resolving {
					reference.Image = cmp.Or(reference.Image, lookup.Path) // OLM's plans pin nothing.
				}
			}
			if reference.Image == "" {
				return nil, fmt.Errorf("%s has no image, and its content is kept in Davit's own namespace", step.Resolving)
			}
			content, err := c.pullBundle(reference.Image)
			if err == nil {
				rendered[step.Resolving], err = render.Bundle(content, render.Install{Namespace: namespace, Replaces: reference.Replaces, Properties: reference.Properties})
			}
			if err != nil {
				return nil, err
			}
		}
		key := review.Key(stepReference(step))
		at := slices.IndexFunc(rendered[step.Resolving], func(object *review.Object) bool { return review.Key(object) == key })
		if at < 0 {
			return nil, fmt.Errorf("the image of %s holds no %s", step.Resolving, key)
		}
		objects = append(objects, rendered[step.Resolving][at])
	}
	return objects, nil
}

// stepReference is an object with no more than the kind and the name of a step's.
func stepReference(step *v1alpha1.Step) *review.Object {
	resource := step.Resource
	object := kube.Empty(schema.GroupVersionKind{Group: resource.Group, Version: resource.Version, Kind: strings.Replace(resource.Kind, plan.BundleSecretKind, "Secret", 1)})
	object.SetName(resource.Name)
	return object
}

// madeFor names what was made for a CSV, itself first. Complete is false if its plan has been collected, which alone knew the bundle's own objects.
func madeFor(csv *explain.CSV, plans []v1alpha1.InstallPlan) (objects []*review.Object, complete bool, err error) {
	csv = csv.DeepCopy()
	csv.Kind = naming.CSVKind
	if objects, err = render.Bundle(&bundle.Bundle{CSV: csv}, render.Install{Namespace: csv.Namespace, Replaces: csv.Spec.Replaces}); err != nil {
		return nil, false, err
	}
	for i := range plans {
		if !plan.Created(&plans[i], csv.Name) {
			continue
		}
		complete = true
		for _, step := range plans[i].Status.Plan {
			if step != nil && step.Resolving == csv.Name && step.Resource.Kind != v1alpha1.SubscriptionKind && step.Resource.Kind != naming.CSVKind {
				objects = append(objects, stepReference(step))
			}
		}
	}
	return objects, complete, nil
}

func (c *command) diff(waiting *v1alpha1.InstallPlan) (*planDiff, error) {
	diff := &planDiff{Plan: waiting.Name, Installs: waiting.Spec.ClusterServiceVersionNames, DataLoss: waiting.Status.Message}
	after, err := c.stepObjects(waiting.Namespace, waiting.Status)
	if err != nil {
		return nil, fmt.Errorf("what InstallPlan %s would change cannot be shown: %w", waiting.Name, err)
	}
	cluster, err := c.read(waiting.Namespace)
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
			made, complete, err := madeFor(&cluster.CSVs[at], cluster.Plans)
			if err != nil {
				return nil, err
			}
			if replaced, names = append(replaced, made[0]), append(names, made[1:]...); !complete {
				diff.Notes = append(diff.Notes, "The plan of "+replaces+" is gone, so objects of its bundle that this one removes are not listed.")
			}
		}
	}
	// The old rights are read from the cluster, since a tenant can edit what a CSV claims to have.
	before, unread, err := c.live(waiting.Namespace, names)
	if len(unread) > 0 {
		diff.Notes = append(diff.Notes, "You may not read these, so they count as new: "+strings.Join(unread, ", "))
	}
	before, beforeErr := review.WithRunning(append(before, replaced...))
	after, afterErr := review.WithRunning(after)
	diff.Diff = review.Compare(inNamespace(waiting.Namespace, before), inNamespace(waiting.Namespace, after))
	if waiting.Annotations[plan.BackAnnotation] != "" && len(diff.CRDs) > 0 {
		diff.Notes = append(diff.Notes, "A step back keeps the newer CRDs, so those are differences and not changes.")
	}
	return diff, cmp.Or(err, beforeErr, afterErr)
}

// live reads those of the objects that exist, each once.
func (c *command) live(namespace string, names []*review.Object) (found []*review.Object, forbidden []string, err error) {
	var requests errgroup.Group
	var mutex sync.Mutex
	requests.SetLimit(parallelRequests)
	for _, name := range review.Distinct(names) {
		requests.Go(func() error {
			object := kube.Empty(name.GroupVersionKind())
			err := c.get(namespace, name.GetName(), object)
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
	}
	err = requests.Wait()
	slices.Sort(forbidden)
	return found, forbidden, err
}

func (d *planDiff) write(out *console) {
	out.linef("InstallPlan %s installs %s.", d.Plan, strings.Join(d.Installs, ", "))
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
