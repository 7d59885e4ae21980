package cache

import (
	"crypto/sha256"
	"encoding/json"
	"errors"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// Object is held as text, which takes a fraction of the memory of maps and is what the proxy sends.
type Object struct {
	metav1.ObjectMeta
	JSON json.RawMessage
	// Content differs between two versions unless only their status and the server's bookkeeping do.
	Content [sha256.Size]byte
	// HasStatus tells a resource that has had a run from a new one.
	HasStatus bool
}

func compact(item any) (any, error) {
	whole, ok := item.(*unstructured.Unstructured)
	if !ok {
		return item, nil
	}
	object := &Object{HasStatus: whole.Object["status"] != nil, ObjectMeta: metav1.ObjectMeta{
		Name: whole.GetName(), Namespace: whole.GetNamespace(), UID: whole.GetUID(), ResourceVersion: whole.GetResourceVersion(),
		Generation: whole.GetGeneration(), DeletionTimestamp: whole.GetDeletionTimestamp(),
		Labels: whole.GetLabels(), Annotations: whole.GetAnnotations(), OwnerReferences: whole.GetOwnerReferences(),
	}}
	bare := whole.DeepCopy()
	delete(bare.Object, "status")
	bare.SetResourceVersion("")
	bare.SetManagedFields(nil)
	text, textErr := json.Marshal(whole.Object)
	content, contentErr := json.Marshal(bare.Object)
	object.JSON, object.Content = text, sha256.Sum256(content)
	return object, errors.Join(textErr, contentErr)
}
