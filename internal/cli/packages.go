package cli

import (
	"cmp"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/settings"
)

// catalogFlag lets a command read a catalog itself, in place of asking a cluster.
func (c *command) catalogFlag() *string {
	source := c.Flags().String("catalog", "", "read this directory or image, and use no cluster")
	c.pullFlags()
	return source
}

// offers are those of the package with that name, or with none of all, best catalog first.
func (c *command) offers(source, name string) ([]explain.Offer, error) {
	if source == "" {
		if err := c.connect(); err != nil {
			return nil, err
		}
		return c.cluster.Offers(c.namespace, name)
	}
	index, err := c.loadCatalog(source)
	if err != nil {
		return nil, err
	}
	if name != "" {
		pkg, err := packageIn(index, name)
		if err != nil {
			return nil, err
		}
		return []explain.Offer{explain.OfferOf(pkg)}, nil
	}
	var offers []explain.Offer
	for _, pkg := range index.Packages {
		if pkg.Err == nil {
			offers = append(offers, explain.OfferOf(pkg))
		} else {
			c.progress.linef("Warning: package %s is invalid, and left out: %v", pkg.Name, pkg.Err)
		}
	}
	return offers, nil
}

func (c *command) completesPackages(source *string) {
	c.completes(func() (names []string, err error) {
		offers, err := c.offers(*source, "")
		for _, offer := range offers {
			names = append(names, offer.PackageName)
		}
		return names, err
	})
}

// choice is one version of a package, and where it is offered.
type choice struct {
	explain.Offer
	channel *explain.Channel
	explain.Entry
	// versions is the range that was asked for.
	versions *settings.Range
}

// choose looks PACKAGE[@RANGE] up in a local catalog or, with none, in the cluster's. Source and channel may narrow the search.
func (c *command) choose(argument, local, source, channel string) (*choice, error) {
	name, versions, err := splitRange(argument)
	if err != nil {
		return nil, err
	}
	offers, err := c.offers(local, name)
	if err != nil {
		return nil, err
	}
	offer, found := explain.Best(offers, source)
	if !found {
		which := "no catalog"
		if source != "" {
			which += " named " + source
		}
		return nil, exitf(exitNo, `%s offers %s to namespace %s; see "davit search" and "davit catalog list"`, which, name, c.namespace)
	}
	chosen := &choice{Offer: offer, versions: versions}
	if chosen.channel, chosen.Entry, err = offer.Pick(channel, versions); err != nil {
		return nil, exitf(exitNo, `%w; "davit show" lists those that it has`, err)
	}
	return chosen, nil
}

// isHead reports whether the channel's description is of this version.
func (c *choice) isHead() bool { return c.Name == c.channel.CurrentCSV }

func summaryOf(spec v1alpha1.ClusterServiceVersionSpec) string {
	line, _, _ := strings.Cut(strings.TrimLeft(cmp.Or(spec.Annotations["description"], spec.Description, spec.DisplayName), "# \r\n"), "\n")
	return strings.TrimSpace(line)
}

func supportedModes(all []v1alpha1.InstallMode) (modes []string) {
	for _, mode := range all {
		if mode.Supported {
			modes = append(modes, string(mode.Type))
		}
	}
	return modes
}
