package serve

import (
	"context"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// Davit works in bursts. One has ended when less than restingBytes are allocated in a period, and counts if it passed burstBytes.
const (
	restPeriod   = 20 * time.Second
	restingBytes = 2 << 20
	burstBytes   = 16 << 20
)

// releaseAtRest gives the system back the room that a burst needed. Go would keep it for the next one.
func releaseAtRest(ctx context.Context) {
	allocated := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	var previous, released uint64
	wait.UntilWithContext(ctx, func(context.Context) {
		metrics.Read(allocated)
		total := allocated[0].Value.Uint64()
		if total-previous < restingBytes && total-released > burstBytes {
			debug.FreeOSMemory()
			released = total
		}
		previous = total
	}, restPeriod)
}
