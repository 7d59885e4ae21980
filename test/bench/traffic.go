package main

import (
	"os"
	"path"
	"strings"

	"davit.dev/davit/test/audit"
	"davit.dev/davit/test/bench/figures"
)

// countTraffic returns a function that counts the requests since, of service accounts outside kube-system.
func countTraffic(auditLog string) (func() (*figures.Traffic, error), error) {
	offset, err := audit.End(auditLog)
	if os.IsNotExist(err) {
		return func() (*figures.Traffic, error) { return nil, nil }, nil
	}
	return func() (*figures.Traffic, error) {
		events, _, err := audit.Read(auditLog, offset)
		traffic := &figures.Traffic{Kinds: map[string]int{}}
		for _, event := range events {
			if account, is := strings.CutPrefix(event.User.Username, "system:serviceaccount:"); !is || strings.HasPrefix(account, "kube-system:") {
				continue
			}
			resource := "discovery"
			if target := event.ObjectRef; target != nil {
				resource = path.Join(target.Resource, target.Subresource)
			}
			traffic.Requests++
			traffic.Kinds[event.Verb+" "+resource]++
			if audit.IsWrite(event) {
				if traffic.Writes++; strings.HasPrefix(resource, "clusterserviceversions") {
					traffic.CSVWrites++
				}
			}
		}
		return traffic, err
	}, err
}
