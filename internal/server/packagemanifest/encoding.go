package packagemanifest

import (
	"io"
	"net/http"

	fastjson "github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	jsonv1 "github.com/go-json-experiment/json/v1"
	"github.com/klauspost/compress/gzhttp"
	"github.com/klauspost/compress/gzip"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
)

// codecFactory offers no protobuf, which these types lack and some clients prefer.
type codecFactory struct{ serializer.CodecFactory }

func (f codecFactory) SupportedMediaTypes() (supported []runtime.SerializerInfo) {
	for _, info := range f.CodecFactory.SupportedMediaTypes() {
		if info.MediaType == runtime.ContentTypeJSON {
			info.Serializer = quickJSON{info.Serializer}
		}
		if info.MediaType != runtime.ContentTypeProtobuf {
			supported = append(supported, info)
		}
	}
	return supported
}

// quickJSON copies the channels, which are JSON already and most of a list, several times as fast as encoding/json checks them.
type quickJSON struct{ runtime.Serializer }

func (quickJSON) Encode(object runtime.Object, out io.Writer) error {
	return fastjson.MarshalWrite(out, object, jsonv1.DefaultOptionsV1(), jsontext.EscapeForHTML(false), jsontext.EscapeForJS(false))
}

// compressed takes the place of the handlers' own gzip, which would be half of a list's time.
func compressed(next http.Handler) http.Handler {
	compress, _ := gzhttp.NewWrapper(gzhttp.CompressionLevel(gzip.BestSpeed)) // It fails only for a level that does not exist.
	return compress(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		request.Header.Del("Accept-Encoding")
		next.ServeHTTP(w, request)
	}))
}
