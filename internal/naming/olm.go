package naming

import (
	"path"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// OLM's own parts.
const (
	// OLMControllers selects the Deployments and the pods of its two controllers.
	OLMControllers = "app in (olm-operator,catalog-operator)"
	// PackageServer is the CSV of its package server.
	PackageServer      = "packageserver"
	PackagesAPIService = "v1.packages.operators.coreos.com"
)

// The programs of OLM's two controllers.
const (
	OLMProgram     = "olm"
	CatalogProgram = "catalog"
)

// Program is the name of what a container runs, if its spec says.
func Program(container corev1.Container) string {
	if len(container.Command) == 0 {
		return ""
	}
	return path.Base(container.Command[0])
}

// RunsOLM reports whether a container runs one of OLM's two controllers.
func RunsOLM(container corev1.Container) bool {
	return Program(container) == OLMProgram || Program(container) == CatalogProgram
}

// LiveOLMPod reports whether a pod runs, or may yet run, one of OLM's two controllers.
func LiveOLMPod(pod *corev1.Pod) bool {
	return pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed && slices.ContainsFunc(pod.Spec.Containers, RunsOLM)
}
