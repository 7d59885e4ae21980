package main

import (
	"context"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/test/bench/figures"
)

type usage struct {
	figures.Memory
	// cpu holds each process's seconds.
	cpu map[int]float64
}

// managerPods are the manager's long-running ones, its catalogs' among them. OLM's unpack Jobs are left out.
func (b *bench) managerPods(ctx context.Context) ([]corev1.Pod, error) {
	var pods corev1.PodList
	err := b.List(ctx, &pods, client.InNamespace(b.managerNamespace))
	return slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool {
		owner := metav1.GetControllerOf(&pod)
		return owner != nil && owner.Kind == "Job"
	}), err
}

// usage adds up the processes of the manager's pods, which it finds only where the cluster's node is this machine.
func (b *bench) usage(ctx context.Context) (usage, error) {
	total := usage{cpu: map[int]float64{}}
	pods, err := b.managerPods(ctx)
	var containers []string
	for _, pod := range pods {
		for _, status := range pod.Status.ContainerStatuses {
			if _, id, ok := strings.Cut(status.ContainerID, "://"); ok {
				containers = append(containers, id)
			}
		}
	}
	ofManager := func(group procfs.Cgroup) bool {
		return slices.ContainsFunc(containers, func(id string) bool { return strings.Contains(group.Path, id) })
	}
	processes, _ := procfs.AllProcs()
	for _, process := range processes {
		if groups, _ := process.Cgroups(); !slices.ContainsFunc(groups, ofManager) {
			continue
		}
		stat, statErr := process.Stat()
		status, statusErr := process.NewStatus()
		maps, mapsErr := process.ProcSMapsRollup()
		if statErr != nil || statusErr != nil || mapsErr != nil {
			continue // It has just ended.
		}
		const mib = 1 << 20
		total.cpu[process.PID] = stat.CPUTime()
		total.Resident += float64(status.VmRSS) / mib
		total.Proportional += float64(maps.Pss) / mib
		total.Anonymous += float64(status.RssAnon) / mib
		total.Peak += float64(status.VmHWM) / mib
	}
	return total, err
}

// cpuSince leaves out processes that have ended in between.
func (u usage) cpuSince(before usage) (seconds float64) {
	for process, used := range u.cpu {
		seconds += used - before.cpu[process]
	}
	return seconds
}
