// Package leadership decides which replica manages the cluster, and keeps all of them from it while OLM runs there.
package leadership

import (
	"context"
	"crypto/rand"
	"os"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/util/retry"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/kube"
)

// A leader that cannot renew has stopped by renewEvery+giveUpAfter, which is before anyone takes its lease.
const (
	leaseDuration = 15 * time.Second
	renewEvery    = 4 * time.Second
	giveUpAfter   = 8 * time.Second
)

// Election is this replica's part in it. Losing the lead stops the controllers and not the process, so the servers go on.
type Election struct {
	*kube.Cluster
	identity string
	// leaseChanged holds one signal.
	leaseChanged chan struct{}

	mutex sync.Mutex
	// life is nil until Start.
	life  context.Context
	rival client.Object
}

// New must be called before the cluster's stores run.
func New(cluster *kube.Cluster) *Election {
	host, _ := os.Hostname()
	e := &Election{Cluster: cluster, identity: host + "_" + rand.Text()[:8], leaseChanged: make(chan struct{}, 1)}
	e.Leases.OnEach(func(*coordinationv1.Lease) {
		select {
		case e.leaseChanged <- struct{}{}:
		default:
		}
	})
	e.watchRivals()
	return e
}

// Start takes part until the context ends, and then gives the lease up.
// It watches the lease. An elector alone would poll it: often, which costs at rest, or seldom, which delays a handover.
func (e *Election) Start(ctx context.Context) error {
	e.update(func() { e.life = ctx })
	defer e.resign(context.WithoutCancel(ctx))
	for ctx.Err() == nil {
		if lease := e.lease(); holder(lease) != "" && holder(lease) != e.identity {
			e.follow(ctx, lease)
		} else if err := e.stand(ctx, lease); err != nil {
			return err
		}
	}
	return nil
}

func (e *Election) lease() *coordinationv1.Lease { return e.Leases.Get(e.Namespace, kube.LeaseName) }

func holder(lease *coordinationv1.Lease) string {
	if lease == nil {
		return ""
	}
	return ptr.Deref(lease.Spec.HolderIdentity, "")
}

// after returns the lease once it has changed, or the context has ended.
func (e *Election) after(ctx context.Context, known *coordinationv1.Lease) *coordinationv1.Lease {
	for e.lease() == known && ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-e.leaseChanged:
		}
	}
	return e.lease()
}

// follow waits for another's lease to change, and clears it if it runs out. An elector would wait as long again.
func (e *Election) follow(ctx context.Context, lease *coordinationv1.Lease) {
	valid, cancel := context.WithTimeout(ctx, leaseDuration)
	defer cancel()
	if e.after(valid, lease) == lease {
		// The write fails if the holder has renewed unseen.
		_, _ = kube.Change(ctx, e.Cluster, kube.Davit, lease, func(lease *coordinationv1.Lease) { lease.Spec.HolderIdentity = nil })
	}
}

// stand tries for the lease and keeps it. It returns when renewing has failed, or the lease has changed in any way but to this replica.
func (e *Election) stand(ctx context.Context, lease *coordinationv1.Lease) error {
	elector, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Name: kube.LeaseName, Lock: e.Lock(e.identity), LeaseDuration: leaseDuration, RenewDeadline: giveUpAfter, RetryPeriod: renewEvery,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(term context.Context) {
				e.update(func() {
					if term.Err() == nil {
						e.Leading.Set(e.life, true)
					}
				})
			},
			OnStoppedLeading: func() { e.update(func() { e.Leading.Set(e.life, false) }) },
		},
	})
	if err != nil {
		return err
	}
	ctx, withdraw := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		defer withdraw()
		elector.Run(klog.NewContext(ctx, klog.Background()))
	})
	for lease = e.after(ctx, lease); ctx.Err() == nil && holder(lease) == e.identity; {
		lease = e.after(ctx, lease)
	}
	withdraw()
	running.Wait()
	return nil
}

// resign frees the lease if it is this replica's. The elector's own release would free a successor's too, and comes before the controllers stop.
func (e *Election) resign(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, giveUpAfter)
	defer cancel()
	lock := e.Lock(e.identity)
	// A renewal that was cancelled may still arrive. If this fails, the lease runs out.
	_ = retry.RetryOnConflict(retry.DefaultRetry, func() error {
		record, _, err := lock.Get(ctx)
		if err != nil || record.HolderIdentity != e.identity {
			return err
		}
		record.HolderIdentity = ""
		return lock.Update(ctx, *record)
	})
}

// update makes a change, and then lets the controllers run or stops them.
func (e *Election) update(change func()) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	if change(); e.life != nil {
		e.Managing.Set(e.life, !e.standsBy() && e.Leading.On())
	}
}
