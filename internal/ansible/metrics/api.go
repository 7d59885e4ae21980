package metrics

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/model"
)

const (
	maxRequestSize = 64 << 10
	maxMetrics     = 10000
)

// operation is what to do to a metric. The module osdk_metric sends null for all that a task leaves out.
type operation struct {
	Increment, Decrement bool
	Add, Subtract        float64
	Set, Observe         *float64
	SetToCurrentTime     bool `json:"set_to_current_time"`
}

type request struct {
	Name, Description                  string
	Counter, Gauge, Histogram, Summary *operation
}

type api struct {
	registry prometheus.Registerer
	mutex    sync.Mutex
	metrics  map[string]playbookMetric
}

type playbookMetric struct {
	kind string
	prometheus.Collector
}

// API serves POST /metrics for the module osdk_metric.
func API(registry prometheus.Registerer) http.Handler {
	a := &api{registry: registry, metrics: map[string]playbookMetric{}}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /metrics", func(w http.ResponseWriter, r *http.Request) {
		var body request
		err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxRequestSize)).Decode(&body)
		if err == nil {
			err = a.record(body)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
		}
	})
	return mux
}

func (a *api) record(r request) error {
	given := map[string]*operation{"counter": r.Counter, "gauge": r.Gauge, "histogram": r.Histogram, "summary": r.Summary}
	maps.DeleteFunc(given, func(_ string, op *operation) bool { return op == nil })
	if len(given) != 1 {
		return errors.New("give exactly one of counter, gauge, histogram and summary")
	}
	if r.Counter != nil && r.Counter.Add < 0 {
		return errors.New("a counter cannot go down")
	}
	kind := slices.Collect(maps.Keys(given))[0]
	metric, err := a.find(kind, r.Name, r.Description)
	if err == nil {
		given[kind].apply(metric)
	}
	return err
}

func (a *api) find(kind, name, help string) (playbookMetric, error) {
	a.mutex.Lock()
	defer a.mutex.Unlock()
	metric, known := a.metrics[name]
	switch {
	case known && metric.kind != kind:
		return metric, fmt.Errorf("%s is a %s, not a %s", name, metric.kind, kind)
	case known:
		return metric, nil
	case !model.LegacyValidation.IsValidMetricName(name):
		return metric, fmt.Errorf("%q is not a valid name for a metric", name)
	case len(a.metrics) >= maxMetrics:
		return metric, fmt.Errorf("playbooks may define at most %d metrics", maxMetrics)
	}
	// The registry would accept such a pair, and then fail every scrape.
	for _, suffix := range []string{"_count", "_sum", "_bucket"} {
		if base, found := strings.CutSuffix(name, suffix); found && hasSeries(a.metrics[base].kind) || hasSeries(kind) && a.metrics[name+suffix].kind != "" {
			return metric, fmt.Errorf("%s would collide with another metric's %s", name, suffix)
		}
	}
	switch metric.kind = kind; kind {
	case "counter":
		metric.Collector = prometheus.NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	case "gauge":
		metric.Collector = prometheus.NewGauge(prometheus.GaugeOpts{Name: name, Help: help})
	case "histogram":
		metric.Collector = prometheus.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help})
	default:
		metric.Collector = prometheus.NewSummary(prometheus.SummaryOpts{Name: name, Help: help})
	}
	if err := a.registry.Register(metric.Collector); err != nil {
		return metric, err
	}
	a.metrics[name] = metric
	return metric, nil
}

func hasSeries(kind string) bool { return kind == "histogram" || kind == "summary" }

func (op *operation) apply(metric playbookMetric) {
	switch collector := metric.Collector.(type) {
	case prometheus.Gauge:
		switch {
		case op.Increment:
			collector.Inc()
		case op.Decrement:
			collector.Dec()
		case op.Add != 0:
			collector.Add(op.Add)
		case op.Subtract != 0:
			collector.Sub(op.Subtract)
		case op.Set != nil && (*op.Set != 0 || !op.SetToCurrentTime):
			collector.Set(*op.Set)
		case op.SetToCurrentTime:
			collector.SetToCurrentTime()
		}
	case prometheus.Counter:
		if op.Increment {
			collector.Inc()
		} else {
			collector.Add(op.Add)
		}
	case prometheus.Observer:
		if op.Observe != nil {
			collector.Observe(*op.Observe)
		}
	}
}
