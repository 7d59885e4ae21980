//go:build e2e

// Package e2e_test needs real pods. Run it with "make e2e".
package e2e_test

import (
	"context"
	"errors"
	"log"
	"os"
	"testing"

	. "github.com/onsi/gomega"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/samples"
	"davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

var cluster = harness.Cluster{Registry: publish.Registry(os.Getenv("REGISTRY"))}

func TestMain(m *testing.M) {
	var err error
	if cluster.Client, err = client.NewWithWatch(config.GetConfigOrDie(), client.Options{Scheme: kube.Scheme}); err != nil {
		log.Fatal(err)
	}
	_, operandErr := cluster.Registry.Program(context.Background(), harness.OperandImage, "davit.dev/davit/test/e2e/operand")
	_, sampleErr := cluster.Registry.Program(context.Background(), samples.OperatorImage, "davit.dev/davit/samples/operator")
	if err := errors.Join(operandErr, sampleErr); err != nil {
		log.Fatal(err)
	}
	m.Run()
}

func begin(test *testing.T) *harness.T {
	test.Parallel()
	t := cluster.Begin(test)
	t.Cleanup(func() {
		// The cache mutation detector reports by crashing.
		for _, pod := range harness.List(t, &corev1.PodList{}, client.InNamespace("olm")).Items {
			t.Expect(pod.Status.ContainerStatuses).NotTo(ContainElement(HaveField("RestartCount", BeNumerically(">", 0))))
		}
	})
	return t
}
