package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"github.com/spf13/cobra"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/live"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/review"
)

// removal is what an uninstall takes away, and what it leaves.
type removal struct {
	Goes        []string       `json:"goes"`
	DeletesData bool           `json:"deletesData"`
	Data        []explain.Data `json:"data,omitempty"`
	Dependents  []string       `json:"dependents,omitempty"`
	Warnings    []string       `json:"warnings,omitempty"`

	operator *explain.Operator
}

func uninstallCommand() *cobra.Command {
	c := newCommand("uninstall OPERATOR", "Remove an operator; its CRDs and custom resources stay unless you say otherwise", cobra.ExactArgs(1),
		"davit uninstall greeter --dry-run", "davit uninstall greeter", "davit uninstall greeter --delete-data")
	c.timeoutFlag()
	c.yesFlag()
	deleteData := c.Flags().Bool("delete-data", false, "delete its custom resources first, and its CRDs last")
	dryRun := c.Flags().Bool("dry-run", false, "list what would go, and change nothing")
	return c.onOperator(c.cluster.ReadAround, func(cluster *explain.Cluster, o *explain.Operator, _ []string) error {
		r, err := c.planRemoval(cluster, o, *deleteData)
		if err != nil {
			return err
		}
		// The list is shown before any question, in whatever format the result is to be.
		if r.write(c.notes()); *dryRun {
			return c.print(r, func() {})
		}
		switch {
		case r.DeletesData && len(r.Data) > 0:
			if err = r.finalizable(); err == nil {
				err = c.confirm(fmt.Sprintf("This data cannot be brought back. Type %s to delete it:", o.Name), strings.ToLower(o.Name))
			}
		case len(r.Dependents) > 0:
			err = c.ask("Uninstall it all the same?")
		}
		if err == nil {
			err = c.uninstall(r)
		}
		if err != nil {
			return err
		}
		return c.print(r, func() { c.out.heading("%s is uninstalled from namespace %s.", o, o.Namespace) })
	})
}

func (c *command) planRemoval(cluster *explain.Cluster, o *explain.Operator, deleteData bool) (*removal, error) {
	r := &removal{DeletesData: deleteData, operator: o}
	if cluster.Refusal != nil && deleteData {
		return nil, fmt.Errorf("its data may be another operator's too: %w", cluster.Refusal)
	} else if cluster.Refusal != nil {
		r.Warnings = append(r.Warnings, "there may be more dependents: "+cluster.Refusal.Error())
	}
	if err := r.listGoing(cluster.Plans); err != nil {
		return nil, err
	}
	for _, name := range o.OwnedCRDs() {
		switch crd, resources, err := c.resourcesOf(name); {
		case err == nil:
			r.Data = append(r.Data, cluster.DataOf(o, crd, resources))
		case apierrors.IsNotFound(err):
		case deleteData:
			return nil, err
		default:
			r.Warnings = append(r.Warnings, fmt.Sprintf("the custom resources of %s stay, and cannot be listed: %v", name, err))
		}
	}
	for _, other := range cluster.Operators() {
		if other.Needs(o) {
			r.Dependents = append(r.Dependents, explain.Names([]*explain.Operator{other}, o.Namespace))
		} else if other.Generated() && o.Needs(other) && len(cluster.Dependents(other)) == 1 {
			r.Warnings = append(r.Warnings, fmt.Sprintf("%s came as a dependency, and stays until: %s", other, other.Command("uninstall")))
		}
	}
	return r, nil
}

func (r *removal) listGoing(plans []v1alpha1.InstallPlan) error {
	o := r.operator
	if o.Subscription != nil {
		r.Goes = append(r.Goes, "Subscription "+o.Subscription.Name)
	}
	var objects []*review.Object
	for _, csv := range o.CSVs() {
		made, complete, err := review.MadeFor(csv, plans)
		if err != nil {
			return err
		}
		if objects = append(objects, made...); !complete {
			r.Warnings = append(r.Warnings, "the plan of "+csv.Name+" is gone, so any further objects of its bundle go without being listed")
		}
	}
	objects, err := review.WithRunning(objects)
	for _, object := range review.Distinct(objects) {
		if object.GetKind() != bundle.CRDKind {
			r.Goes = append(r.Goes, review.Key(object))
		}
	}
	return err
}

// resourcesOf reads a CRD, and lists its custom resources in every namespace.
func (c *command) resourcesOf(name string) (*crdcheck.CRD, []metav1.PartialObjectMetadata, error) {
	crd := &crdcheck.CRD{}
	if err := c.cluster.Get("", name, crd); err != nil {
		return nil, nil, err
	}
	version := cmp.Or(crdcheck.ReadableVersion(crd), crdcheck.StorageVersion(crd))
	resources, err := c.cluster.ListMetadata(schema.GroupVersionKind{Group: crd.Spec.Group, Version: version.Name, Kind: crd.Spec.Names.Kind}, "")
	if err != nil { // Unwrapped, since "not found" here does not mean that there are none.
		return nil, nil, errors.New("listing " + name + ": " + err.Error())
	}
	return crd, resources, nil
}

