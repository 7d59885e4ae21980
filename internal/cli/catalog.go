package cli

import (
	"cmp"
	"slices"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"davit.dev/davit/internal/explain"
)

func catalogCommand() *cobra.Command {
	command := &cobra.Command{
		Use: "catalog", Short: "Add, list and remove a cluster's catalogs", Args: cobra.NoArgs,
		Long:    "A catalog offers packages to its own namespace or, from the global catalog namespace (olm unless changed), to all.",
		Example: "  davit catalog add samples registry.example/samples/catalog:latest -n olm",
		Run:     func(c *cobra.Command, _ []string) { _ = c.Help() },
	}
	command.AddCommand(catalogAddCommand(), catalogListCommand(), catalogRemoveCommand())
	return command
}

type catalogStatus struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	Source    string `json:"source"`
	Priority  int    `json:"priority,omitempty"`
	State     string `json:"state"`
	Message   string `json:"message,omitempty"`
}

func catalogStatusOf(source *v1alpha1.CatalogSource) catalogStatus {
	spec := source.Spec
	return catalogStatus{
		source.Namespace, source.Name, cmp.Or(spec.Address, spec.Image, "ConfigMap "+spec.ConfigMap), spec.Priority,
		cmp.Or(explain.CatalogState(source), "UNKNOWN"), source.Status.Message,
	}
}

func catalogAddCommand() *cobra.Command {
	c := newCommand("add NAME IMAGE", "Add a catalog, and wait until it has been read", cobra.ExactArgs(2),
		"davit catalog add samples registry.example/samples/catalog:latest -n olm", "davit catalog add own registry.example/own/catalog:1 --secret login --dry-run")
	c.waitFlags()
	source := &v1alpha1.CatalogSource{Spec: v1alpha1.CatalogSourceSpec{SourceType: v1alpha1.SourceTypeGrpc}}
	c.Flags().IntVar(&source.Spec.Priority, "priority", 0, "where two catalogs could supply a package, the higher wins")
	c.Flags().StringSliceVar(&source.Spec.Secrets, "secret", nil, "pull secrets in the namespace, for the catalog and its bundles")
	poll := c.Flags().Duration("poll", 10*time.Minute, "how often to look for a new image; 0 never does")
	dryRun := c.Flags().Bool("dry-run", false, "print the CatalogSource, and change nothing")
	return c.onCluster(func(args []string) error {
		if _, err := name.ParseReference(args[1]); err != nil {
			return exitf(exitUsage, "%q is no image reference", args[1])
		}
		source.Namespace, source.Name, source.Spec.Image = c.namespace, args[0], args[1]
		if *poll != 0 {
			source.Spec.UpdateStrategy = &v1alpha1.UpdateStrategy{RegistryPoll: &v1alpha1.RegistryPoll{RawInterval: poll.String()}}
		}
		if *dryRun {
			return c.printManifests(source)
		}
		if err := c.cluster.Create(source); err != nil {
			return err
		}
		c.progress.linef("Reading %s", source.Spec.Image)
		err := c.cluster.Poll(func() (bool, error) {
			err := c.cluster.Reread(source)
			state := explain.CatalogState(source) // An invalid spec has none.
			return c.noWait || state != "CONNECTING" && state+source.Status.Message != "", err
		})
		s := catalogStatusOf(source)
		err = cmp.Or(err, c.print(s, func() { c.out.linef("Catalog %s in namespace %s is %s. %s", s.Name, s.Namespace, s.State, s.Message) }))
		if err == nil && !c.noWait && s.State != "READY" {
			return exitf(exitNo, "the catalog cannot be read; Davit keeps trying until it is removed")
		}
		return err
	})
}

func catalogListCommand() *cobra.Command {
	c := newCommand("list", "List the catalogs of all namespaces, or with -n of one", cobra.NoArgs, "davit catalog list")
	return c.onCluster(func([]string) error {
		var sources v1alpha1.CatalogSourceList
		if err := c.cluster.List(&sources, c.narrowed(), ""); err != nil {
			return err
		}
		statuses, rows := []catalogStatus{}, [][]string{{"NAMESPACE", "NAME", "SOURCE", "STATE", "MESSAGE"}}
		for i := range sources.Items {
			s := catalogStatusOf(&sources.Items[i])
			statuses, rows = append(statuses, s), append(rows, []string{s.Namespace, s.Name, s.Source, s.State, cmp.Or(s.Message, "-")})
		}
		return c.print(statuses, func() { c.out.table("", rows) })
	})
}

func catalogRemoveCommand() *cobra.Command {
	c := newCommand("remove NAME", "Remove a catalog; its operators keep running, and get no upgrades", cobra.ExactArgs(1), "davit catalog remove samples -n olm")
	c.yesFlag()
	return c.onCluster(func(args []string) error {
		source := &v1alpha1.CatalogSource{}
		if err := c.cluster.Get(c.namespace, args[0], source); apierrors.IsNotFound(err) {
			return exitf(exitNo, `namespace %s has no catalog %s; see "davit catalog list"`, c.namespace, args[0])
		} else if err != nil {
			return err
		}
		cluster, err := c.cluster.ReadAround(c.namespace)
		if err != nil {
			return err
		} else if cluster.Refusal != nil {
			c.progress.linef("Warning: it may have more users: %v", cluster.Refusal)
		}
		users := slices.DeleteFunc(slices.Clone(cluster.Operators()), func(o *explain.Operator) bool { return o.Catalog() != explain.Name(source) })
		if len(users) > 0 {
			c.progress.linef("Warning: these keep running, but get no upgrades and stop being Ready: %s", explain.Names(users, c.namespace))
		}
		if source.Spec.ConfigMap != "" {
			c.progress.linef("Warning: ConfigMap %s, which holds the catalog, is deleted with it.", source.Spec.ConfigMap)
		}
		if len(users) > 0 || source.Spec.ConfigMap != "" {
			if err := c.ask("Remove it?"); err != nil {
				return err
			}
		}
		if err := c.cluster.Remove(source); err != nil {
			return err
		}
		return c.print(catalogStatusOf(source), func() { c.out.linef("Catalog %s is removed from namespace %s.", source.Name, source.Namespace) })
	})
}
