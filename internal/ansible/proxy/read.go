package proxy

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"davit.dev/davit/internal/ansible/cache"
)

// answer serves a read from a stream, if that gives what the server would.
func answer(w http.ResponseWriter, r *http.Request, c *call, stream *cache.Stream) bool {
	if stream == nil || !isPlainRead(r) || c.Subresource != "" {
		return false
	}
	var body any
	if c.Verb == "get" {
		object := stream.Get(c.Namespace, c.Name)
		if object == nil {
			return false
		}
		body = object.JSON
	} else {
		selector, err := labels.Parse(r.URL.Query().Get("labelSelector"))
		if err != nil {
			return false
		}
		objects, version, ok := stream.List(c.Namespace, selector)
		if !ok {
			return false
		}
		items := make([]json.RawMessage, len(objects))
		for i, object := range objects {
			items[i] = object.JSON
		}
		body = map[string]any{
			"apiVersion": c.resource.GroupVersion().String(), "kind": c.resource.Kind + "List",
			"metadata": map[string]string{"resourceVersion": version}, "items": items,
		}
	}
	w.Header().Set("X-Cache", "HIT")
	respond(w, http.StatusOK, body)
	return true
}

// isPlainRead excludes pages, field selectors, tables, past versions, and reads in another's name.
func isPlainRead(r *http.Request) bool {
	for name, values := range r.URL.Query() {
		if !slices.Contains([]string{"labelSelector", "pretty", "timeout"}, name) && values[0] != "" {
			return false
		}
	}
	accept := r.Header.Get("Accept")
	takesJSON := accept == "" || strings.Contains(accept, "application/json") || strings.Contains(accept, "*/*")
	return takesJSON && !strings.Contains(accept, "as=") && r.Header.Get("Impersonate-User") == ""
}
