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
	"k8s.io/klog/v2"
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
func (e *Election) Start(ctx context.Context) error {
	e.update(func() { e.life = ctx })
	for e.awaitVacancy(ctx) {
		if err := e.stand(ctx); err != nil {
			return err
		}
	}
	return nil
}

// awaitVacancy watches the lease. An elector would poll it: often, which costs at rest, or seldom, which delays a handover.
func (e *Election) awaitVacancy(ctx context.Context) bool {
	for ctx.Err() == nil {
		lease := e.Leases.Get(e.Namespace, kube.LeaseName)
		if lease == nil || lease.Spec.HolderIdentity == nil || *lease.Spec.HolderIdentity == "" || *lease.Spec.HolderIdentity == e.identity {
			return true
		}
		select {
		case <-ctx.Done():
		case <-e.leaseChanged:
		case <-time.After(leaseDuration):
			// An elector would wait as long again. The write fails if the holder has renewed unseen.
			_, _ = kube.Change(ctx, e.Cluster, lease, func(lease *coordinationv1.Lease) { lease.Spec.HolderIdentity = nil })
		}
	}
	return false
}

// stand returns when this replica has lost the election, or the lead.
func (e *Election) stand(ctx context.Context) error {
	ctx, withdraw := context.WithCancel(ctx)
	defer withdraw()
	elector, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Name: kube.LeaseName, Lock: e.Lock(e.identity), ReleaseOnCancel: true,
		LeaseDuration: leaseDuration, RenewDeadline: giveUpAfter, RetryPeriod: renewEvery,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(term context.Context) {
				e.update(func() { e.Leading.Set(e.life, term.Err() == nil) })
			},
			OnStoppedLeading: func() { e.update(func() { e.Leading.Set(e.life, false) }) },
			OnNewLeader: func(identity string) {
				if identity != "" && identity != e.identity {
					withdraw()
				}
			},
		},
	})
	if err == nil {
		elector.Run(klog.NewContext(ctx, klog.Background()))
	}
	return err
}

// update makes a change, and then lets the controllers run or stops them.
func (e *Election) update(change func()) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	if change(); e.life != nil {
		e.Managing.Set(e.life, !e.standsBy() && e.Leading.On())
	}
}
