package resolve_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/blang/semver/v4"
	. "github.com/onsi/gomega"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"

	"davit.dev/davit/internal/catalog"
	. "davit.dev/davit/internal/resolve"
	"davit.dev/davit/test/corpus"
)

// subsets lists every set of the bundles.
func subsets(bundles []string) [][]string {
	all := [][]string{nil}
	for _, described := range bundles {
		for _, set := range all {
			all = append(all, append(slices.Clone(set), described))
		}
	}
	return all
}

func has(set []string, prefix string) bool {
	return slices.ContainsFunc(set, func(described string) bool { return strings.HasPrefix(described, prefix) })
}

func meets(described, word string) bool {
	if word[0] == '?' {
		return slices.Contains(strings.Fields(described), "+"+word[1:])
	}
	return described[0] == word[0] && described[1] < word[2]
}

// preferred is the documented order by brute force: the newest "a" that can be part of a solution, and then for each
// requirement not yet met the first candidate that still can, by package name and newest first.
func preferred(bundles []string, solutions [][]string) (chosen []string) {
	ordered := slices.Clone(bundles)
	slices.SortFunc(ordered, func(a, b string) int { return 10*(int(a[0])-int(b[0])) + int(b[1]) - int(a[1]) })
	take := func(fits func(string) bool) {
		for _, candidate := range ordered {
			with := append(slices.Clone(chosen), candidate)
			if fits(candidate) && slices.ContainsFunc(solutions, func(s []string) bool {
				return !slices.ContainsFunc(with, func(b string) bool { return !slices.Contains(s, b) })
			}) {
				chosen = with
				return
			}
		}
	}
	take(func(described string) bool { return described[0] == 'a' })
	for i := 0; i < len(chosen); i++ {
		for _, word := range strings.Fields(chosen[i])[1:] {
			fits := func(described string) bool { return meets(described, word) }
			if word[0] != '+' && !slices.ContainsFunc(chosen, fits) {
				take(fits)
			}
		}
	}
	return chosen
}

// holds evaluates one sentence of a conflict on a set of bundles.
func holds(sentence string, set []string) bool {
	words := strings.Fields(sentence)
	count := func(fits func(string) bool) int {
		return len(slices.DeleteFunc(slices.Clone(set), func(b string) bool { return !fits(b) }))
	}
	switch last := words[len(words)-1]; {
	case words[0] == "subscription":
		return has(set, "a")
	case words[0] == "bundle":
		word := "?" + last
		if strings.Contains(sentence, "with package") {
			word = words[7] + last[:2]
		}
		return !has(set, words[1]) || count(func(b string) bool { return meets(b, word) }) > 0
	case strings.Contains(sentence, "originate from"):
		return count(func(b string) bool { return b[:1] == last }) <= 1
	default:
		providers := map[byte]bool{}
		for _, described := range set {
			if meets(described, "?"+words[len(words)-2]) {
				providers[described[0]] = true
			}
		}
		return len(providers) <= 1
	}
}

func TestTheResolverAgreesWithBruteForce(t *testing.T) {
	words := rapid.SliceOfNDistinct(rapid.SampledFrom([]string{"+X", "+Y", "+Z", "?X", "?Y", "?Z", "a<2", "b<2", "b<3", "c<3", "d<2"}), 1, 3, rapid.ID)
	rapid.Check(t, func(t *rapid.T) {
		var bundles []string
		for _, name := range []string{"a1", "a2", "b1", "b2", "c1", "c2", "d1", "d2"} {
			bundles = append(bundles, name+" "+strings.Join(words.Draw(t, name), " "))
		}
		all := subsets(bundles)
		want := preferred(bundles, slices.DeleteFunc(slices.Clone(all), func(set []string) bool { return consistent(set) != nil }))
		result := Resolve(problem("a", nil, source("main", 0, bundles...)))

		var conflict Unsatisfiable
		if !errors.As(result.Outcomes["a"].Err, &conflict) {
			var names []string
			for _, described := range want {
				names = append(names, described[:2])
			}
			if got := summary(result); got != strings.Join(names, "+") || consistent(want) != nil {
				t.Fatalf("got %s, want %q", got, want)
			}
			return
		}
		possible := func(sentences []string) bool {
			return slices.ContainsFunc(all, func(set []string) bool {
				return !slices.ContainsFunc(sentences, func(sentence string) bool { return !holds(sentence, set) })
			})
		}
		if len(want) > 0 || possible(conflict) {
			t.Fatalf("%v is no conflict; brute force finds %q", conflict, want)
		}
		for i := range conflict {
			if !possible(slices.Delete(slices.Clone(conflict), i, i+1)) {
				t.Fatalf("%q is not needed in %v", conflict[i], conflict)
			}
		}
	})
}

