package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// consent is what the user has agreed to on the command line.
type consent struct {
	dataLoss, handOver bool
	// saveTo is the file for the values that are to be dropped.
	saveTo string
}

// refuse returns an error unless the user has agreed to all that the waiting plan asks.
func (agreed consent) refuse(o *explain.Operator) error {
	if o.Waiting() == nil {
		return nil
	}
	given := map[string]bool{install.MayDrop: agreed.dataLoss, install.HandOverTo: agreed.handOver}
	for _, request := range install.RequestsOf(o.Plan) {
		if !given[request.Annotation] {
			return exitf(exitNo, "InstallPlan %s waits for consent: %s\nThis gives it: %s",
				o.Plan.Name, o.Plan.Status.Message, o.ApproveCommand())
		}
	}
	return nil
}

// giveConsent saves the values at risk, and then annotates each object that a plan asks about, with the user's own
// rights.
func (c *command) giveConsent(waiting *v1alpha1.InstallPlan, saveTo string) error {
	requests := install.RequestsOf(waiting)
	// Trying first saves nothing for someone who may not consent, and gives no consent by halves.
	for _, request := range requests {
		if err := c.annotate(request, client.DryRunAll); err != nil {
			return fmt.Errorf("only someone who may change %s can consent: %w", request.Subject(), err)
		}
	}
	if err := c.saveValues(requests, saveTo); err != nil {
		return fmt.Errorf("the values cannot be saved, so nothing is approved: %w", err)
	}
	for _, request := range requests {
		// Whoever can edit the plan can edit its requests, so what is shown is what is written.
		c.progress.linef("Annotating %s with %s=%s", request.Subject(), request.Annotation, request.Value)
		if err := c.annotate(request); err != nil {
			return err
		}
	}
	return nil
}

func (c *command) annotate(request install.Request, options ...client.PatchOption) error {
	object := kube.Empty(schema.FromAPIVersionAndKind(request.APIVersion, request.Kind))
	object.SetNamespace(request.Namespace)
	object.SetName(request.Name)
	annotations := map[string]string{request.Annotation: request.Value}
	patch := naming.JSON(map[string]any{"metadata": map[string]any{"annotations": annotations}})
	err := c.cluster.API.Patch(c.cluster.Ctx, object, client.RawPatch(types.MergePatchType, patch), options...)
	return client.IgnoreNotFound(err)
}

// savedValue is one entry of the file of dropped values.
type savedValue struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Namespace  string `json:"namespace,omitempty"`
	Name       string `json:"name"`
	crdcheck.Value
}

// saveValues overwrites no file, since an earlier one may hold values that exist nowhere else any more.
func (c *command) saveValues(requests []install.Request, path string) error {
	losses := slices.DeleteFunc(slices.Clone(requests), func(request install.Request) bool {
		return request.Annotation != install.MayDrop
	})
	if len(losses) == 0 {
		return nil
	}
	saved := []savedValue{}
	for _, request := range losses {
		values, err := c.valuesAtRisk(request)
		if err != nil {
			return err
		}
		saved = append(saved, values...)
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	encoder := json.NewEncoder(file)
	encoder.SetIndent("", "  ")
	if err := errors.Join(encoder.Encode(saved), file.Sync(), file.Close()); err != nil {
		return err
	}
	c.progress.linef("Saved %s to %s.", count(len(saved), "value"), path)
	return nil
}

func (c *command) valuesAtRisk(request install.Request) (saved []savedValue, _ error) {
	crd := &crdcheck.CRD{}
	loss, err := request.Loss()
	if err := errors.Join(err, c.cluster.Get("", request.Name, crd)); err != nil {
		return nil, err
	}
	fields := slices.Sorted(maps.Keys(loss.Fields))
	// Versions that need no converter show the same value.
	seen := sets.New[string]()
	for _, version := range request.Versions {
		err := crdcheck.Each(c.cluster.Ctx, c.cluster.API, crd, version, func(object *unstructured.Unstructured) {
			for _, field := range fields {
				for _, value := range crdcheck.ValuesOf(object, field) {
					key := naming.HashJSON([]any{object.GetUID(), value})
					if !seen.Has(key) {
						seen.Insert(key)
						saved = append(saved, savedValue{
							object.GetAPIVersion(), object.GetKind(), object.GetNamespace(), object.GetName(), value,
						})
					}
				}
			}
		})
		if err != nil {
			return nil, err
		}
	}
	return saved, nil
}
