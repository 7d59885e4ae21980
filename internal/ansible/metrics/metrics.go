// Package metrics holds the runtime's own metrics, and the API through which playbooks add theirs.
package metrics

import (
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"k8s.io/apimachinery/pkg/runtime/schema"
	runtimemetrics "sigs.k8s.io/controller-runtime/pkg/metrics"
)

var (
	factory = promauto.With(runtimemetrics.Registry)

	build = factory.NewGaugeVec(prometheus.GaugeOpts{
		Name: "ansible_operator_build_info", Help: "The runtime's version, as labels."}, []string{"commit", "version"})
	results = factory.NewGaugeVec(prometheus.GaugeOpts{
		Name: "ansible_operator_reconcile_result", Help: "Runs so far, by their outcome."}, []string{"GVK", "result"})
	durations = factory.NewHistogramVec(prometheus.HistogramOpts{
		Name: "ansible_operator_reconciles", Help: "Seconds that runs took.",
		Buckets: slices.Concat(prometheus.DefBuckets, []float64{30, 60, 300, 900})}, []string{"GVK"})
	failingWatches = factory.NewGaugeVec(prometheus.GaugeOpts{
		Name: "ansible_operator_watch_failing", Help: "1 while a resource cannot be watched in a namespace."}, []string{"resource", "namespace"})
)

// SetBuild publishes the version.
func SetBuild(commit, version string) { build.WithLabelValues(commit, version).Set(1) }

// CountRun records a finished run.
func CountRun(kind schema.GroupVersionKind, took time.Duration, succeeded bool) {
	result := "failed"
	if succeeded {
		result = "succeeded"
	}
	results.WithLabelValues(kind.String(), result).Inc()
	durations.WithLabelValues(kind.String()).Observe(took.Seconds())
}

// SetWatchFailing records the state of a watch.
func SetWatchFailing(resource schema.GroupResource, namespace string, failing bool) {
	value := 0.0
	if failing {
		value = 1
	}
	failingWatches.WithLabelValues(resource.String(), namespace).Set(value)
}
