package resolve_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/blang/semver/v4"
	. "github.com/onsi/gomega"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/internal/resolve"
	"davit.dev/davit/internal/settings"
)

// properties reads a bundle such as "a2 +X ?Y b<2": version 2 of package a, which provides API X, and needs API Y and b below 2.
// "k9" needs Kubernetes 9, "!" is deprecated, and text in braces is an olm.constraint.
func properties(text string) (pkg, name string, all []bundle.Property) {
	words := strings.Fields(text)
	name = words[0]
	pkg, version := cutVersion(name)
	all = append(all, bundle.NewProperty(bundle.TypePackage, bundle.PackageValue{PackageName: pkg, Version: version + ".0.0"}))
	for _, word := range words[1:] {
		api := bundle.API{Group: "g", Version: "v1", Kind: word[1:]}
		switch word[0] {
		case '+':
			all = append(all, bundle.NewProperty(bundle.TypeAPI, api))
		case '?':
			all = append(all, bundle.NewProperty(bundle.TypeAPIRequired, api))
		case '!':
			all = append(all, bundle.NewProperty(bundle.TypeDeprecated, nil))
		case '{':
			all = append(all, bundle.Property{Type: bundle.TypeConstraint, Value: []byte(word)})
		case 'k':
			all = append(all, bundle.NewProperty(bundle.TypeCSVMetadata, map[string]string{"minKubeVersion": word[1:] + ".0.0"}))
		default:
			all = append(all, bundle.NewProperty(bundle.TypePackageRequired, bundle.PackageValue{PackageName: word[:1], VersionRange: word[1:] + ".0.0"}))
		}
	}
	return pkg, name, all
}

func cutVersion(name string) (pkg, version string) {
	at := strings.IndexAny(name, "0123456789")
	return name[:at], name[at:]
}

// source is a catalog in which each bundle replaces the one of its package before it.
func source(name string, priority int, bundles ...string) *Catalog {
	var text []byte
	entries := map[string][]catalog.Entry{}
	for _, described := range bundles {
		pkg, name, all := properties(described)
		entry := catalog.Entry{Name: name}
		if earlier := entries[pkg]; len(earlier) > 0 {
			entry.Replaces = earlier[len(earlier)-1].Name
		}
		entries[pkg] = append(entries[pkg], entry)
		text = append(text, naming.JSON(map[string]any{"schema": "olm.bundle", "package": pkg, "name": name, "image": "example.com/image", "properties": all})...)
	}
	for pkg, listed := range entries {
		text = append(text, naming.JSON(map[string]any{"schema": "olm.package", "name": pkg, "defaultChannel": "stable"})...)
		text = append(text, naming.JSON(map[string]any{"schema": "olm.channel", "package": pkg, "name": "stable", "entries": listed})...)
	}
	index, err := catalog.FromFiles(fstest.MapFS{"catalog.json": {Data: text}})
	if err != nil {
		panic(err)
	}
	return &Catalog{NamespacedName: types.NamespacedName{Namespace: "ns", Name: name}, Priority: priority, Index: index}
}

func installed(bundles ...string) (all []Installed) {
	for _, described := range bundles {
		_, name, list := properties(described)
		traits, _ := bundle.Describe(list)
		all = append(all, Installed{Name: name, Traits: traits})
	}
	return all
}

// problem subscribes to each letter in the catalog "main".
func problem(packages string, running []Installed, catalogs ...*Catalog) Problem {
	p := Problem{Namespace: "ns", Catalogs: catalogs, Installed: running, KubeVersion: semver.MustParse("1.34.0")}
	for pkg := range strings.SplitSeq(packages, "") {
		want := Want{Name: pkg, Package: pkg, Catalog: types.NamespacedName{Namespace: "ns", Name: "main"}}
		if i := slices.IndexFunc(running, func(csv Installed) bool { return csv.Package == pkg }); i >= 0 {
			want.Installed = running[i].Name
		}
		p.Wants = append(p.Wants, want)
	}
	return p
}

// summary is the groups, such as "a2+b1@other c1", and then each failure.
func summary(result Result) string {
	var parts, failures []string
	for _, group := range result.Groups {
		var names []string
		for _, choice := range group.Choices {
			names = append(names, strings.TrimSuffix(choice.Entry.Name+"@"+choice.Catalog.Name, "@main"))
		}
		parts = append(parts, strings.Join(names, "+"))
	}
	for name, outcome := range result.Outcomes {
		if outcome.Err != nil {
			failures = append(failures, name+": "+outcome.Err.Error())
		}
	}
	slices.Sort(failures)
	return strings.Join(append(parts, failures...), " ")
}

