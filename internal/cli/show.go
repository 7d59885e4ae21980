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

	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/review"
)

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
		chosen, err := c.choose(args[0], *source, *from, *channelName)
		if err != nil {
			return err
		}
		s := show(chosen)
		if !*withRights {
			s.Unread = "--rights is false"
		} else if err := c.readRights(&s, chosen); err != nil {
			s.Unread = err.Error()
		}
		return c.print(s, func() { s.write(c.out) })
	})
}

func show(chosen *choice) shown {
	head := chosen.channel.Head.ClusterServiceVersionSpec
	s := shown{
		searchResult: searchResult{chosen.PackageName, chosen.Version.String(), chosen.channel.Name, chosen.Catalog(), summaryOf(head)},
		Provider:     head.Provider.Name, Deprecation: chosen.Deprecation.Message,
	}
	if chosen.isHead() {
		s.describe(head)
	}
	for _, listed := range chosen.Channels {
		one := shownChannel{Name: listed.Name, Default: listed.Name == chosen.DefaultChannel, Deprecation: listed.Deprecation.Message}
		for _, entry := range listed.Entries {
			one.Versions = append(one.Versions, entry.Version.String())
		}
		s.Channels = append(s.Channels, one)
	}
	return s
}

func (s *shown) describe(spec v1alpha1.ClusterServiceVersionSpec) {
	s.InstallModes, s.MinKubeVersion = supportedModes(spec.InstallModes), spec.MinKubeVersion
	s.Provides = apisOf(spec.CustomResourceDefinitions.Owned, spec.APIServiceDefinitions.Owned)
	s.Requires = apisOf(spec.CustomResourceDefinitions.Required, spec.APIServiceDefinitions.Required)
}

// readRights needs the bundle itself: neither a PackageManifest nor a catalog's description has a CSV's permissions.
func (c *command) readRights(s *shown, chosen *choice) (err error) {
	if chosen.Local == nil {
		if chosen.Local, err = c.pullPackage(chosen.Offer); err != nil {
			return err
		}
	}
	listed := chosen.Local.Bundles[chosen.Name]
	if listed == nil {
		return fmt.Errorf("the catalog's image no longer has %s", chosen.Name)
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
	s.Rights = review.Rights("NAMESPACE", objects)
	return nil
}

// pullPackage reads a package from where its CatalogSource says.
func (c *command) pullPackage(offer explain.Offer) (*catalog.Package, error) {
	source, configMap := &v1alpha1.CatalogSource{}, &corev1.ConfigMap{}
	var index *catalog.Index
	err := c.cluster.Get(offer.CatalogSourceNamespace, offer.CatalogSource, source)
	switch {
	case err != nil:
	case content.FromConfigMap(source):
		if err = c.cluster.Get(source.Namespace, source.Spec.ConfigMap, configMap); err == nil {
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
	return packageIn(index, offer.PackageName)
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
