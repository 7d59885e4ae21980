package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/review"
)

type searchResult struct {
	Name    string `json:"name"`
	Version string `json:"version"`
	Channel string `json:"channel"`
	Catalog string `json:"catalog,omitempty"`
	Summary string `json:"summary,omitempty"`
}

func searchCommand() *cobra.Command {
	c := newCommand("search [WORD...]", "Find packages by name, description, keyword or API", cobra.ArbitraryArgs,
		"davit search postgres", "davit search --catalog ./catalog")
	c.connectionFlags()
	source := c.catalogFlag()
	return c.does(func(words []string) error {
		listings, err := c.listings(*source, "")
		if err != nil {
			return err
		}
		results := search(listings, words)
		err = c.print(results, func() {
			rows := [][]string{{"NAME", "VERSION", "CHANNEL", "CATALOG", "SUMMARY"}}
			for _, r := range results {
				rows = append(rows, []string{r.Name, r.Version, r.Channel, cmp.Or(r.Catalog, "-"), fmt.Sprintf("%.70s", r.Summary)})
			}
			if len(results) > 0 {
				c.out.table("", rows)
			}
		})
		if len(listings) == 0 && *source == "" {
			return exitf(exitNo, `no catalog offers anything to namespace %s; see "davit catalog --help"`, c.namespace)
		} else if len(results) == 0 {
			return exitf(exitNo, "none of %s matches", count(len(listings), "package"))
		}
		return err
	})
}

// search keeps the packages that have every word, those with all in their name first.
func search(listings []listing, words []string) []searchResult {
	hasAll := func(texts ...string) bool {
		text := strings.ToLower(strings.Join(texts, "\n"))
		return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(text, strings.ToLower(word)) })
	}
	slices.SortStableFunc(listings, func(a, b listing) int { return cmp.Compare(a.PackageName, b.PackageName) })
	results := map[bool][]searchResult{true: {}}
	for _, l := range listings {
		spec := l.channel("").CurrentCSVDesc.ClusterServiceVersionSpec
		about := []string{l.PackageName, spec.DisplayName, spec.Provider.Name, summaryOf(spec), spec.Annotations["categories"]}
		if hasAll(slices.Concat(about, spec.Keywords, apisOf(spec.CustomResourceDefinitions.Owned, spec.APIServiceDefinitions.Owned))...) {
			inName := hasAll(l.PackageName)
			results[inName] = append(results[inName], searchResult{l.PackageName, spec.Version.String(), l.DefaultChannel, l.catalog(), summaryOf(spec)})
		}
	}
	return append(results[true], results[false]...)
}

func apisOf(crds []v1alpha1.CRDDescription, services []v1alpha1.APIServiceDescription) (names []string) {
	for _, crd := range crds {
		names = append(names, fmt.Sprintf("%s (%s/%s)", crd.Kind, bundle.CRDAPI(crd).Group, crd.Version))
	}
	for _, api := range services {
		names = append(names, fmt.Sprintf("%s (%s/%s)", api.Kind, api.Group, api.Version))
	}
	return names
}

type shown struct {
	searchResult
	Provider       string         `json:"provider,omitempty"`
	Deprecation    string         `json:"deprecation,omitempty"`
	Channels       []shownChannel `json:"channels"`
	InstallModes   []string       `json:"installModes"`
	MinKubeVersion string         `json:"minKubeVersion,omitempty"`
	Provides       []string       `json:"provides,omitempty"`
	Requires       []string       `json:"requires,omitempty"`
	// Rights is null where they were not read, and Unread says why.
	Rights []review.Right `json:"rights"`
	Unread string         `json:"unread,omitempty"`
}

type shownChannel struct {
	Name        string   `json:"name"`
	Default     bool     `json:"default,omitempty"`
	Versions    []string `json:"versions"`
	Deprecation string   `json:"deprecation,omitempty"`
}

func showCommand() *cobra.Command {
	c := newCommand("show PACKAGE[@RANGE]", "Show a package's channels, versions, install modes and the rights that it asks for", cobra.ExactArgs(1),
		"davit show greeter", "davit show greeter@1.x --catalog ./catalog")
	c.connectionFlags()
	source := c.catalogFlag()
	c.completesPackages(source)
	channelName := c.Flags().String("channel", "", "the channel to describe a version of")
	from := c.Flags().String("source", "", "the cluster's catalog, where several offer the package")
	withRights := c.Flags().Bool("rights", true, "pull the bundle, and for a cluster's package its catalog, to learn the rights")
	return c.does(func(args []string) error {
		name, versions, err := splitRange(args[0])
		if err != nil {
			return err
		}
		listings, err := c.listings(*source, name)
		if err != nil {
			return err
		}
		l, err := c.best(listings, name, *from)
		if err != nil {
			return err
		}
		channel, entry, err := l.pick(*channelName, versions)
		if err != nil {
			return err
		}
		s := show(l, channel, entry)
		if !*withRights {
			s.Unread = "--rights is false"
		} else if err := c.readRights(&s, l, entry.Name); err != nil {
			s.Unread = err.Error()
		}
		return c.print(s, func() { s.write(c.out) })
	})
}

