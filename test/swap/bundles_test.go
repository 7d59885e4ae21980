//go:build e2e

package swap_test

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/component-helpers/auth/rbac/validation"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/test/corpus"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

// realBundle is a bundle of the corpus, with what OLM made of it when it was installed alone.
type realBundle struct {
	Package, Version, Namespace, Scope string
	Phase                              olm.ClusterServiceVersionPhase `json:"csv"`

	files publish.Files
	csv   *CSV
}

// shape is how a CSV's permissions relate to its clusterPermissions. Only uncovered ones need to be promoted from
// Roles to ClusterRoles in an install for all namespaces.
type shape string

const (
	uncovered shape = "permissions beyond its clusterPermissions"
	covered   shape = "permissions that its clusterPermissions cover"
	empty     shape = "permissions with no rules"
	absent    shape = "no permissions"
)

// chooseBundles returns bundles that can be installed side by side for all namespaces. It takes the smallest first,
// and one of each shape in turn.
func chooseBundles(t *T, count int) []realBundle {
	candidates := map[shape][]realBundle{}
	owned := sets.New[string]()
	for _, candidate := range readBundles(t) {
		crds := candidate.ownedCRDs()
		if owned.HasAny(crds...) || candidate.interceptsOthers() {
			continue
		}
		owned.Insert(crds...)
		kind := candidate.shape()
		candidates[kind] = append(candidates[kind], candidate)
	}
	var chosen []realBundle
	for i := range count {
		for _, kind := range []shape{covered, empty, uncovered, absent} {
			if i < len(candidates[kind]) {
				chosen = append(chosen, candidates[kind][i])
			}
		}
	}
	t.Expect(chosen).NotTo(BeEmpty())
	return chosen[:min(count, len(chosen))]
}

// readBundles returns the bundles that OLM can take as far as Installing for all namespaces, in order of size.
func readBundles(t *T) []realBundle {
	root := corpus.Unpack(t.T, "bundles")
	results, err := os.Open(corpus.File(t.T, "olm-results.jsonl"))
	t.Must(err)
	defer results.Close()
	lines, err := manifest.All(results)
	t.Must(err)
	var bundles []realBundle
	for _, line := range lines {
		var found realBundle
		t.Must(json.Unmarshal(line, &found))
		if found.Scope != "all" {
			continue
		}
		dir := os.DirFS(filepath.Join(root, found.Package, found.Version))
		content, err := bundle.Read(dir)
		t.Must(err)
		found.csv = content.CSV
		// The one bundle with empty permissions is Pending only for want of CRDs, which the test supplies.
		if found.Phase != olm.CSVPhaseInstalling && found.shape() != empty {
			continue
		}
		found.files, err = publish.ReadDir(dir, ".")
		t.Must(err)
		bundles = append(bundles, found)
	}
	slices.SortStableFunc(bundles, func(a, b realBundle) int { return cmp.Compare(a.size(), b.size()) })
	return bundles
}

// publishCatalog pushes the bundles, and a catalog of them that declares no dependencies.
func publishCatalog(t *T, image string, bundles []realBundle) {
	type fields = map[string]any
	files := publish.Files{}
	for _, b := range bundles {
		bundleImage := "registry.example/corpus/" + b.Package + ":1"
		t.Must(t.Registry.Bundle(t.Ctx, bundleImage, b.files))
		version := bundle.PackageValue{PackageName: b.Package, Version: b.csv.Spec.Version.String()}
		files[b.Package+".json"] = slices.Concat(
			naming.JSON(fields{"schema": "olm.package", "name": b.Package, "defaultChannel": publish.Channel}),
			naming.JSON(fields{
				"schema": "olm.channel", "package": b.Package, "name": publish.Channel,
				"entries": []fields{{"name": b.csv.Name}},
			}),
			naming.JSON(fields{
				"schema": "olm.bundle", "package": b.Package, "name": b.csv.Name, "image": bundleImage,
				"properties": []any{bundle.NewProperty(bundle.TypePackage, version)},
			}))
	}
	_, err := t.Registry.PushOnto(t.Ctx, image, catalogServer(t), files.Under("configs"))
	t.Must(err)
}

func (b realBundle) size() int {
	total := 0
	for _, data := range b.files {
		total += len(data)
	}
	return total
}

func (b realBundle) ownedCRDs() []string {
	var names []string
	for _, crd := range b.csv.Spec.CustomResourceDefinitions.Owned {
		names = append(names, crd.Name)
	}
	return names
}

// interceptsOthers reports whether a webhook covers an API group that is not the operator's own. The webhook's pod
// never starts, so it could refuse the writes of the other installs.
func (b realBundle) interceptsOthers() bool {
	groups := sets.New[string]()
	for _, name := range b.ownedCRDs() {
		_, group, _ := strings.Cut(name, ".")
		groups.Insert(group)
	}
	for _, webhook := range b.csv.Spec.WebhookDefinitions {
		for _, rule := range webhook.Rules {
			if !groups.HasAll(rule.APIGroups...) {
				return true
			}
		}
	}
	return false
}

func (b realBundle) shape() shape {
	strategy := b.csv.Spec.InstallStrategy.StrategySpec
	if len(strategy.Permissions) == 0 {
		return absent
	}
	hasRules := func(permission olm.StrategyDeploymentPermissions) bool { return len(permission.Rules) > 0 }
	if !slices.ContainsFunc(strategy.Permissions, hasRules) {
		return empty
	}
	clusterRules := map[string][]rbacv1.PolicyRule{}
	for _, permission := range strategy.ClusterPermissions {
		name := permission.ServiceAccountName
		clusterRules[name] = append(clusterRules[name], permission.Rules...)
	}
	for _, permission := range strategy.Permissions {
		held, _ := validation.Covers(clusterRules[permission.ServiceAccountName], permission.Rules)
		if !held {
			return uncovered
		}
	}
	return covered
}
