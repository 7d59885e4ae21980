package takeover

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"davit.dev/davit/deploy"
	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/live"
	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/naming"
)

// Swap carries out a takeover or its undoing. Each step looks before it writes, so either can be interrupted and run again.
type Swap struct {
	*Survey
	*live.Client
	// Values are Davit's, without those that the Survey supplies.
	Values deploy.Values
	// Say reports progress.
	Say func(format string, args ...any)

	memo memo
}

type step struct {
	title string
	do    func() error
}

func (s *Swap) run(steps ...step) error {
	for _, step := range steps {
		s.Say("%s", step.title)
		if err := step.do(); err != nil {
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
	return &corev1.ConfigMap{ObjectMeta: s.named("davit-takeover")}
}

func (s *Swap) recall() (found bool, err error) {
	stored := s.memoMap()
	if err := s.Reread(stored); err != nil {
		return false, client.IgnoreNotFound(err)
	}
	if err := json.Unmarshal([]byte(stored.Data[memoKey]), &s.memo); err != nil || s.memo.Format != memoFormat {
		return false, fmt.Errorf("ConfigMap %s is damaged, or has a format other than %d", explain.Name(stored), memoFormat)
	}
	return true, nil
}

func (s *Swap) remember() error {
	stored := s.memoMap()
	_, err := controllerutil.CreateOrPatch(s.Ctx, s.API, stored, func() error {
		stored.Data = map[string]string{memoKey: string(naming.JSON(s.memo))}
		return nil
	})
	return err
}

// change is Edit for an object that needs no change if it is gone.
func (s *Swap) change(object client.Object, edit func()) error {
	return client.IgnoreNotFound(s.Edit(object, func() error { edit(); return nil }))
}

// named is for an object in OLM's namespace.
func (s *Swap) named(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: s.Namespace, Name: name}
}

func (s *Swap) scale(program string, replicas int32) error {
	deployment := s.Controllers[program]
	return s.change(deployment, func() { deployment.Spec.Replicas = &replicas })
}

func (s *Swap) awaitAvailable(deployment *appsv1.Deployment) error {
	err := s.Poll(func() (bool, error) {
		err := s.Reread(deployment)
		return err == nil && live.RolledOut(deployment), err
	})
	if err != nil {
		return fmt.Errorf("waiting for the pods of Deployment %s: %w", explain.Name(deployment), err)
	}
	return nil
}

// davitObjects are those of Davit's manifests that OLM has no counterpart of. Its namespaces, CRDs and users' roles stay as they are.
// The admission policies are left out, since they come and go in steps of their own.
func (s *Swap) davitObjects() ([]*unstructured.Unstructured, error) {
	names := []string{deploy.Name, kube.OwnService, deploy.SubscriberRole}
	return s.manifests(func(object *unstructured.Unstructured) bool {
		return object.GetKind() != "Namespace" && slices.Contains(names, object.GetName())
	})
}

func (s *Swap) manifests(wanted func(*unstructured.Unstructured) bool) ([]*unstructured.Unstructured, error) {
	values := s.Values
	values.Namespace, values.Args = s.Namespace, slices.Concat(s.args(), values.Args)
	values.GlobalCatalogNamespace = s.globalNamespace()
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
		if wanted(object) {
			objects = append(objects, object)
		}
	}
	return objects, nil
}
