package resolve_test

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	. "github.com/onsi/gomega"

	. "davit.dev/davit/internal/resolve"
)

// lettered names a package without digits, which would be its version.
func lettered(i int) string {
	return "p" + strings.Map(func(digit rune) rune { return digit - '0' + 'a' }, strconv.Itoa(i))
}

// crowd has packages of ten versions, each of which provides an API and has what else describe says.
func crowd(count int, describe func(i int) string) (p Problem) {
	var bundles []string
	for i := range count {
		for version := range 10 {
			bundles = append(bundles, fmt.Sprintf("%s%d +%s %s", lettered(i), version+1, lettered(i), describe(i)))
		}
	}
	p = problem("", nil, source("main", 0, bundles...))
	for i := range count {
		p.Wants = append(p.Wants, Want{Name: lettered(i), Package: lettered(i), Catalog: p.Catalogs[0].NamespacedName})
	}
	return p
}

func everyTenthFails(i int) string { return map[bool]string{true: "?Absent"}[i%10 == 0] }

func TestManyFailingSubscriptionsHoldNoOtherUp(t *testing.T) {
	result := Resolve(crowd(400, everyTenthFails))
	g := NewWithT(t)
	g.Expect(result.Groups).To(HaveLen(360))
	g.Expect(result.Outcomes[lettered(390)].Err).To(MatchError(ContainSubstring("kind: Absent")))
}

func BenchmarkLargeNamespaces(b *testing.B) {
	plain := func(int) string { return "" }
	shapes := []struct {
		name  string
		build func(count int) Problem
	}{
		{"new", func(count int) Problem { return crowd(count, plain) }},
		{"upgrading", func(count int) Problem {
			p := crowd(count, plain)
			for i := range p.Wants {
				p.Wants[i].Installed = lettered(i) + "1"
				p.Installed = append(p.Installed, installed(lettered(i)+"1 +"+lettered(i))...)
			}
			return p
		}},
		{"failing", func(count int) Problem { return crowd(count, everyTenthFails) }},
		{"failing on one provider", func(count int) Problem {
			return crowd(count, func(i int) string { return "?" + lettered(1) + " " + everyTenthFails(i) })
		}},
		{"chain", func(count int) Problem {
			p := crowd(count, func(i int) string { return map[bool]string{true: "?" + lettered(i+1)}[i+1 < count] })
			p.Wants = p.Wants[:1]
			return p
		}},
	}
	for _, shape := range shapes {
		for _, count := range []int{100, 400} {
			b.Run(fmt.Sprint(shape.name, "/", count), func(b *testing.B) {
				p := shape.build(count)
				for b.Loop() {
					if len(Resolve(p).Groups) == 0 {
						b.Fatal("nothing was chosen")
					}
				}
			})
		}
	}
}
