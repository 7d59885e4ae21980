package kube

import (
	"context"
	"io"
	"net/http"
	"slices"

	corev1 "k8s.io/api/core/v1"
	clientscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/remotecommand"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// PodsAt lists the live pods that have an address to themselves, in one namespace or in all.
func (c *Cluster) PodsAt(ctx context.Context, namespace, ip string) ([]corev1.Pod, error) {
	var pods corev1.PodList
	err := c.Reader.List(ctx, &pods, client.InNamespace(namespace), client.MatchingFields{"status.podIP": ip})
	return slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool {
		return pod.Spec.HostNetwork || pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
	}), err
}

// Exec runs a command in a pod's first container.
func (c *Cluster) Exec(ctx context.Context, pod *corev1.Pod, command []string, stdout io.Writer) error {
	request := c.core.RESTClient().Post().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).SubResource("exec").
		VersionedParams(&corev1.PodExecOptions{Container: pod.Spec.Containers[0].Name, Command: command, Stdout: true}, clientscheme.ParameterCodec)
	executor, err := remotecommand.NewSPDYExecutor(c.config, http.MethodPost, request.URL())
	if err != nil {
		return err
	}
	return executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdout: stdout})
}