func TestChoices(t *testing.T) {
	main := func(bundles ...string) *Catalog { return source("main", 0, bundles...) }
	down := func(priority int) *Catalog {
		return &Catalog{NamespacedName: types.NamespacedName{Namespace: "ns", Name: "down"}, Priority: priority, Err: errors.New("offline")}
	}
	sharing := problem("a", nil, main("a1 ?X", "b1 +X"))
	sharing.Shared = installed("b1 +X")
	const cel = `{"cel":{"rule":"properties.exists(p,p.type=='olm.gvk'&&p.value.kind=='Y')"}}`
	const compound = `{"all":{"constraints":[{"gvk":{"group":"g","version":"v1","kind":"X"}},{"not":{"constraints":[{"package":{"packageName":"b","versionRange":">0.0.0"}}]}}]}}`
	for name, c := range map[string]struct {
		problem Problem
		want    string
	}{
		"the head":                       {problem("a", nil, main("a1", "a2")), "a2"},
		"one hop":                        {problem("a", installed("a1"), main("a1", "a2", "a3")), "a2"},
		"nothing at the head":            {problem("a", installed("a2"), main("a1", "a2")), ""},
		"dependencies of dependencies":   {problem("a", nil, main("a1 b<2", "b1 ?X", "b2", "c1 +X")), "a1+b1+c1"},
		"independent groups":             {problem("ab", nil, main("a1", "b1")), "a1 b1"},
		"backtracking":                   {problem("a", nil, main("a1", "a2 ?X")), "a1"},
		"too new or deprecated":          {problem("a", nil, main("a1", "a2 !", "a3 k9")), "a1"},
		"what runs serves":               {problem("a", installed("b1 +X"), main("a1 ?X", "b2 +X")), "a1"},
		"what runs for all serves":       {sharing, "a1"},
		"an upgrade breaks no dependent": {problem("b", installed("a1 b<2", "b1"), main("b1", "b2")), ""},
		"upgrades that need each other":  {problem("ab", installed("a1 b<2", "b1"), main("a1 b<2", "a2", "b1", "b2")), "a2+b2"},
		"an upgrade that need not wait":  {problem("ab", installed("b1 +X"), main("a1 ?X", "b1 +X", "b2 +X")), "b2 a1"},
		"a deleted dependency returns":   {problem("a", installed("a1 ?X"), main("a1 ?X", "b1 +X")), "b1"},
		"the requirer's catalog first":   {problem("a", nil, main("a1 ?X", "c1 +X"), source("other", 9, "b1 +X")), "a1+c1"},
		"then priority":                  {problem("a", nil, main("a1 ?X"), source("low", 1, "b1 +X"), source("top", 2, "c1 +X")), "a1+c1@top"},
		"an unreadable catalog below":    {problem("a", nil, main("a1 ?X"), down(1), source("top", 2, "c1 +X")), "a1+c1@top"},
		"an unreadable catalog above":    {problem("ab", nil, main("a0", "a1 ?X", "b1"), down(3), source("top", 2, "c1 +X")), "b1 a: error using catalogsource ns/down: offline"},
		"CEL":                            {problem("a", nil, main("a1 "+cel, "b1 +X", "c1 +Y")), "a1+c1"},
		"compound":                       {problem("a", nil, main("a1 "+compound, "b1 +X", "c1 +X")), "a1+c1"},
		"a failure harms no other": {
			problem("ab", nil, main("a1 ?X", "b1")),
			"b1 a: constraints not satisfiable: bundle a1 requires an operator providing an API with group: g, version: v1, kind: X, subscription a requires main/ns/stable/a1",
		},
		"a conflict with what runs": {
			problem("a", installed("b1 +X"), main("a1 +X")),
			"a: constraints not satisfiable: @existing/ns//b1 and main/ns/stable/a1 provide X (g/v1), " +
				"clusterserviceversion b1 exists and is not referenced by a subscription, subscription a requires main/ns/stable/a1",
		},
	} {
		t.Run(name, func(t *testing.T) { NewWithT(t).Expect(summary(Resolve(c.problem))).To(Equal(c.want)) })
	}
}

func TestAHeldBackVersionIsExplained(t *testing.T) {
	result := Resolve(problem("a", nil, source("main", 0, "a1", "a2 k9")))
	NewWithT(t).Expect(result.Outcomes["a"].HeldBack).To(Equal("a2 is held back: bundle a2 needs Kubernetes 9.0.0 and the cluster runs 1.34.0"))
}

