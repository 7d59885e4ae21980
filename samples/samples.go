// Package samples holds the bundles of the sample operators.
package samples

import "embed"

// Bundles has a directory bundles/PACKAGE/VERSION for each.
//
//go:embed bundles
var Bundles embed.FS

// OperatorImage is the image that the bundles name.
const OperatorImage = "registry.example/samples/operator:1"
