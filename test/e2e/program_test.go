//go:build e2e

package e2e_test

import (
	"debug/elf"
	"debug/gosym"
	"runtime"
	"testing"

	. "github.com/onsi/gomega"
)

// One library that looks methods up by a name that it computes makes the program a fifth larger, on disk and in memory.
func TestTheLinkerDroppedUnusedMethods(t *testing.T) {
	g := NewWithT(t)
	program, err := elf.Open("../../build/linux-" + runtime.GOARCH + "/davit")
	g.Expect(err).NotTo(HaveOccurred())
	defer program.Close()
	lines, err := program.Section(".gopclntab").Data()
	g.Expect(err).NotTo(HaveOccurred())
	functions, err := gosym.NewTable(nil, gosym.NewLineTable(lines, program.Section(".text").Addr))
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(functions.LookupFunc("k8s.io/api/core/v1.(*Pod).Unmarshal")).NotTo(BeNil())
	g.Expect(functions.LookupFunc("k8s.io/api/core/v1.Pod.OpenAPIModelName") == nil).To(BeTrue(), "link with -ldflags=-dumpdep, and see what leads to the first <ReflectMethod>")
}
