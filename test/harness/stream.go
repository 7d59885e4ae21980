package harness

import (
	"context"
	"fmt"
	"sync"
	"time"
)

// Stream sends each request over and over. Its stop returns how many were sent, and those that failed.
func (t *T) Stream(requests map[string]func() error) (stop func() (int, []string)) {
	ctx, cancel := context.WithCancel(t.Ctx)
	var (
		senders  sync.WaitGroup
		mutex    sync.Mutex
		sent     int
		failures []string
	)
	for name, request := range requests {
		senders.Go(func() {
			for tick := time.Tick(25 * time.Millisecond); ctx.Err() == nil; <-tick {
				err := request()
				mutex.Lock()
				if sent++; err != nil {
					failures = append(failures, fmt.Sprintf("%s %s: %v", time.Now().Format(time.StampMilli), name, err))
				}
				mutex.Unlock()
			}
		})
	}
	t.Cleanup(cancel)
	return func() (int, []string) {
		cancel()
		senders.Wait()
		return sent, failures
	}
}
