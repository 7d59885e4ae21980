// Package naming holds the names, labels and hashes that OLM's clients rely on.
package naming

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"hash/fnv"
	"math/big"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// Hash is SHA-224 printed in base 62.
func Hash(data []byte) string {
	sum := sha256.Sum224(data)
	return new(big.Int).SetBytes(sum[:]).Text(62)
}

// HashJSON hashes a value's JSON and a newline, as OLM does for Deployments, webhooks and RBAC names.
func HashJSON(value any) string {
	return Hash(append(JSON(value), '\n'))
}

// JSON encodes a value whose type cannot fail to encode.
func JSON(value any) []byte {
	data, err := json.Marshal(value)
	if err != nil {
		panic(fmt.Sprintf("encoding %T: %v", value, err))
	}
	return data
}

// FNV is 64-bit FNV-1a in unpadded hex.
func FNV(text string) string {
	hash := fnv.New64a()
	hash.Write([]byte(text))
	return strconv.FormatUint(hash.Sum64(), 16)
}

// LabelValue fits an object's name into a label. Names that differ stay different.
func LabelValue(name string) string {
	return Fit(name, validation.LabelValueMaxLength)
}

// Fit leaves a name of at most limit bytes alone, and cuts a longer one to end in its hash.
func Fit(name string, limit int) string {
	if len(name) <= limit {
		return name
	}
	hash := FNV(name)
	return strings.TrimRight(name[:limit-len(hash)-1], ".-_") + "-" + hash
}

// Hashed joins a stem and a hash, cutting the stem when the two exceed 63 characters.
func Hashed(stem, hash string) string {
	if len(stem)+len(hash) > validation.DNS1123LabelMaxLength {
		stem = stem[:validation.DNS1123LabelMaxLength-len(hash)-1]
	}
	return stem + "-" + hash
}

// Abridge keeps the first few items of a list for a message, and counts the rest after a prefix such as "and ".
func Abridge(items []string, shown int, prefix string) []string {
	if len(items) <= shown {
		return items
	}
	return append(items[:shown:shown], prefix+strconv.Itoa(len(items)-shown)+" more")
}
