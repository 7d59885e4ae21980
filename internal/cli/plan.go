package cli

import (
	"fmt"
	"slices"

	"github.com/blang/semver/v4"
	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/types"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/resolve"
	"davit.dev/davit/internal/review"
)

type planned struct {
	Package string `json:"package"`
	Version string `json:"version"`
	Channel string `json:"channel"`
	Catalog string `json:"catalog"`
	// Dependency says that it was not asked for by name.
	Dependency bool             `json:"dependency,omitempty"`
	HeldBack   string           `json:"heldBack,omitempty"`
	Objects    []*review.Object `json:"objects"`
}

func planCommand() *cobra.Command {
	c := newCommand("plan PACKAGE[@RANGE]... --catalog DIR|IMAGE", "Show what an empty namespace would get, and the objects that would be made", cobra.MinimumNArgs(1),
		"davit plan greeter --catalog ./catalog", "davit plan greeter@1.x --catalog ./catalog --kube-version 1.30 -o yaml")
	c.pullFlags()
	sources := c.Flags().StringArray("catalog", nil, "a directory or an image; of several, the earlier has priority")
	_ = c.MarkFlagRequired("catalog")
	channel := c.Flags().String("channel", "", "the channel of the first package")
	namespace := c.Flags().StringP("namespace", "n", "default", "the namespace to plan for")
	kubeVersion := c.Flags().String("kube-version", "", "the version of Kubernetes to plan for (default: one that is new enough)")
	return c.does(func(args []string) (err error) {
		problem := resolve.Problem{Namespace: *namespace, KubeVersion: resolve.NewestKube}
		if *kubeVersion != "" {
			if problem.KubeVersion, err = semver.ParseTolerant(*kubeVersion); err != nil {
				return exitf(exitUsage, "--kube-version %q is no version", *kubeVersion)
			}
		}
		labels := map[types.NamespacedName]string{}
		for i, source := range *sources {
			index, err := c.loadCatalog(source)
			if err != nil {
				return err
			}
			name := types.NamespacedName{Namespace: *namespace, Name: fmt.Sprint("catalog-", i+1)}
			problem.Catalogs, labels[name] = append(problem.Catalogs, &resolve.Catalog{NamespacedName: name, Priority: -i, Index: index}), source
		}
		if problem.Wants, err = wants(args, problem.Catalogs); err != nil {
			return err
		}
		problem.Wants[0].Channel = *channel
		result := resolve.Resolve(problem)
		for _, want := range problem.Wants {
			if err := result.Outcomes[want.Name].Err; err != nil {
				return exitf(exitNo, "%s cannot be installed: %w", want.Name, err)
			}
		}
		return c.printPlan(*namespace, result, labels)
	})
}

// wants takes each package from the first catalog that has it.
func wants(args []string, catalogs []*resolve.Catalog) (all []resolve.Want, _ error) {
	for _, argument := range args {
		name, versions, err := splitRange(argument)
		if err != nil {
			return nil, err
		}
		if slices.ContainsFunc(all, func(want resolve.Want) bool { return want.Name == name }) {
			return nil, exitf(exitUsage, "%s is named twice", name)
		}
		source := catalogs[max(slices.IndexFunc(catalogs, func(c *resolve.Catalog) bool { return c.Index.Package(name) != nil }), 0)]
		if _, err := packageIn(source.Index, name); err != nil {
			return nil, err
		}
		all = append(all, resolve.Want{Name: name, Package: name, Catalog: source.NamespacedName, Range: versions})
	}
	return all, nil
}

// printPlan prints the choices even if a bundle cannot be had, and then fails.
func (c *command) printPlan(namespace string, result resolve.Result, labels map[types.NamespacedName]string) error {
	var all []planned
	var unread error
	for _, group := range result.Groups {
		for _, choice := range group.Choices {
			entry := choice.Entry
			one := planned{Package: entry.Bundle.Package, Version: entry.Bundle.Version.String(), Channel: entry.Channel.Name, Catalog: labels[choice.Catalog]}
			if one.Dependency = len(choice.Wants) == 0; !one.Dependency {
				one.HeldBack = result.Outcomes[choice.Wants[0]].HeldBack
			}
			if unread == nil {
				if one.Objects, unread = c.objectsOf(namespace, choice); unread != nil {
					unread = fmt.Errorf("the objects of %s cannot be shown: %w", entry.Name, unread)
				}
			}
			all = append(all, one)
		}
	}
	err := c.print(all, func() {
		for i, one := range all {
			if i > 0 {
				c.out.write("\n")
			}
			c.out.linef("%s %s, from channel %s of %s%s", one.Package, one.Version, one.Channel, one.Catalog, map[bool]string{true: ", as a dependency"}[one.Dependency])
			if one.HeldBack != "" {
				c.out.linef("  (%s)", one.HeldBack)
			}
			var rows [][]string
			for _, object := range one.Objects {
				rows = append(rows, []string{object.GetKind(), object.GetName()})
			}
			c.out.table("  ", rows)
		}
	})
	if unread != nil {
		return unread
	}
	return err
}

// objectsOf makes the steps that a cluster would, and adds what then runs the CSV.
func (c *command) objectsOf(namespace string, choice *resolve.Choice) ([]*review.Object, error) {
	content, err := c.content(choice.Entry.Bundle)
	if err != nil {
		return nil, err
	}
	status, err := plan.Status(namespace, []*resolve.Choice{choice}, []*bundle.Bundle{content})
	if err != nil {
		return nil, err
	}
	objects, err := review.Planned(namespace, status, c.pullBundle)
	if err != nil {
		return nil, err
	}
	return review.WithRunning(objects)
}
