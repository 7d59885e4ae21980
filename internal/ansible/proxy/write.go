package proxy

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"mime"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	kubejson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/yaml"

	"davit.dev/davit/internal/ansible/owner"
)

// maxBodySize is the API server's own limit.
const maxBodySize = 3 << 20

// write forwards a request that may change objects, and tells the cache before the caller can learn the outcome.
func (p *proxy) write(w http.ResponseWriter, r *http.Request, c *call) {
	wrote := func(version string) { p.Cache.Wrote(c.resource.GroupResource(), c.Namespace, version) }
	server := p.server
	server.ErrorHandler = func(w http.ResponseWriter, r *http.Request, err error) {
		wrote("")
		p.server.ErrorHandler(w, r, err)
	}
	server.ModifyResponse = func(response *http.Response) error {
		// A conflict shows that the caller has read something old. Other refusals change nothing.
		if response.StatusCode/100 == 4 && response.StatusCode != http.StatusConflict {
			return nil
		}
		body, err := io.ReadAll(response.Body)
		if err := errors.Join(err, response.Body.Close()); err != nil {
			return err
		}
		response.Body = io.NopCloser(bytes.NewReader(body))
		var written metav1.PartialObjectMetadata
		// A deletion may answer with the object as it was before.
		if r.Method == http.MethodDelete || json.Unmarshal(body, &written) != nil {
			written.ResourceVersion = ""
		}
		wrote(written.ResourceVersion)
		return nil
	}
	server.ServeHTTP(w, r)
}

// addOwner rewrites the body of a request that makes an object, or that would strip one of its owners.
func (p *proxy) addOwner(r *http.Request, c *call) error {
	mediaType, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	applies := c.Verb == "patch" && mediaType == string(types.ApplyYAMLPatchType)
	if !p.InjectOwner || c.owner == nil || c.Subresource != "" || c.Verb != "create" && c.Verb != "update" && !applies {
		return nil
	}
	body, err := io.ReadAll(http.MaxBytesReader(nil, r.Body, maxBodySize))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return apierrors.NewRequestEntityTooLargeError("the limit is 3 MiB")
	}
	if err != nil {
		return err
	}
	object, err := decode(body, mediaType)
	if err != nil {
		return apierrors.NewBadRequest("cannot add the owner: " + err.Error())
	}
	if err := p.mark(r, c, object); err != nil {
		return err
	}
	if body, err = json.Marshal(object.Object); err != nil {
		return err
	}
	if !applies {
		r.Header.Set("Content-Type", runtime.ContentTypeJSON)
	}
	r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
	return nil
}

// mark never adopts an object that is already there, which would delete it with the owner.
func (p *proxy) mark(r *http.Request, c *call, object *unstructured.Unstructured) error {
	if c.Verb == "create" {
		c.owner.Claim(object, c.Namespace)
		return nil
	}
	if c.Verb == "update" && object.GetUID() != "" { // The caller has read the object, so what it left out is meant to go.
		return nil
	}
	existing, err := p.Cache.Client.Resource(c.resource.GroupVersionResource).Namespace(c.Namespace).Get(r.Context(), c.Name, metav1.GetOptions{})
	switch {
	case err == nil:
		owner.Keep(existing, object, p.ownerKinds)
	case apierrors.IsNotFound(err):
		c.owner.Claim(object, c.Namespace)
	case !apierrors.IsForbidden(err):
		return err
	}
	return nil
}

func decode(body []byte, mediaType string) (*unstructured.Unstructured, error) {
	object := &unstructured.Unstructured{}
	if mediaType == runtime.ContentTypeProtobuf { // As "kubectl create secret" sends it.
		typed, _, err := scheme.Codecs.UniversalDeserializer().Decode(body, nil, nil)
		if err == nil {
			object.Object, err = runtime.DefaultUnstructuredConverter.ToUnstructured(typed)
		}
		return object, err
	}
	if !json.Valid(body) {
		var err error
		if body, err = yaml.YAMLToJSON(body); err != nil {
			return nil, err
		}
	}
	if err := kubejson.Unmarshal(body, &object.Object); err != nil {
		return nil, err
	}
	// Marking would silently drop owner references and annotations that it cannot read.
	return object, json.Unmarshal(body, &struct {
		Metadata struct {
			Annotations     map[string]string
			OwnerReferences []metav1.OwnerReference
		}
	}{})
}
