package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"davit.dev/davit/test/bench/figures"
)

type (
	timings = []figures.Timing
	// measured is the part of a workload that is timed and counted.
	measured func() (timings, error)
	// preparation does the rest beforehand.
	preparation func(b *bench, ctx context.Context, size int) (measured, error)
)

type workload struct {
	prepare preparation
	// sizes are those at which it runs unless one is given. A workload that has no size has none.
	sizes []int
}

const standard = "floor,catalog,list,grpc,install,upgrade,fleet,tenants,idle"

var workloads = map[string]workload{
	"catalog": {(*bench).catalog, nil},
	"list":    {(*bench).list, nil},
	"grpc":    {(*bench).grpc, nil},
	"install": {(*bench).install, []int{5}},
	"upgrade": {(*bench).upgrade, []int{5}},
	"fleet":   {(*bench).fleet, []int{30}},
	"tenants": {tenants(false), []int{300}},
	"slim":    {tenants(true), []int{300}},
	"idle":    {(*bench).idle, nil},

	// What Kubernetes takes for the same work, without a manager.
	"floor":         {(*bench).floor, []int{5}},
	"fleet-limit":   {(*bench).fleetLimit, []int{30}},
	"tenants-limit": {copyLimit(false), []int{300}},
	"slim-limit":    {copyLimit(true), []int{300}},

	// The wide ones run at two sizes, so that growth shows.
	"corpus":    {(*bench).corpus, nil},
	"crd":       {(*bench).crdUpgrade, []int{2500, 10_000}},
	"crowd":     {withSimulatedNode((*bench).crowd), []int{25, 100}},
	"chain":     {withSimulatedNode((*bench).chain), []int{12, 50}},
	"channel":   {withSimulatedNode((*bench).channel), []int{250, 1000}},
	"restart":   {withSimulatedNode((*bench).restart), []int{25, 100}},
	"scale":     {withSimulatedNode((*bench).scale), []int{75, 300}},
	"unrelated": {withSimulatedNode((*bench).unrelated), []int{1000, 4000}},
	"contended": {withSimulatedNode((*bench).contended), []int{75, 300}},
}

func workloadNames() string { return strings.Join(slices.Sorted(maps.Keys(workloads)), ", ") }

// step is a workload at one size.
type step struct {
	name    string
	size    int
	prepare preparation
}

func choose(list string) (steps []step, err error) {
	for item := range strings.SplitSeq(list, ",") {
		name, given, sized := strings.Cut(item, ":")
		workload, known := workloads[name]
		if !known {
			return nil, fmt.Errorf("no workload is called %q; there are %s", name, workloadNames())
		}
		sizes := workload.sizes
		switch size, _ := strconv.Atoi(given); {
		case sized && sizes == nil:
			return nil, fmt.Errorf("%s has no size", name)
		case sized && size < 1:
			return nil, fmt.Errorf("the size in %q is not a positive number", item)
		case sized || sizes == nil:
			sizes = []int{size}
		}
		for _, size := range sizes {
			steps = append(steps, step{name, size, workload.prepare})
		}
	}
	return steps, nil
}
