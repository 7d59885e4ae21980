package api_test

import (
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/utils/ptr"

	"davit.dev/davit/internal/kube"
	. "davit.dev/davit/test/harness"
)

const otherReplica = "other-replica"

func lease(t *T) *coordinationv1.Lease {
	return &coordinationv1.Lease{ObjectMeta: t.In(plane.Davit.Namespace).Meta(kube.LeaseName)}
}

func holder(t *T) func() string {
	return func() string { return ptr.Deref(Await(t, lease(t)).Spec.HolderIdentity, "") }
}

func giveLease(t *T, replica string) {
	held := lease(t)
	t.Edit(held, func() { held.Spec.HolderIdentity, held.Spec.LeaseDurationSeconds = &replica, new(int32(15)) })
}

// In a rolling update the winner is often an old replica, which gives the lease up a moment later.
func TestAReplicaThatLostARaceForTheLeaseTakesItOnceItIsFree(test *testing.T) {
	t := alone(test)
	t.Eventually(holder(t)).ShouldNot(BeEmpty())
	stopDavit()
	asked, overtaken := make(chan struct{}), make(chan struct{})
	race := sync.OnceFunc(func() { close(asked); <-overtaken })
	restartDavit(t, throughGateway(t, plane.Davit, func(request *http.Request, _ []byte) bool {
		if request.Method == http.MethodPut && strings.Contains(request.URL.Path, "/leases/") {
			race()
		}
		return true
	}))
	t.Eventually(asked).Should(BeClosed())
	giveLease(t, otherReplica)
	close(overtaken)
	giveLease(t, "")
	// An elector that is left to itself tries again after four seconds at the soonest.
	t.Eventually(holder(t)).WithTimeout(3500 * time.Millisecond).ShouldNot(BeEmpty())
}

func TestAReplicaThatStopsGivesUpItsOwnLeaseAndNoOther(test *testing.T) {
	t := alone(test)
	t.Cleanup(func() { giveLease(t, ""); startDavit(plane.Davit) })
	t.Eventually(holder(t)).ShouldNot(BeEmpty())
	stopDavit()
	t.Expect(holder(t)()).To(BeEmpty())

	startDavit(plane.Davit)
	t.Eventually(holder(t)).ShouldNot(BeEmpty())
	giveLease(t, otherReplica)
	stopDavit()
	t.Expect(holder(t)()).To(Equal(otherReplica))
}