func show(l listing, channel *listedChannel, entry listedEntry) shown {
	head := channel.CurrentCSVDesc.ClusterServiceVersionSpec
	s := shown{
		searchResult: searchResult{l.PackageName, entry.Version.String(), channel.Name, l.catalog(), summaryOf(head)},
		Provider:     head.Provider.Name, Deprecation: l.Deprecation.Message,
	}
	if entry.Name == channel.CurrentCSV { // A listing describes no other version.
		s.describe(head)
	}
	for _, listed := range l.Channels {
		one := shownChannel{Name: listed.Name, Default: listed.Name == l.DefaultChannel, Deprecation: listed.Deprecation.Message}
		for _, entry := range listed.Entries {
			one.Versions = append(one.Versions, entry.Version.String())
		}
		s.Channels = append(s.Channels, one)
	}
	return s
}

func (s *shown) describe(spec v1alpha1.ClusterServiceVersionSpec) {
	s.InstallModes, s.MinKubeVersion = supportedModes(spec), spec.MinKubeVersion
	s.Provides = apisOf(spec.CustomResourceDefinitions.Owned, spec.APIServiceDefinitions.Owned)
	s.Requires = apisOf(spec.CustomResourceDefinitions.Required, spec.APIServiceDefinitions.Required)
}

// readRights needs the bundle itself: neither a PackageManifest nor a catalog's description has a CSV's permissions.
func (c *command) readRights(s *shown, l listing, csv string) (err error) {
	if l.local == nil {
		if l.local, err = c.pullPackage(l); err != nil {
			return err
		}
	}
	listed := l.local.Bundles[csv]
	if listed == nil {
		return fmt.Errorf("the catalog's image no longer has %s", csv)
	}
	found, err := c.content(listed)
	if err != nil {
		return err
	}
	objects, err := render.Bundle(found, render.Install{Namespace: "NAMESPACE"})
	if err != nil {
		return err
	}
	s.describe(found.CSV.Spec)
	s.Rights = review.Rights(inNamespace("NAMESPACE", objects))
	return nil
}

func inNamespace(namespace string, objects []*review.Object) []*review.Object {
	for _, object := range objects {
		object.SetNamespace(namespace)
	}
	return objects
}

// pullPackage reads a package from where its CatalogSource says.
func (c *command) pullPackage(l listing) (*catalog.Package, error) {
	source, configMap := &v1alpha1.CatalogSource{}, &corev1.ConfigMap{}
	var index *catalog.Index
	err := c.get(l.CatalogSourceNamespace, l.CatalogSource, source)
	switch {
	case err != nil:
	case content.FromConfigMap(source):
		if err = c.get(source.Namespace, source.Spec.ConfigMap, configMap); err == nil {
			index, err = catalog.FromConfigMap(configMap.Data)
		}
	case source.Spec.Image == "":
		err = errors.New("its catalog is a server inside the cluster")
	default:
		extract := cmp.Or(cmp.Or(source.Spec.GrpcPodConfig, &v1alpha1.GrpcPodConfig{}).ExtractContent, &v1alpha1.ExtractContentConfig{})
		err = c.withImage(source.Spec.Image, extract.CatalogDir, into(&index))
	}
	if err != nil {
		return nil, err
	}
	return packageIn(index, l.PackageName)
}

func (s shown) write(out *console) {
	out.linef("%s %s", s.Name, s.Version)
	rows := [][]string{
		{"Summary:", s.Summary}, {"Provider:", s.Provider}, {"Catalog:", s.Catalog}, {"Deprecated:", s.Deprecation},
		{"Install modes:", strings.Join(s.InstallModes, ", ")}, {"Kubernetes from:", s.MinKubeVersion},
		{"Provides:", strings.Join(s.Provides, ", ")}, {"Requires:", strings.Join(s.Requires, ", ")},
	}
	out.table("  ", slices.DeleteFunc(rows, func(row []string) bool { return row[1] == "" }))
	out.heading("Channels:")
	rows = nil
	for _, channel := range s.Channels {
		if channel.Default {
			channel.Name += " (default)"
		}
		if rows = append(rows, []string{channel.Name, strings.Join(channel.Versions, ", ")}); channel.Deprecation != "" {
			rows = append(rows, []string{"", "deprecated: " + channel.Deprecation})
		}
	}
	out.table("  ", rows)
	if s.Rights == nil {
		out.heading("Rights are not shown: %s", s.Unread)
	} else {
		writeRights(out, "Rights", s.Rights)
	}
}

func writeRights(out *console, title string, rights []review.Right) {
	if len(rights) == 0 {
		out.heading("%s: none", title)
		return
	}
	out.heading("%s:", title)
	rows := [][]string{{"SCOPE", "ACCOUNT", "RESOURCE", "VERBS"}}
	for _, right := range rights {
		rows = append(rows, []string{right.Scope, right.Subject, right.Resource, strings.Join(right.Verbs, ", ")})
	}
	out.table("  ", rows)
}
