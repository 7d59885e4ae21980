// Package metrics exposes OLM's metric families, and a few of Davit's.
package metrics

import (
	"sync"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/settings"
)

// Metrics is a collector. What describes objects is read from the stores at each scrape, so no series outlives its object.
type Metrics struct {
	Upgrades, PlanWarnings prometheus.Counter
	Resolutions            *prometheus.SummaryVec

	cluster *kube.Cluster
	mutex   sync.Mutex
	// counts holds the syncs of each Subscription and the snapshots of each catalog.
	counts map[types.UID]float64
}

var (
	csvCount          = describe("csv_count", "Number of CSVs, without copies.")
	csvSucceeded      = describe("csv_succeeded", "1 for a CSV in Succeeded, else 0.", "namespace", "name", "version")
	csvAbnormal       = describe("csv_abnormal", "1 for the state of a CSV outside Succeeded.", "namespace", "name", "version", "phase", "reason")
	planCount         = describe("install_plan_count", "Number of InstallPlans.")
	subscriptionCount = describe("subscription_count", "Number of Subscriptions.")
	catalogCount      = describe("catalog_source_count", "Number of CatalogSources.")
	catalogReady      = describe("catalogsource_ready", "1 for a CatalogSource that is READY, else 0.", "namespace", "name")
	catalogSnapshots  = describe("catalog_source_snapshots_total", "Times that a catalog's content was read.", "namespace", "name")
	subscriptionSyncs = describe("subscription_sync_total", "Reconciles of a Subscription.", "name", "installed", "channel", "package", "approval")
	leader            = describe("davit_leader", "1 on the replica that holds the lease, else 0.")
	standingBy        = describe("davit_standing_by", "1 while Davit manages nothing because OLM runs, else 0.")
	subscriptionReady = describe("davit_subscription_ready", "1 for a Subscription that is Ready, else 0.", "namespace", "name", "reason")
)

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc(name, help, labels, nil)
}

// New returns the metrics of a cluster.
func New(cluster *kube.Cluster) *Metrics {
	m := &Metrics{
		cluster: cluster, counts: map[types.UID]float64{},
		Upgrades:     prometheus.NewCounter(prometheus.CounterOpts{Name: "csv_upgrade_count", Help: "Times that a CSV entered Replacing."}),
		PlanWarnings: prometheus.NewCounter(prometheus.CounterOpts{Name: "installplan_warnings_total", Help: "Steps that drew a warning from the API server."}),
		Resolutions: prometheus.NewSummaryVec(prometheus.SummaryOpts{
			Name: "olm_resolution_duration_seconds", Help: "Time taken to resolve a namespace.",
			Objectives: map[float64]float64{0.9: 0.01, 0.95: 0.005, 0.99: 0.001},
		}, []string{"outcome"}),
	}
	for _, store := range []kube.AnyStore{cluster.Subscriptions.Untyped(), cluster.Catalogs.Untyped()} {
		store.OnDelete(m.forget)
	}
	return m
}

// Count adds one to the syncs of a Subscription or the snapshots of a catalog.
func (m *Metrics) Count(object types.UID) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.counts[object]++
}

func (m *Metrics) forget(object types.UID) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	delete(m.counts, object)
}

// Describe implements prometheus.Collector.
func (m *Metrics) Describe(out chan<- *prometheus.Desc) {
	m.Upgrades.Describe(out)
	m.PlanWarnings.Describe(out)
	m.Resolutions.Describe(out)
	for _, desc := range []*prometheus.Desc{
		csvCount, csvSucceeded, csvAbnormal, planCount, subscriptionCount, catalogCount, catalogReady, catalogSnapshots, subscriptionSyncs,
		leader, standingBy, subscriptionReady,
	} {
		out <- desc
	}
}

// Collect implements prometheus.Collector.
func (m *Metrics) Collect(out chan<- prometheus.Metric) {
	m.Upgrades.Collect(out)
	m.PlanWarnings.Collect(out)
	m.Resolutions.Collect(out)
	gauge := func(desc *prometheus.Desc, value int, labels ...string) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), labels...)
	}
	csvs, catalogs, subscriptions := kube.WithoutCopies(m.cluster.CSVs.All()), m.cluster.Catalogs.All(), m.cluster.Subscriptions.All()
	gauge(leader, oneIf(m.cluster.Leading.On()))
	gauge(standingBy, oneIf(m.cluster.StandingBy.Load()))
	for _, s := range subscriptions {
		reason := s.Status.GetCondition(settings.Ready).Reason
		gauge(subscriptionReady, oneIf(reason == settings.Running), s.Namespace, s.Name, reason)
	}
	gauge(csvCount, len(csvs))
	gauge(catalogCount, len(catalogs))
	gauge(subscriptionCount, len(subscriptions))
	gauge(planCount, len(m.cluster.Plans.All()))
	for _, csv := range csvs {
		version, status := csv.Spec.Version.String(), csv.Status
		gauge(csvSucceeded, oneIf(status.Phase == v1alpha1.CSVPhaseSucceeded), csv.Namespace, csv.Name, version)
		if status.Phase != v1alpha1.CSVPhaseSucceeded {
			gauge(csvAbnormal, 1, csv.Namespace, csv.Name, version, string(status.Phase), string(status.Reason))
		}
	}
	m.mutex.Lock()
	defer m.mutex.Unlock()
	for _, catalog := range catalogs {
		state := catalog.Status.GRPCConnectionState
		gauge(catalogReady, oneIf(state != nil && state.LastObservedState == "READY"), catalog.Namespace, catalog.Name)
		out <- prometheus.MustNewConstMetric(catalogSnapshots, prometheus.CounterValue, m.counts[catalog.UID], catalog.Namespace, catalog.Name)
	}
	// The family has no namespace label, so equal Subscriptions of two namespaces add up.
	syncs := map[[5]string]float64{}
	for _, s := range subscriptions {
		if s.Spec != nil {
			syncs[[5]string{s.Name, s.Status.InstalledCSV, s.Spec.Channel, s.Spec.Package, string(s.Spec.InstallPlanApproval)}] += m.counts[s.UID]
		}
	}
	for labels, count := range syncs {
		out <- prometheus.MustNewConstMetric(subscriptionSyncs, prometheus.CounterValue, count, labels[:]...)
	}
}

func oneIf(holds bool) int {
	if holds {
		return 1
	}
	return 0
}
