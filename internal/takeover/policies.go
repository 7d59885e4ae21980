package takeover

import (
	"errors"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/live"
	"davit.dev/davit/internal/naming"
)

// isPolicy reports whether an object is an admission policy or the binding of one.
func isPolicy(object *unstructured.Unstructured) bool {
	return strings.HasPrefix(object.GetKind(), "ValidatingAdmissionPolicy")
}

func (s *Swap) eachPolicy(request func(client.Object) error) error {
	objects, err := s.manifests(isPolicy)
	if err != nil {
		return err
	}
	for _, object := range objects {
		if err := request(object); err != nil {
			return err
		}
	}
	return nil
}

// installPolicies first waits for Davit to label the scoped namespaces, so that their tenants are never refused.
func (s *Swap) installPolicies() error {
	var unlabelled []string
	err := s.Poll(func() (done bool, err error) {
		unlabelled, err = s.unlabelledNamespaces()
		return err == nil && len(unlabelled) == 0, err
	})
	if errors.Is(err, live.ErrTimeout) {
		// One namespace that cannot be labelled must not leave the whole cluster without the policies.
		s.Say("tenants cannot write Subscriptions in these namespaces until Davit has labelled them %s: %s",
			naming.Scoped, strings.Join(unlabelled, ", "))
	} else if err != nil {
		return err
	}
	return s.eachPolicy(func(object client.Object) error { return client.IgnoreAlreadyExists(s.Create(object)) })
}

func (s *Swap) unlabelledNamespaces() ([]string, error) {
	var groups operatorsv1.OperatorGroupList
	if err := s.List(&groups, metav1.NamespaceAll, ""); err != nil {
		return nil, err
	}
	var labelled corev1.NamespaceList
	if err := s.List(&labelled, metav1.NamespaceAll, naming.Scoped+"=true"); err != nil {
		return nil, err
	}
	scoped := scopedNamespaces(groups.Items)
	for _, namespace := range labelled.Items {
		scoped.Delete(namespace.Name)
	}
	return sets.List(scoped), nil
}

func (s *Swap) removePolicies() error {
	return s.eachPolicy(func(object client.Object) error { return s.Remove(object) })
}

func (s *Swap) unlabelNamespaces() error {
	var labelled corev1.NamespaceList
	if err := s.List(&labelled, metav1.NamespaceAll, naming.Scoped); err != nil {
		return err
	}
	return live.Each(labelled.Items, func(_ int, namespace corev1.Namespace) error {
		return s.change(&namespace, func() { delete(namespace.Labels, naming.Scoped) })
	})
}
