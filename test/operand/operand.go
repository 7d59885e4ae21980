// Package operand is the server side of the test operators: an aggregated API, admission webhooks and a conversion webhook.
package operand

import (
	"encoding/json"
	"net/http"

	admissionv1 "k8s.io/api/admission/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
)

const (
	// Forbidden is the spec.colour that the admission webhook refuses.
	Forbidden = "mauve"
	// BrokenVersion is an API version that is available and whose discovery cannot be decoded.
	BrokenVersion = "v0"
)

// Handler serves kinds Gadget and Gizmo in any group, /admit and /convert.
func Handler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /apis/{group}/{version}", answer(discovery))
	mux.HandleFunc("GET /apis/{group}/{version}/namespaces/{namespace}/{resource}", answer(gadgets))
	mux.HandleFunc("POST /admit", answer(admit))
	mux.HandleFunc("POST /convert", answer(convert))
	mux.HandleFunc("GET /ready", func(http.ResponseWriter, *http.Request) {})
	return mux
}

func answer(respond func(*http.Request) (any, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		body, err := respond(r)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(body) // The client has gone.
	}
}

func discovery(r *http.Request) (any, error) {
	if r.PathValue("version") == BrokenVersion {
		return "no resource list", nil
	}
	list := metav1.APIResourceList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "APIResourceList"}, GroupVersion: r.PathValue("group") + "/" + r.PathValue("version")}
	for plural, kind := range map[string]string{"gadgets": "Gadget", "gizmos": "Gizmo"} {
		list.APIResources = append(list.APIResources, metav1.APIResource{Name: plural, Kind: kind, Namespaced: true, Verbs: []string{"list"}})
	}
	return list, nil
}

func gadgets(r *http.Request) (any, error) {
	version := r.PathValue("group") + "/" + r.PathValue("version")
	item := map[string]any{"apiVersion": version, "kind": "Gadget", "metadata": map[string]any{"name": "sprocket", "namespace": r.PathValue("namespace")}}
	return map[string]any{"apiVersion": version, "kind": "GadgetList", "items": []any{item}}, nil
}

func admit(r *http.Request) (any, error) {
	var review admissionv1.AdmissionReview
	object := &unstructured.Unstructured{}
	if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
		return nil, err
	}
	if err := object.UnmarshalJSON(review.Request.Object.Raw); err != nil {
		return nil, err
	}
	colour, _, _ := unstructured.NestedString(object.Object, "spec", "colour")
	review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: colour != Forbidden, Result: &metav1.Status{Message: "nothing may be " + Forbidden}}
	return review, nil
}

// convert renames v1's spec.colour to v2's spec.color, and back.
func convert(r *http.Request) (any, error) {
	var review extensionsv1.ConversionReview
	if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
		return nil, err
	}
	review.Response = &extensionsv1.ConversionResponse{UID: review.Request.UID, Result: metav1.Status{Status: metav1.StatusSuccess}}
	for _, raw := range review.Request.Objects {
		object := &unstructured.Unstructured{}
		if err := object.UnmarshalJSON(raw.Raw); err != nil {
			return nil, err
		}
		from, to := "colour", "color"
		if object.GroupVersionKind().Version == "v2" {
			from, to = to, from
		}
		if spec, ok := object.Object["spec"].(map[string]any); ok {
			spec[to] = spec[from]
			delete(spec, from)
		}
		object.SetAPIVersion(review.Request.DesiredAPIVersion)
		review.Response.ConvertedObjects = append(review.Response.ConvertedObjects, runtime.RawExtension{Object: object})
	}
	return review, nil
}
