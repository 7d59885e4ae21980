package main

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"davit.dev/davit/test/bench/figures"
)

// quantity reads a figure from a result, of which less is better. It is NaN if it was not measured.
type quantity struct {
	of     func(*figures.Result) float64
	format func(float64) string
}

func timing(name string) quantity {
	return quantity{format: figures.Seconds, of: func(r *figures.Result) float64 {
		if at := slices.IndexFunc(r.Timings, func(t figures.Timing) bool { return name == "" || t.Name == name }); at >= 0 {
			return r.Timings[at].Seconds
		}
		return math.NaN()
	}}
}

func traffic(of func(*figures.Result) float64) quantity {
	return quantity{format: figures.Number, of: func(r *figures.Result) float64 {
		if r.Traffic == nil {
			return math.NaN()
		}
		return of(r)
	}}
}

// local is for what is measured only where the node is the benchmark's machine.
func local(format func(float64) string, of func(*figures.Result) float64) quantity {
	return quantity{format: format, of: func(r *figures.Result) float64 {
		if r.After.Resident == 0 {
			return math.NaN()
		}
		return of(r)
	}}
}

func mib(value float64) string { return figures.Number(value) + " MiB" }

var (
	duration     = timing("")
	requests     = traffic(func(r *figures.Result) float64 { return float64(r.Traffic.Requests) })
	requestsEach = traffic(func(r *figures.Result) float64 { return float64(r.Traffic.Requests) / float64(r.Size) })
	writes       = traffic(func(r *figures.Result) float64 { return float64(r.Traffic.Writes) })
	writesEach   = traffic(func(r *figures.Result) float64 { return float64(r.Traffic.CSVWrites) / float64(r.Timings[0].Items) })
	cpu          = local(figures.Seconds, func(r *figures.Result) float64 { return r.CPU })
	resident     = local(mib, func(r *figures.Result) float64 { return r.After.Resident })
	proportional = local(mib, func(r *figures.Result) float64 { return r.After.Proportional })
	anonymous    = local(mib, func(r *figures.Result) float64 { return r.After.Anonymous })
)

// target is what Davit aims at.
type target struct {
	text string
	met  func(row) bool
}

func times(ratio float64) target {
	return target{fmt.Sprintf("%g×", ratio), func(r row) bool { return r.ratio() >= ratio }}
}

func atMost(limit float64, text string) target {
	return target{text, func(r row) bool { return r.davit <= limit }}
}

// measure is a row before it has figures.
type measure struct {
	label    string
	workload string
	quantity quantity
	target   target
	// headline labels its bar, if it is in the chart.
	headline string
}

var measures = []measure{
	{"A catalog to `READY`", "catalog", duration, times(10), "Catalog ready"},
	{"One install", "install", duration, times(10), "One install"},
	{"An install and its upgrades", "upgrade", duration, times(8), "Install and upgrades"},
	{"Many installs at once", "fleet", duration, times(10), "Many installs at once"},
	{"Requests for one install", "install", requestsEach, times(10), "API requests an install"},
	{"Requests for the upgrades", "upgrade", requests, times(20), ""},
	{"Requests for many installs", "fleet", requests, times(10), ""},
	{"Copies into new namespaces", "tenants", duration, target{}, "Copies into new namespaces"},
	{"Writes for each copy", "tenants", writesEach, atMost(2, "at most 2"), ""},
	{"CPU for the copies", "tenants", cpu, times(4), ""},
	{"Slim copies, against OLM's whole ones", "slim", duration, times(3), ""},
	{"Writes at rest, without leases", "idle", writes, atMost(0, "none"), ""},
	{"CPU at rest", "idle", cpu, times(20), "CPU at rest"},
	{"Memory at the end, resident", "idle", resident, times(4), "Resident memory"},
	{"Memory at the end, proportional (PSS)", "idle", proportional, times(4), ""},
	{"Memory at the end, anonymous", "idle", anonymous, times(4), ""},
	{"Listing PackageManifests", "list", timing("JSON"), times(2), ""},
	{"Listing them as a table, as kubectl does", "list", timing("Table"), times(2), ""},
}

// onOLM names the workload that stands in for one that OLM cannot run.
var onOLM = map[string]string{"slim": "tenants"}

type row struct {
	measure
	olm, davit float64
}

func (r row) ratio() float64 { return r.olm / r.davit }

// compare has a row for each figure that both runs hold.
func compare(olm, davit figures.Run) (rows []row, err error) {
	all := slices.Clone(measures)
	if calls := davit.Last("grpc"); calls != nil {
		for _, method := range calls.Timings {
			if method.Name == figures.RoundTrip {
				all = append(all, measure{"gRPC's round trip alone: a health check", "grpc", timing(method.Name), target{}, ""})
			} else {
				all = append(all, measure{"gRPC `" + method.Name + "`", "grpc", timing(method.Name), times(2), ""})
			}
		}
	}
	for _, measure := range all {
		theirs, ours := olm.Last(cmp.Or(onOLM[measure.workload], measure.workload)), davit.Last(measure.workload)
		if theirs == nil || ours == nil {
			continue
		}
		if theirs.Size != ours.Size || theirs.Timings[0].Items != ours.Timings[0].Items {
			return nil, fmt.Errorf("the two runs of %s differ in size", measure.workload)
		}
		if row := (row{measure, measure.quantity.of(theirs), measure.quantity.of(ours)}); !math.IsNaN(row.olm + row.davit) {
			rows = append(rows, row)
		}
	}
	return rows, nil
}
