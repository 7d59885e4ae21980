package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/test/harness"
	"davit.dev/davit/test/kwok"
)

// simulatedKey is the label and the taint of the node whose pods kwok reports as running.
const simulatedKey = "bench.example.com/simulated"

func (b *bench) simulatedNode() string { return b.name + "-simulated" }

// simulated sends an operator's pods to that node.
func (b *bench) simulated(csv *harness.CSV) {
	pod := &harness.Spec(csv).Template.Spec
	pod.NodeSelector = map[string]string{simulatedKey: b.name}
	pod.Tolerations = []corev1.Toleration{{Key: simulatedKey, Operator: corev1.TolerationOpExists}}
}

// withSimulatedNode adds the node before a workload, unless it is there.
func withSimulatedNode(prepare preparation) preparation {
	return func(b *bench, ctx context.Context, size int) (measured, error) {
		if b.kwok == nil {
			if err := b.startKwok(ctx); err != nil {
				return nil, fmt.Errorf("starting a simulated node: %w", err)
			}
		}
		return prepare(b, ctx, size)
	}
}

func (b *bench) startKwok(ctx context.Context) error {
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: b.simulatedNode(), Labels: map[string]string{simulatedKey: b.name}},
		Spec:       corev1.NodeSpec{Taints: []corev1.Taint{{Key: simulatedKey, Effect: corev1.TaintEffectNoSchedule}}},
		Status:     corev1.NodeStatus{Allocatable: corev1.ResourceList{corev1.ResourcePods: resource.MustParse("1M")}},
	}
	program := exec.Command("kwok", "--config=-", "--v=ERROR", "--manage-single-node", node.Name, "--node-lease-duration-seconds=40", "--cidr=10.128.0.0/14")
	program.Stdin, program.Stderr = strings.NewReader(kwok.Stages), os.Stderr
	if path := flag.Lookup("kubeconfig").Value.String(); path != "" {
		program.Args = append(program.Args, "--kubeconfig", path)
	}
	if err := program.Start(); err != nil {
		return err
	}
	b.kwok = program
	_, err := goal[*corev1.Node]{list: &corev1.NodeList{}, keys: []kube.Key{{Name: node.Name}}, reached: func(node *corev1.Node) bool {
		return node.Status.Phase == corev1.NodeRunning && len(node.Spec.Taints) == 1 // A new node has a taint until it is ready.
	}}.time(ctx, b, func() error { return b.Create(ctx, b.deleteAtEnd(node)) })
	return err
}

func (b *bench) stopKwok() {
	if b.kwok != nil && b.kwok.Process.Kill() == nil {
		_ = b.kwok.Wait() // It reports the signal.
	}
}
