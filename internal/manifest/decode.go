package manifest

import (
	"fmt"
	"regexp"

	fastjson "github.com/go-json-experiment/json"
	jsonv1 "github.com/go-json-experiment/json/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// Kubernetes' library works a quantity out in full, which for 1e-999999999 is a billion digits.
const maxQuantityLength = 100

var longExponent = regexp.MustCompile(`[eE][+-]?0*[1-9][0-9]{3}`)

var boundedQuantities = fastjson.WithUnmarshalers(fastjson.UnmarshalFunc(func(text []byte, quantity *resource.Quantity) error {
	if len(text) > maxQuantityLength || longExponent.Match(text) {
		return fmt.Errorf("the quantity %.24s is over the limit of %d characters, or of three digits in its exponent", text, maxQuantityLength)
	}
	return quantity.UnmarshalJSON(text)
}))

// Decode is json.Unmarshal for types that hold quantities, when the text is not Davit's own.
func Decode(data []byte, into any) error {
	return fastjson.Unmarshal(data, into, jsonv1.DefaultOptionsV1(), boundedQuantities)
}
