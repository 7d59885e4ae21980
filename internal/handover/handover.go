// Package handover gets files out of an image through a node, for images that only nodes can pull.
// A short-lived pod of the image runs a copy of Davit's program, which writes the files to an exec stream.
package handover

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/image"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
)

const (
	program = "/.davit/davit"
	// lifetime ends a pod that Davit was killed before deleting.
	lifetime = 15 * time.Minute
	label    = "davit.dev/handover"
)

// Image is an image that a node has pulled. It must be closed.
type Image struct {
	ctx       context.Context
	cluster   *kube.Cluster
	pod       *corev1.Pod
	reference string
}

// Open starts a pod of the image beside the source, with the source's pull secrets. Helper is Davit's own image.
// With authenticate set, the registry must accept the node's or the source's credentials even if the node has the image.
func Open(ctx context.Context, cluster *kube.Cluster, helper string, source *v1alpha1.CatalogSource, reference string, authenticate bool) (*Image, error) {
	pod := render.CatalogPod(source, reference, true)
	// Without olm.managed, the Service of a catalog's server does not select it.
	pod.GenerateName, pod.Labels = render.CatalogServiceName(source)+"-files-", map[string]string{label: "true", naming.CatalogLabel: naming.LabelValue(source.Name)}
	pod.Spec.RestartPolicy, pod.Spec.ActiveDeadlineSeconds, pod.Spec.TerminationGracePeriodSeconds = corev1.RestartPolicyNever, new(int64(lifetime.Seconds())), new(int64(0))
	pod.Spec.Volumes = []corev1.Volume{{Name: "davit", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}}
	holder := &pod.Spec.Containers[0]
	holder.Command, holder.WorkingDir, holder.VolumeMounts = []string{program, "handover", "wait"}, "/", []corev1.VolumeMount{{Name: "davit", MountPath: "/.davit"}}
	if authenticate {
		holder.ImagePullPolicy = corev1.PullAlways
	}
	installer := *holder
	installer.Name, installer.Image, installer.ImagePullPolicy = "install", helper, corev1.PullIfNotPresent
	installer.Command, installer.Args = nil, []string{"handover", "install", program}
	pod.Spec.InitContainers = []corev1.Container{installer}
	if err := cluster.Create(ctx, kube.Davit, pod); err != nil {
		return nil, fmt.Errorf("starting a pod to pull %s: %w", reference, err)
	}
	opened := &Image{ctx: ctx, cluster: cluster, pod: pod, reference: reference}
	if err := wait.PollUntilContextCancel(ctx, 500*time.Millisecond, false, opened.running); err != nil {
		opened.Close()
		if wait.Interrupted(err) {
			err = &image.PullError{Reference: reference, Cause: "DeadlineExceeded: its pod did not start in time"}
		}
		return nil, err
	}
	return opened, nil
}

func (i *Image) running(ctx context.Context) (bool, error) {
	if err := i.cluster.Reader.Get(ctx, client.ObjectKeyFromObject(i.pod), i.pod); err != nil {
		return false, err
	}
	for _, status := range slices.Concat(i.pod.Status.InitContainerStatuses, i.pod.Status.ContainerStatuses) {
		// The kubelet's message repeats the registry's words.
		if waiting := status.State.Waiting; waiting != nil && (strings.Contains(waiting.Reason, "Image") || strings.Contains(waiting.Reason, "Err")) {
			return false, &image.PullError{Reference: i.reference, Cause: "a node cannot run " + status.Image}
		}
	}
	if i.pod.Status.Phase == corev1.PodFailed || i.pod.Status.Phase == corev1.PodSucceeded {
		return false, &image.PullError{Reference: i.reference, Cause: "its pod ended early"}
	}
	return i.pod.Status.Phase == corev1.PodRunning && len(i.pod.Status.ContainerStatuses) > 0, nil
}

// Pinned is the reference by digest, if the node knows one.
func (i *Image) Pinned() string {
	if _, digest, ok := strings.Cut(i.pod.Status.ContainerStatuses[0].ImageID, "@"); ok {
		return image.Pin(i.reference, digest)
	}
	return i.reference
}

// CatalogDir is the usual one, since a pod cannot see its image's labels.
func (*Image) CatalogDir() (string, error) { return "/configs", nil }

// Read is that of image.Image. The root stands for the directories of a bundle.
func (i *Image) Read(dir string, limits image.Limits, read func(fs.FS) error) error {
	command := []string{program, "handover", "archive", dir}
	if dir == "/" {
		command = []string{program, "handover", "archive", "/manifests", "/metadata"}
	}
	ctx, cancel := context.WithCancel(i.ctx)
	defer cancel()
	archive, writer := io.Pipe()
	defer archive.Close()
	go func() { writer.CloseWithError(i.cluster.Exec(ctx, i.pod, command, writer)) }()
	return image.Unpack(i.reference, archive, dir, limits, read)
}

// Close deletes the pod.
func (i *Image) Close() {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(i.ctx), time.Minute)
	defer cancel()
	_ = i.cluster.Delete(ctx, kube.Davit, i.pod) // Its deadline ends it otherwise, and it goes with its CatalogSource.
}