// consistent checks by brute force that bundles can run together.
func consistent(bundles []string) error {
	provided := map[string]bool{}
	for _, described := range bundles {
		for i, word := range strings.Fields(described) {
			if i == 0 {
				word = word[:1]
			}
			if (i == 0 || word[0] == '+') && provided[word] {
				return fmt.Errorf("%s twice", word)
			}
			provided[word] = true
		}
	}
	for _, described := range bundles {
		for _, word := range strings.Fields(described)[1:] {
			met := word[0] == '+' || word[0] == '?' && provided["+"+word[1:]] ||
				slices.ContainsFunc(bundles, func(other string) bool { return other[0] == word[0] && other[1] < word[2] })
			if !met {
				return fmt.Errorf("%s lacks %s", described, word)
			}
		}
	}
	return nil
}

// Each group, applied alone to a namespace that works, must leave one that works, and the order of the input must not matter.
func TestEveryGroupKeepsTheNamespaceConsistent(t *testing.T) {
	words := rapid.SliceOfNDistinct(rapid.SampledFrom([]string{"+X", "+Y", "+Z", "?X", "?Y", "?Z", "a<2", "b<3", "c<4", "d<2"}), 0, 2, rapid.ID)
	rapid.Check(t, func(t *rapid.T) {
		var bundles, running []string
		byName := map[string]string{}
		for _, pkg := range "abcd" {
			for version := 1; version <= 3; version++ {
				name := fmt.Sprintf("%c%d", pkg, version)
				byName[name] = name + " " + strings.Join(words.Draw(t, name), " ")
				bundles = append(bundles, byName[name])
			}
			if more := append(slices.Clone(running), byName[string(pkg)+"1"]); rapid.Bool().Draw(t, "runs") && consistent(more) == nil {
				running = more
			}
		}
		p := problem(rapid.SampledFrom([]string{"a", "ab", "bc", "abc", "abcd"}).Draw(t, "wants"), installed(running...), source("main", 0, bundles...))
		result := Resolve(p)
		apply := func(state []string, group *Group) []string {
			state = slices.Clone(state)
			for _, choice := range group.Choices {
				state = append(slices.DeleteFunc(state, func(old string) bool { return old[:2] == choice.Replaces }), byName[choice.Entry.Name])
			}
			return state
		}
		together := running
		for _, group := range result.Groups {
			together = apply(together, group)
			if err := errors.Join(consistent(apply(running, group)), consistent(together)); err != nil || len(group.Wants) == 0 {
				t.Fatalf("%s on %q: %v", summary(result), running, err)
			}
		}
		slices.Reverse(p.Wants)
		slices.Reverse(p.Installed)
		if again := summary(Resolve(p)); again != summary(result) {
			t.Fatalf("%s, then %s", summary(result), again)
		}
	})
}

func TestUpgradesEndAtTheTopOfTheRangeAndNeverLeaveIt(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		g := NewWithT(t)
		var bundles []string
		for i := range rapid.IntRange(1, 9).Draw(t, "versions") {
			bundles = append(bundles, fmt.Sprint("a", i+1))
		}
		main, version := source("main", 0, bundles...), rapid.IntRange(1, len(bundles))
		low, high, at := version.Draw(t, "low"), version.Draw(t, "high"), version.Draw(t, "installed")
		low, high = min(low, high), max(low, high)
		within, err := settings.ParseRange(fmt.Sprintf(">=%d <=%d", low, high))
		g.Expect(err).NotTo(HaveOccurred())
		downgrade, end := rapid.Bool().Draw(t, "downgrade"), high
		if at > high && !downgrade {
			end = at
		}
		for hops := 0; ; hops++ {
			p := problem("a", installed(bundles[at-1]), main)
			p.Wants[0].Range, p.Wants[0].Downgrade = within, downgrade
			result := Resolve(p)
			if len(result.Groups) == 0 {
				g.Expect(at).To(Equal(end))
				g.Expect(result.Outcomes["a"].HeldBack != "").To(Equal(at < len(bundles) || at > high), result.Outcomes["a"].HeldBack)
				return
			}
			choice := result.Groups[0].Choices[0]
			next := int(choice.Entry.Bundle.Version.Major)
			g.Expect(next).To(BeNumerically("<=", high))
			g.Expect(choice.Back).To(Equal(next < at))
			g.Expect(choice.Back || next == at+1).To(BeTrue())
			g.Expect(hops).To(BeNumerically("<", len(bundles)))
			at = next
		}
	})
}
