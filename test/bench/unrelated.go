package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/test/bench/figures"
	"davit.dev/davit/test/harness"
)

// unrelated grows the cluster to so many Secrets, ConfigMaps and pods that no operator has a use for. Its figure is the manager's memory.
func (b *bench) unrelated(ctx context.Context, count int) (measured, error) {
	const dataBytes = 10_000
	added := b.growTo("unrelated", count)
	namespaces, err := b.namespaces(ctx, 10)
	if err == nil {
		err = b.needCatalog(ctx)
	}
	// Go collects garbage at least every two minutes, so memory is read at rest before and after.
	settle := min(b.rest, 3*time.Minute)
	sleep(ctx, settle)
	return func() (timings, error) {
		began := time.Now()
		err := each(added, writers, func(i int) error {
			meta := metav1.ObjectMeta{Namespace: namespaces[i%len(namespaces)], Name: fmt.Sprint("unrelated", i)}
			data := map[string]string{"text": prose(meta.Name, dataBytes)}
			pod := &corev1.Pod{ObjectMeta: meta, Spec: harness.DeploymentSpec(meta.Name).Template.Spec}
			pod.Spec.NodeName = b.simulatedNode()
			return errors.Join(b.Create(ctx, &corev1.Secret{ObjectMeta: meta, StringData: data}), b.Create(ctx, &corev1.ConfigMap{ObjectMeta: meta, Data: data}), b.Create(ctx, pod))
		})
		taken := time.Since(began)
		sleep(ctx, settle)
		return timings{figures.Time("created", taken).Of(3*added, 2*added*dataBytes)}, err
	}, err
}
