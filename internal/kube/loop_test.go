package kube

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/onsi/gomega"
	"pgregory.net/rapid"
)

// withoutStores is a Cluster that has loops and nothing else.
func withoutStores() *Cluster {
	return &Cluster{turns: turns{lines: map[string][]ticket{}}, filled: func() error { return nil }}
}

func TestLoopsInTurnNeverShareANamespaceAndMissNoWake(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			c := withoutStores()
			var busy [2]atomic.Int32
			var shared atomic.Bool
			var owed sync.Map
			loops := make([]*Loop, 3)
			for i := range loops {
				loops[i] = c.ManageInTurn(fmt.Sprint(i), 4, func(_ context.Context, key Key) error {
					owed.Delete(fmt.Sprint(i, key))
					if busy[key.Namespace[0]-'0'].Add(1) > 1 {
						shared.Store(true)
					}
					runtime.Gosched()
					busy[key.Namespace[0]-'0'].Add(-1)
					return nil
				})
			}
			ctx, stop := context.WithCancel(context.Background())
			defer stop()
			c.Managing.Set(ctx, true)
			go c.Work(ctx)
			for range rapid.IntRange(1, 60).Draw(t, "wakes") {
				if rapid.IntRange(0, 19).Draw(t, "lose the lead") == 0 {
					c.Managing.Set(ctx, false)
					owed.Clear() // A real cluster reports everything again.
					c.Managing.Set(ctx, true)
				}
				i := rapid.IntRange(0, len(loops)-1).Draw(t, "loop")
				key := Key{Namespace: rapid.StringMatching("[01]").Draw(t, "namespace"), Name: rapid.StringMatching("[a-d]").Draw(t, "name")}
				owed.Store(fmt.Sprint(i, key), true)
				loops[i].Wake(key)
			}
			synctest.Wait()
			g := NewWithT(t)
			owed.Range(func(pass, _ any) bool { return g.Expect(pass).To(BeNil(), "this pass never ran") })
			g.Expect(shared.Load()).To(BeFalse())
			g.Expect(c.turns.lines).To(BeEmpty())
		})
	})
}

func TestAFollowerQueuesNothingAndAPanicIsRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, c := NewWithT(t), withoutStores()
		var passes atomic.Int32
		loop := c.Manage("test", 1, func(context.Context, Key) error {
			if passes.Add(1) == 1 {
				panic("bad input")
			}
			return nil
		})
		loop.Wake(Key{Name: "unseen"})
		g.Expect(loop.queue.Len()).To(BeZero())

		c.Managing.Set(t.Context(), true)
		go c.Work(t.Context())
		loop.Wake(Key{Name: "bad"})
		time.Sleep(maxBackoff) // The clock is the test's own.
		g.Expect(passes.Load()).To(BeEquivalentTo(2))
	})
}