// maxNamed bounds the custom resources of one CRD that are listed for people.
const maxNamed = 20

func (r *removal) write(out *console) {
	out.linef("These go, unless they were there before %s or another operator ships them:", r.operator.Name)
	for _, object := range r.Goes {
		out.linef("  %s", object)
	}
	if len(r.Data) > 0 {
		out.heading("%s", map[bool]string{true: "This data is DELETED:", false: "This data stays, with no operator to look after it (--delete-data deletes it):"}[r.DeletesData])
	}
	for _, data := range r.Data {
		line := fmt.Sprintf("CRD %s, with %s", data.CRD, count(len(data.Own), "custom resource"))
		if data.Shared && r.DeletesData {
			line = fmt.Sprintf("%s of CRD %s, which itself stays, as it is not this operator's alone", count(len(data.Own), "custom resource"), data.CRD)
		}
		out.linef("  %s", line)
		for _, name := range naming.Abridge(data.Names, maxNamed, "and ") {
			out.linef("    %s", name)
		}
	}
	if len(r.Dependents) > 0 {
		out.heading("Warning: it is needed by %s. While that has a Subscription, Davit installs a provider again.", strings.Join(r.Dependents, ", "))
	}
	for _, warning := range r.Warnings {
		out.heading("Warning: %s", warning)
	}
}

// finalizable refuses to begin a deletion that only a running operator could finish.
func (r *removal) finalizable() error {
	for _, data := range r.Data {
		at := slices.IndexFunc(data.Own, func(resource client.Object) bool { return len(resource.GetFinalizers()) > 0 })
		if at >= 0 && !r.operator.Runs() {
			return exitf(exitNo, "%s has finalizers, and the operator is not running to carry them out; see: %s", data.Names[at], r.operator.Command("why"))
		}
	}
	return nil
}

func (c *command) uninstall(r *removal) error {
	o := r.operator
	if r.DeletesData {
		if err := c.removeResources(r.Data); err != nil {
			return fmt.Errorf("%w; the operator is left running", err)
		}
	}
	csvs := o.CSVs()
	if o.Subscription != nil {
		// The Subscription goes first, or it would bring the CSV back. So would a plan that is under way.
		first := []client.Object{o.Subscription}
		if o.Plan != nil && !plan.Finished(o.Plan) && len(o.Plan.OwnerReferences) == 1 {
			first = append(first, o.Plan)
		}
		if err := c.cluster.RemoveAndWait(first...); err != nil {
			return err
		}
		// An upgrade may have gone on while the question was being answered.
		cluster, err := c.cluster.Read(o.Namespace)
		if err != nil {
			return err
		}
		for _, left := range cluster.Operators() {
			if left.Name == o.Name && left.Subscription == nil {
				csvs = append(csvs, left.CSVs()...)
			}
		}
	}
	var objects []client.Object
	for _, csv := range slices.Backward(csvs) { // An older one that outlived its successor would start again.
		objects = append(objects, csv)
	}
	if err := c.cluster.RemoveAndWait(objects...); err != nil {
		return err
	}
	c.warnOfKeptConversions(o)
	if !r.DeletesData {
		return nil
	}
	return c.removeCRDs(r.Data)
}

func (c *command) warnOfKeptConversions(o *explain.Operator) {
	for _, name := range o.OwnedCRDs() {
		crd := &crdcheck.CRD{}
		if c.cluster.Get("", name, crd) == nil && crd.Annotations[install.ConversionKept] != "" {
			c.progress.linef("Warning: CRD %s: %s. Installing the operator again ends that.", name, crd.Annotations[install.ConversionKept])
		}
	}
}

func (c *command) removeResources(all []explain.Data) error {
	var resources []client.Object
	for _, data := range all {
		resources = append(resources, data.Own...)
	}
	if err := live.Each(resources, func(_ int, resource client.Object) error { return c.cluster.Remove(resource) }); err != nil {
		return err
	}
	return c.cluster.AwaitGone(resources...)
}

// removeCRDs looks again first, since a CRD takes with it whatever was created after the confirmation.
func (c *command) removeCRDs(all []explain.Data) error {
	var crds []client.Object
	for _, data := range all {
		if data.Shared {
			continue
		}
		switch _, left, err := c.resourcesOf(data.CRD); {
		case client.IgnoreNotFound(err) != nil:
			return err
		case len(left) > 0:
			c.progress.linef("Warning: CRD %s stays, as it has %s that you were not shown.", data.CRD, count(len(left), "custom resource"))
		default:
			crds = append(crds, &extensionsv1.CustomResourceDefinition{ObjectMeta: metav1.ObjectMeta{Name: data.CRD}})
		}
	}
	return c.cluster.RemoveAndWait(crds...)
}
