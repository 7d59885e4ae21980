package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"github.com/spf13/cobra"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/explain"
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
		offers, err := c.offers(*source, "")
		if err != nil {
			return err
		}
		results := search(offers, words)
		err = c.print(results, func() {
			rows := [][]string{{"NAME", "VERSION", "CHANNEL", "CATALOG", "SUMMARY"}}
			for _, r := range results {
				rows = append(rows, []string{r.Name, r.Version, r.Channel, cmp.Or(r.Catalog, "-"), fmt.Sprintf("%.70s", r.Summary)})
			}
			if len(results) > 0 {
				c.out.table("", rows)
			}
		})
		if len(offers) == 0 && *source == "" {
			return exitf(exitNo, `no catalog offers anything to namespace %s; see "davit catalog --help"`, c.namespace)
		} else if len(results) == 0 {
			return exitf(exitNo, "none of %s matches", count(len(offers), "package"))
		}
		return err
	})
}

// search keeps the packages that have every word, those with all in their name first.
func search(offers []explain.Offer, words []string) []searchResult {
	hasAll := func(texts ...string) bool {
		text := strings.ToLower(strings.Join(texts, "\n"))
		return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(text, strings.ToLower(word)) })
	}
	slices.SortStableFunc(offers, func(a, b explain.Offer) int { return cmp.Compare(a.PackageName, b.PackageName) })
	results := map[bool][]searchResult{true: {}}
	for _, offer := range offers {
		spec := offer.Channel("").Head.ClusterServiceVersionSpec
		about := []string{offer.PackageName, spec.DisplayName, spec.Provider.Name, summaryOf(spec), spec.Annotations["categories"]}
		if hasAll(slices.Concat(about, spec.Keywords, apisOf(spec.CustomResourceDefinitions.Owned, spec.APIServiceDefinitions.Owned))...) {
			inName := hasAll(offer.PackageName)
			results[inName] = append(results[inName], searchResult{offer.PackageName, spec.Version.String(), offer.DefaultChannel, offer.Catalog(), summaryOf(spec)})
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
