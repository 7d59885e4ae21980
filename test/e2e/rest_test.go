//go:build e2e

package e2e_test

import (
	"flag"
	"fmt"
	"os"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"

	"davit.dev/davit/test/audit"
	"davit.dev/davit/test/controlplane"
	. "davit.dev/davit/test/harness"
)

var rest = flag.Duration("rest", 20*time.Second, "how long operators are watched at rest")

func TestTwentyOperatorsAtRestCostNoWrite(test *testing.T) {
	if os.Getenv("AUDIT_LOG") == "" {
		test.Skip("AUDIT_LOG names no audit log")
	}
	first := cluster.Begin(test)
	var subscriptions []*olm.Subscription
	for i := range 20 {
		t := first.In(first.Namespace(nil))
		options := []Option{Owns(t.CRD()), Permits(Rule("pods")), ClusterPermits(Rule("nodes"))}
		switch i % 10 {
		case 0:
			t.Group()
			options = append(options, Admits(olm.ValidatingAdmissionWebhook, "v.example.com", t.APIGroup(), "widgets"), Serves("api."+t.APIGroup(), "v1"))
		default:
			t.Group(t.NS, first.NS)
		}
		t.Publish(t.Bundle(t.CSV("1.0.0", options...), t.CRD()))
		source := NewSource(t.Meta("catalog"), t.CatalogImage())
		source.Spec.UpdateStrategy = nil // Each poll is reported in the status.
		t.Create(source)
		subscriptions = append(subscriptions, t.Subscribe(t.NS))
	}
	for _, subscription := range subscriptions {
		first.Shows(subscription, "Ready", "Running", "")
	}
	var offset int64
	writesSince := func() (writes []string) {
		events, next, err := audit.Read(os.Getenv("AUDIT_LOG"), offset)
		first.Must(err)
		offset = next
		for _, event := range events {
			if event.User.Username == controlplane.DavitUser && audit.IsWrite(event) {
				writes = append(writes, fmt.Sprint(event.Verb, " ", event.RequestURI))
			}
		}
		return writes
	}
	first.Eventually(writesSince).WithPolling(5 * time.Second).Should(BeEmpty())
	first.Consistently(writesSince).WithTimeout(*rest).WithPolling(time.Second).Should(BeEmpty())
}
