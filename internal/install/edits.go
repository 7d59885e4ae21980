package install

import (
	"encoding/base64"
	"encoding/json"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/naming"
)

// shippedKey annotates a ConfigMap or a Secret with the hash of each value as its bundle had it.
const shippedKey = "davit.dev/shipped"

// LeftBehind labels a ConfigMap or a Secret that no release ships any more, and that stays because someone edited it.
const LeftBehind = "davit.dev/left-behind"

func holdsValues(kind string) bool { return kind == "ConfigMap" || kind == "Secret" }

// entry locates one value of a ConfigMap or a Secret.
type entry struct{ field, key string }

// valuesOf returns the values of a ConfigMap or a Secret as the API server stores them.
func valuesOf(object *unstructured.Unstructured) map[entry]any {
	all := map[entry]any{}
	for _, field := range []string{"data", "binaryData"} {
		values, _ := object.Object[field].(map[string]any)
		for key, value := range values {
			all[entry{field, key}] = value
		}
	}
	plain, _, _ := unstructured.NestedStringMap(object.Object, "stringData")
	for key, value := range plain {
		all[entry{"data", key}] = base64.StdEncoding.EncodeToString([]byte(value))
	}
	return all
}

func setValues(object *unstructured.Unstructured, values map[entry]any) error {
	delete(object.Object, "stringData")
	for at, value := range values {
		if object.Object[at.field] == nil {
			delete(object.Object, at.field)
		}
		if err := unstructured.SetNestedField(object.Object, value, at.field, at.key); err != nil {
			return err
		}
	}
	return nil
}

func hashesOf(object *unstructured.Unstructured) map[string]string {
	hashes := map[string]string{}
	for at, value := range valuesOf(object) {
		hashes[at.key] = naming.HashJSON(value)
	}
	return hashes
}

// Earlier returns an object as the installed release shipped it, or nil if that is unknown.
type Earlier func() (*unstructured.Unstructured, error)

// editsOf returns the values that someone has changed or added. Where nothing says what was shipped, that is all of
// them.
func editsOf(live *unstructured.Unstructured, earlier Earlier) (map[entry]any, error) {
	var shipped map[string]string
	if json.Unmarshal([]byte(live.GetAnnotations()[shippedKey]), &shipped) != nil {
		// OLM does not note it on the object.
		object, err := earlier()
		if err != nil {
			return nil, err
		}
		if object != nil {
			shipped = hashesOf(object)
		}
	}
	edits := map[entry]any{}
	for at, value := range valuesOf(live) {
		if shipped[at.key] != naming.HashJSON(value) {
			edits[at] = value
		}
	}
	return edits, nil
}

// keepEdits is for a ConfigMap or Secret of a bundle: a value that someone has changed stays, even if the bundle drops
// its key.
func keepEdits(desired, live *unstructured.Unstructured, earlier Earlier) error {
	annotate(desired, shippedKey, string(naming.JSON(hashesOf(desired))))
	if err := setValues(desired, valuesOf(desired)); err != nil || live == nil {
		return err
	}
	edits, err := editsOf(live, earlier)
	if err != nil {
		return err
	}
	return setValues(desired, edits)
}

// joinPullSecrets gives a service account those of two. An apply replaces that list whole, and others add to it.
func joinPullSecrets(account, first, second *unstructured.Unstructured) {
	const field = "imagePullSecrets"
	some, _, _ := unstructured.NestedSlice(first.Object, field)
	more, _, _ := unstructured.NestedSlice(second.Object, field)
	if len(more) > 0 {
		account.Object[field] = union(some, more)
	}
}
