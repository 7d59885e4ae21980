package apply

import (
	"encoding/base64"
	"encoding/json"
	"slices"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// shippedKey annotates a ConfigMap or a Secret with the hash of each value as its bundle had it.
const shippedKey = "davit.dev/shipped"

// KeepEdits is for a ConfigMap or Secret of a bundle: a value that someone has changed stays, even if the bundle drops its key.
func KeepEdits(desired, live *unstructured.Unstructured) error {
	plain, _, _ := unstructured.NestedStringMap(desired.Object, "stringData")
	delete(desired.Object, "stringData")
	for key, value := range plain {
		if err := unstructured.SetNestedField(desired.Object, base64.StdEncoding.EncodeToString([]byte(value)), "data", key); err != nil {
			return err
		}
	}
	shipped, before := map[string]string{}, map[string]string{}
	known := live != nil && json.Unmarshal([]byte(live.GetAnnotations()[shippedKey]), &before) == nil
	for _, field := range []string{"data", "binaryData"} {
		values, _ := desired.Object[field].(map[string]any)
		for key, value := range values {
			shipped[key] = naming.HashJSON(value)
		}
		// Nothing says what OLM shipped, and it never kept an edit.
		if live == nil || !known && live.GetLabels()[naming.Managed] != "" {
			continue
		}
		current, _ := live.Object[field].(map[string]any)
		for key, value := range current {
			if before[key] == naming.HashJSON(value) {
				continue
			}
			if err := unstructured.SetNestedField(desired.Object, value, field, key); err != nil {
				return err
			}
		}
	}
	desired.SetAnnotations(naming.Merge(desired.GetAnnotations(), map[string]string{shippedKey: string(naming.JSON(shipped))}))
	return nil
}

// KeepSecrets is for a service account. An apply replaces its list of pull secrets whole, and others add to that list.
func KeepSecrets(desired, live *unstructured.Unstructured) error {
	shipped, ships := desired.Object["imagePullSecrets"].([]any)
	if live == nil || !ships {
		return nil
	}
	all, _, _ := unstructured.NestedSlice(live.Object, "imagePullSecrets")
	desired.Object["imagePullSecrets"] = union(all, shipped)
	return nil
}

func union(list, more []any) []any {
	for _, item := range more {
		if !slices.ContainsFunc(list, func(known any) bool { return kube.Same(known, item) }) {
			list = append(list, item)
		}
	}
	return list
}
