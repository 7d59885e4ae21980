package cli

import (
	"testing"
	"time"

	. "github.com/onsi/gomega"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"davit.dev/davit/internal/ansible/controller"
	"davit.dev/davit/internal/ansible/watches"
)

func TestTheEnvironmentOverridesFlagsForOneKind(t *testing.T) {
	g := NewWithT(t)
	o := options{period: time.Hour, workers: 3, verbosity: 2}
	watch := &watches.Watch{GroupVersionKind: schema.GroupVersionKind{Group: "my-app.example.com", Kind: "Site"}, ReconcilePeriod: time.Minute}
	expect := func(verbosity, workers int) {
		t.Helper()
		settings, got := o.forWatch(watch)
		g.Expect([]any{settings, got}).To(Equal([]any{controller.Settings{Period: time.Minute, Verbosity: verbosity}, workers}))
	}
	t.Setenv("MAX_CONCURRENT_RECONCILES_SITE_MY-APP_EXAMPLE_COM", "0")
	t.Setenv("ANSIBLE_VERBOSITY_SITE_MY-APP_EXAMPLE_COM", "8")
	expect(2, 3)
	t.Setenv("WORKER_SITE_MY-APP_EXAMPLE_COM", "4")
	t.Setenv("ANSIBLE_VERBOSITY_SITE_MY-APP_EXAMPLE_COM", "0")
	expect(0, 4)
	t.Setenv("MAX_CONCURRENT_RECONCILES_SITE_MY-APP_EXAMPLE_COM", "5")
	expect(0, 5)
}
