package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/test/controlplane"
	"davit.dev/davit/test/harness"
	"davit.dev/davit/test/kwok"
)

func startNodeAndDavit(ctx context.Context, plane *controlplane.ControlPlane) error {
	node := &corev1.Node{ObjectMeta: harness.Named("kwok"), Status: corev1.NodeStatus{Allocatable: corev1.ResourceList{corev1.ResourcePods: resource.MustParse("100")}}}
	config, davit := filepath.Join(plane.Dir, "kwok.yaml"), plane.Davit
	return errors.Join(
		os.WriteFile(config, []byte(kwok.Stages), 0o600),
		plane.Client.Create(ctx, node),
		// No node controller runs to lift the taint that a new node gets.
		plane.Client.Patch(ctx, node, client.RawPatch(client.Merge.Type(), []byte(`{"spec": {"taints": null}}`))),
		plane.Run("kwok", "--kubeconfig", plane.Kubeconfig, "--config", config, "--manage-all-nodes"),
		plane.Run("kube-scheduler", "--kubeconfig", plane.Kubeconfig, "--leader-elect=false", "--secure-port=0"),
		plane.Run("bin/davit", "serve", "--kubeconfig", davit.Kubeconfig, "--mirror", "*="+string(plane.Registry), "--plain-http", string(plane.Registry),
			"--metrics-address", davit.MetricsAddress, "--packages-address", davit.PackagesAddress, "--registry-host", davit.RegistryHost, "--cache-dir", davit.CacheDir),
	)
}
