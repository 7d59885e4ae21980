package takeover

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/deploy"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/naming"
)

// Swap carries out a takeover or its undoing. Each step looks before it writes, so either can be interrupted and run again.
type Swap struct {
	*Survey
	Client    client.Client
	Clientset kubernetes.Interface
	// Values are Davit's, without those that the Survey supplies.
	Values deploy.Values
	// Say reports progress, and Poll repeats a look until it is done or has taken too long.
	Say  func(format string, args ...any)
	Poll func(look func() (done bool, err error)) error

	memo memo
}

type step struct {
	title string
	do    func(context.Context) error
}

func (s *Swap) run(ctx context.Context, steps ...step) error {
	for _, step := range steps {
		s.Say("%s", step.title)
		if err := step.do(ctx); err != nil {
			return fmt.Errorf("%s: %w; running the command again goes on from here", step.title, err)
		}
	}
	return nil
}

// memo is what undoing needs and the cluster no longer shows. It is kept in a ConfigMap.
type memo struct {
	Format int `json:"version"`
	// Replicas are those of OLM's controllers, by program.
	Replicas      map[string]int32 `json:"replicas"`
	PackageServer *kube.CSV        `json:"packageServer,omitempty"`
}

const memoFormat, memoKey = 1, "takeover.json"

func (s *Swap) memoMap() *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: "davit-takeover"}}
}

func (s *Swap) recall(ctx context.Context) (found bool, err error) {
	stored := s.memoMap()
	if err := s.Client.Get(ctx, client.ObjectKeyFromObject(stored), stored); err != nil {
		return false, client.IgnoreNotFound(err)
	}
	if err := json.Unmarshal([]byte(stored.Data[memoKey]), &s.memo); err != nil || s.memo.Format != memoFormat {
		return false, fmt.Errorf("ConfigMap %s is damaged, or has a format other than %d", name(stored), memoFormat)
	}
	return true, nil
}

func (s *Swap) remember(ctx context.Context) error {
	s.memo.Format = memoFormat
	stored := s.memoMap()
	stored.Data = map[string]string{memoKey: string(naming.JSON(s.memo))}
	if err := s.Client.Create(ctx, stored); !apierrors.IsAlreadyExists(err) {
		return err
	}
	return s.Client.Update(ctx, stored)
}

// change edits the object as it now is. One that is gone needs no change.
func (s *Swap) change(ctx context.Context, object client.Object, edit func()) error {
	return client.IgnoreNotFound(retry.RetryOnConflict(retry.DefaultRetry, func() error {
		if err := s.reread(ctx, object); err != nil {
			return err
		}
		before := object.DeepCopyObject().(client.Object)
		if edit(); kube.Same(before, object) {
			return nil
		}
		return s.Client.Patch(ctx, object, client.MergeFromWithOptions(before, client.MergeFromWithOptimisticLock{}))
	}))
}

func (s *Swap) reread(ctx context.Context, object client.Object) error {
	return s.Client.Get(ctx, client.ObjectKeyFromObject(object), object)
}

func (s *Swap) delete(ctx context.Context, object client.Object) error {
	return client.IgnoreNotFound(s.Client.Delete(ctx, object, client.PropagationPolicy(metav1.DeletePropagationBackground)))
}

func (s *Swap) awaitGone(ctx context.Context, object client.Object) error {
	return s.Poll(func() (bool, error) {
		err := s.reread(ctx, object)
		return apierrors.IsNotFound(err), client.IgnoreNotFound(err)
	})
}

func (s *Swap) scale(ctx context.Context, program string, replicas int32) error {
	deployment := s.Controllers[program]
	return s.change(ctx, deployment, func() { deployment.Spec.Replicas = &replicas })
}

func (s *Swap) awaitAvailable(ctx context.Context, deployment *appsv1.Deployment) error {
	err := s.Poll(func() (bool, error) {
		err := s.reread(ctx, deployment)
		status := deployment.Status
		return err == nil && status.ObservedGeneration >= deployment.Generation && status.AvailableReplicas > 0 && status.Replicas == status.UpdatedReplicas, err
	})
	if err != nil {
		return fmt.Errorf("waiting for the pods of Deployment %s: %w", name(deployment), err)
	}
	return nil
}

// davitObjects are those of Davit's manifests that OLM has no counterpart of. Its namespaces, CRDs and users' roles stay as they are.
func (s *Swap) davitObjects() ([]*unstructured.Unstructured, error) {
	values := s.Values
	values.Namespace, values.Args = s.Namespace, slices.Concat(s.args(), values.Args)
	values.GlobalCatalogNamespace = s.flag(naming.CatalogProgram, "namespace")
	var text bytes.Buffer
	if err := deploy.Write(&text, values); err != nil {
		return nil, err
	}
	var objects []*unstructured.Unstructured
	for document, err := range manifest.Documents(&text) {
		object := &unstructured.Unstructured{}
		if err == nil {
			err = object.UnmarshalJSON(document)
		}
		if err != nil {
			return nil, err
		}
		if object.GetKind() != "Namespace" && (object.GetName() == deploy.Name || object.GetName() == kube.OwnService) {
			objects = append(objects, object)
		}
	}
	return objects, nil
}
