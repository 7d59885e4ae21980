package kube

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/record"
)

// Events records core Events under the component name that OLM's clients select.
type Events struct{ record.EventRecorder }

// EventSource is the component of Davit's Events.
const EventSource = "operator-lifecycle-manager"

func newEvents(ctx context.Context, core typedcorev1.CoreV1Interface) *Events {
	// The default burst of 25 an object would drop the later phases of a CSV that is edited a few times.
	broadcaster := record.NewBroadcaster(record.WithContext(ctx), record.WithCorrelatorOptions(record.CorrelatorOptions{BurstSize: 200, QPS: 1, LRUCacheSize: 1024}))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: core.Events("")})
	return &Events{broadcaster.NewRecorder(Scheme, corev1.EventSource{Component: EventSource})}
}
