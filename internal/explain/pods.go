package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
)

// Workload is one of an operator's Deployments.
type Workload struct {
	Deployment *appsv1.Deployment
	Pods       []Pod
	// Unread says what could not be looked at.
	Unread error
}

// Pod is one that is not ready, with its warnings and the end of the log of each container that has crashed.
type Pod struct {
	*corev1.Pod
	Warnings []corev1.Event
	Logs     map[string]string
}

// Troubled reports whether a pod should be ready and is not.
func (p Pod) Troubled() bool {
	return p.DeletionTimestamp == nil && p.Status.Phase != corev1.PodFailed && !slices.ContainsFunc(p.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// Containers are the statuses of all of a pod's, in the order in which they start.
func (p Pod) Containers() []corev1.ContainerStatus {
	return slices.Concat(p.Status.InitContainerStatuses, p.Status.ContainerStatuses)
}

// Crash is how a container that should be running last ended, or nil. Previous says that the kubelet has moved on from that run.
func Crash(container corev1.ContainerStatus) (end *corev1.ContainerStateTerminated, previous bool) {
	if end = container.State.Terminated; container.Ready || end != nil && end.ExitCode == 0 && container.RestartCount == 0 {
		return nil, false
	}
	return cmp.Or(end, container.LastTerminationState.Terminated), end == nil
}

func (w Workload) faults(csv string) []Finding {
	if w.Unread != nil {
		return []Finding{{Cause: "its pods cannot be looked at: " + w.Unread.Error(), Remedy: "ask someone who may read them"}}
	}
	for _, condition := range w.Deployment.Status.Conditions {
		if condition.Type == appsv1.DeploymentReplicaFailure && condition.Status == corev1.ConditionTrue {
			return []Finding{{Cause: fmt.Sprintf("Deployment %s cannot make a pod: %s", w.Deployment.Name, condition.Message), Remedy: "lift the quota or policy that refuses the pod"}}
		}
	}
	var found []Finding
	for _, pod := range w.Pods {
		// Replicas mostly fail alike, and one of each kind tells the story.
		if fault := pod.fault(); fault != nil && !slices.ContainsFunc(found, func(f Finding) bool { return f.Remedy == fault.Remedy }) {
			fault.Cause, fault.Lasting = "pod "+pod.Name+" "+fault.Cause, fault.Lasting && pod.runs(csv)
			found = append(found, *fault)
		}
	}
	return found
}

// runs tells a version's own pods from those of the one that it is taking over from.
func (p Pod) runs(csv string) bool {
	return slices.ContainsFunc(p.Spec.Containers, func(c corev1.Container) bool {
		return slices.Contains(c.Env, corev1.EnvVar{Name: "OPERATOR_CONDITION_NAME", Value: csv})
	})
}

// persistentCrashes is how many restarts tell a crash that stays from one at start-up.
const persistentCrashes = 2

func (p Pod) fault() *Finding {
	for _, condition := range p.Status.Conditions {
		if condition.Type == corev1.PodScheduled && condition.Status == corev1.ConditionFalse {
			return &Finding{Cause: "cannot be scheduled: " + condition.Message, Remedy: "add a node that fits, or change what the pod asks for in the Subscription's config"}
		}
	}
	for _, container := range p.Containers() {
		waiting := cmp.Or(container.State.Waiting, &corev1.ContainerStateWaiting{})
		switch waiting.Reason {
		case "ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull":
			return &Finding{
				Cause: "cannot pull image " + container.Image, Details: []string{waiting.Message}, Lasting: waiting.Reason != "ErrImagePull",
				Remedy: "push that image, or give the pod's service account a pull secret",
			}
		case "CreateContainerConfigError", "CreateContainerError":
			return &Finding{Cause: fmt.Sprintf("cannot create container %s: %s", container.Name, waiting.Message), Remedy: "create or correct what it names", Lasting: true}
		}
		if end, _ := Crash(container); end != nil {
			return p.crash(container, end)
		}
	}
	if len(p.Warnings) == 0 {
		return nil
	}
	last := slices.MaxFunc(p.Warnings, func(a, b corev1.Event) int { return a.LastTimestamp.Compare(b.LastTimestamp.Time) })
	return &Finding{Cause: fmt.Sprintf("is not ready: %s: %s", last.Reason, last.Message), Remedy: "put right what the warning names"}
}

func (p Pod) crash(container corev1.ContainerStatus, end *corev1.ContainerStateTerminated) *Finding {
	found := &Finding{
		Cause:  fmt.Sprintf("crashes: container %s exited with code %d", container.Name, end.ExitCode),
		Remedy: "put right what the operator complains of", Lasting: container.RestartCount >= persistentCrashes,
	}
	if end.Reason == "OOMKilled" {
		found.Cause, found.Remedy = "crashes: container "+container.Name+" ran out of memory", "raise its memory limit in the Subscription's config.resources"
	}
	for line := range strings.Lines(cmp.Or(end.Message, p.Logs[container.Name])) {
		found.Details = append(found.Details, strings.TrimRight(line, "\r\n"))
	}
	return found
}
