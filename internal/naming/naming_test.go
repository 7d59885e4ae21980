package naming_test

import (
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	"k8s.io/apimachinery/pkg/util/validation"
	"pgregory.net/rapid"

	"davit.dev/davit/internal/naming"
)

func TestHashesAreOLMs(t *testing.T) {
	g := NewWithT(t)
	g.Expect(naming.Hash([]byte("operators/global-operators/admin"))).To(Equal("5UD4U2IfBGbw51Qy2Jaefk1uawvkj2OJILlc3w"))
	g.Expect(naming.FNV("Widget.v1.example.com")).To(Equal("50cc6f60739af19b"))
	g.Expect(naming.HashJSON("a")).To(Equal(naming.Hash([]byte("\"a\"\n"))))
	g.Expect(naming.ComponentLabel(strings.Repeat("a", 62) + ".namespace")).To(Equal("operators.coreos.com/" + strings.Repeat("a", 62)))
}

func TestLabelValuesAreValidAndDistinct(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		stem := rapid.StringMatching(`[a-z]([a-z.-]{0,200}[a-z])?`).Draw(t, "stem")
		first, second := naming.LabelValue(stem+"a"), naming.LabelValue(stem+"b")
		if first == second || len(validation.IsValidLabelValue(first)) > 0 || naming.LabelValue(first) != first {
			t.Fatalf("got %q and %q", first, second)
		}
	})
}
