package controller

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/onsi/gomega"
)

func TestMemoryLimitsRunsButStarvesNoWatch(t *testing.T) {
	for memory, want := range map[uint64][2]int{0: {20, 20}, 128 << 20: {1, 1}, 512 << 20: {3, 1}, 1 << 30: {8, 1}} {
		synctest.Test(t, func(t *testing.T) {
			newSlots := SlotsFor(memory)
			var taken [2]int
			for watch := range taken {
				slots := newSlots()
				for range 20 {
					ctx, cancel := context.WithTimeout(t.Context(), time.Second)
					if _, err := slots.take(ctx); err == nil {
						taken[watch]++
					}
					cancel()
				}
			}
			NewWithT(t).Expect(taken).To(Equal(want), "%d MiB", memory>>20)
		})
	}
}