func TestAMalformedOrCostlyConstraintFailsItsSubscriptionAlone(t *testing.T) {
	nested := "true"
	for i := range 30 {
		nested = fmt.Sprintf("properties.all(p%d,%s)", i, nested)
	}
	for cause, constraint := range map[string]string{
		"a2 has a malformed olm.constraint": `{"failureMessage":"empty"}`, "over the cost limit": `{"cel":{"rule":"` + nested + `"}}`,
	} {
		result := Resolve(problem("ab", nil, source("main", 0, "a1", "a2 "+constraint, "b1")))
		NewWithT(t).Expect(summary(result)).To(And(MatchRegexp("^b1.+a: "), ContainSubstring(cause)))
	}
}

func FuzzConstraints(f *testing.F) {
	f.Add(`{"any":{"constraints":[{"cel":{"rule":"semver_compare('1.0.0',properties[0].value.version)==0"}},{"package":{"packageName":"b","versionRange":">0.0.0"}}]}}`)
	f.Fuzz(func(t *testing.T, constraint string) {
		if !json.Valid([]byte(constraint)) || constraint[0] != '{' || len(strings.Fields(constraint)) != 1 {
			return
		}
		defer func() {
			if cause := recover(); cause != nil && !strings.Contains(fmt.Sprint(cause), "catalog.json") {
				panic(cause) // Only the test's own refusal of an unreadable catalog is expected.
			}
		}()
		if result := Resolve(problem("a", nil, source("main", 0, "a1 "+constraint, "b1 +X"))); (result.Outcomes["a"].Err == nil) != (len(result.Groups) == 1) {
			t.Fatal(summary(result))
		}
	})
}

func community(tb testing.TB) (*catalog.Index, func(*catalog.Package) Result) {
	const name = "community-v4.20"
	index, err := catalog.FromFiles(os.DirFS(filepath.Join(corpus.Unpack(tb, "catalogs", name), name)))
	if err != nil {
		tb.Fatal(err)
	}
	key := types.NamespacedName{Namespace: "ns", Name: name}
	return index, func(pkg *catalog.Package) Result {
		return Resolve(Problem{
			Namespace: "ns", Catalogs: []*Catalog{{NamespacedName: key, Index: index}}, KubeVersion: semver.MustParse("1.34.0"),
			Wants: []Want{{Name: pkg.Name, Package: pkg.Name, Catalog: key}},
		})
	}
}

func TestEachRealPackageResolvesOrLacksADependency(t *testing.T) {
	index, resolve := community(t)
	for _, pkg := range index.Packages {
		if err := resolve(pkg).Outcomes[pkg.Name].Err; err != nil {
			t.Log(err)
			NewWithT(t).Expect(err).To(MatchError(ContainSubstring("requires an operator")))
		}
	}
}

func BenchmarkRealPackages(b *testing.B) {
	index, resolve := community(b)
	for _, pkg := range index.Packages {
		b.Run(pkg.Name, func(b *testing.B) {
			for b.Loop() {
				resolve(pkg)
			}
		})
	}
}
