package main

import (
	"slices"
	"time"

	"github.com/prometheus/procfs"
)

// managerPrograms are the long-running processes of Davit and of OLM. OLM's unpack Jobs run opm too, and have ended when it is asked.
var managerPrograms = []string{"davit", "olm", "catalog", "package-server", "opm"}

// usage adds up the manager's processes, which it finds only where the cluster's node is this machine.
func usage() (cpu time.Duration, residentMiB, anonymousMiB float64) {
	processes, _ := procfs.AllProcs()
	for _, process := range processes {
		stat, statErr := process.Stat()
		status, statusErr := process.NewStatus()
		if statErr == nil && statusErr == nil && slices.Contains(managerPrograms, stat.Comm) {
			cpu += time.Duration(stat.CPUTime() * float64(time.Second))
			residentMiB, anonymousMiB = residentMiB+float64(status.VmRSS)/(1<<20), anonymousMiB+float64(status.RssAnon)/(1<<20)
		}
	}
	return cpu, residentMiB, anonymousMiB
}
