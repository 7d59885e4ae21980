// Package bundle reads operator bundles of the registry+v1 format.
package bundle

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	k8sjson "k8s.io/apimachinery/pkg/util/json"

	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/naming"
)

// CRDKind is the kind of a CustomResourceDefinition.
const CRDKind = "CustomResourceDefinition"

// Keys of metadata/annotations.yaml.
const (
	ManifestsKey = "operators.operatorframework.io.bundle.manifests.v1"
	PackageKey   = "operators.operatorframework.io.bundle.package.v1"
)

// ErrIncompleteCSV marks a bundle whose CSV lacks apiVersion or kind.
var ErrIncompleteCSV = errors.New("the bundle's ClusterServiceVersion is incomplete")

// impliedVersions are for the kinds that OLM reads by kind alone, so that published bundles leave apiVersion out.
var impliedVersions = map[string]string{
	"ConfigMap": "v1", "Secret": "v1", "Service": "v1", "ServiceAccount": "v1",
	"Role": rbacVersion, "RoleBinding": rbacVersion, "ClusterRole": rbacVersion, "ClusterRoleBinding": rbacVersion,
}

const rbacVersion = "rbac.authorization.k8s.io/v1"

// Bundle is one version of an operator. It is shared, so never changed.
type Bundle struct {
	CSV *v1alpha1.ClusterServiceVersion
	// Objects are the other manifests, in the order of their files.
	Objects []*unstructured.Unstructured
	// Image is the reference, by digest, of the image that held the bundle, if one did.
	Image string
}

// Read parses the files of a bundle image.
func Read(files fs.FS) (*Bundle, error) {
	metadata, err := readMetadata(files)
	if err != nil {
		return nil, err
	}
	dir := "manifests"
	if named := strings.Trim(path.Clean("/"+metadata.annotation(ManifestsKey)), "/"); named != "" {
		dir = named
	}
	entries, err := fs.ReadDir(files, dir)
	if err != nil {
		return nil, fmt.Errorf("the bundle has no %s directory", dir)
	}
	var documents [][]byte
	for _, entry := range entries {
		if entry.IsDir() {
			continue
		}
		name := path.Join(dir, entry.Name())
		found, err := readDocuments(files, name)
		// A README need not parse, but skipping a broken manifest would install half an operator.
		if ext := path.Ext(name); err != nil && (ext == ".yaml" || ext == ".yml" || ext == ".json") {
			return nil, err
		}
		documents = append(documents, found...)
	}
	return FromDocuments(documents)
}

// FromDocuments builds a bundle from JSON documents, skipping those that are no Kubernetes object.
func FromDocuments(documents [][]byte) (*Bundle, error) {
	bundle := &Bundle{}
	for _, document := range documents {
		object := &unstructured.Unstructured{}
		if k8sjson.Unmarshal(document, &object.Object) != nil {
			continue
		}
		_, installs, _ := unstructured.NestedFieldNoCopy(object.Object, "spec", "install")
		switch kind := object.GetKind(); {
		case kind == "" && installs:
			return nil, fmt.Errorf("%w: %s is missing Kind", ErrIncompleteCSV, object.GetName())
		case kind == "":
		case kind != naming.CSVKind:
			if object.GetAPIVersion() == "" {
				object.SetAPIVersion(impliedVersions[kind])
			}
			if object.GetAPIVersion() == "" || object.GetName() == "" {
				return nil, fmt.Errorf("the bundle's %s %q needs both apiVersion and metadata.name", kind, object.GetName())
			}
			bundle.Objects = append(bundle.Objects, object)
		case object.GetAPIVersion() == "":
			return nil, fmt.Errorf("%w: %s is missing APIVersion", ErrIncompleteCSV, object.GetName())
		case bundle.CSV != nil:
			return nil, fmt.Errorf("the bundle has two ClusterServiceVersions, %s and %s", bundle.CSV.Name, object.GetName())
		default:
			if err := json.Unmarshal(document, &bundle.CSV); err != nil {
				return nil, fmt.Errorf("ClusterServiceVersion %s is malformed: %w", object.GetName(), err)
			}
		}
	}
	if bundle.CSV == nil {
		return nil, errors.New("the bundle has no ClusterServiceVersion")
	}
	return bundle, nil
}

// metadata is the union of the files in a bundle's metadata directory.
type metadata struct {
	// Values are not all strings: published files hold unquoted channel numbers.
	Annotations  map[string]any `json:"annotations"`
	Dependencies []Property     `json:"dependencies"`
	Properties   []Property     `json:"properties"`
}

func (m metadata) annotation(key string) string {
	value, _ := m.Annotations[key].(string)
	return value
}

// readMetadata reads annotations.yaml, and those of the named files beside it that exist.
func readMetadata(files fs.FS, beside ...string) (metadata, error) {
	const annotations = "annotations.yaml"
	dir := "metadata"
	if _, err := fs.Stat(files, path.Join(dir, annotations)); err != nil {
		_ = fs.WalkDir(files, ".", func(name string, _ fs.DirEntry, _ error) error {
			if path.Base(name) != annotations {
				return nil
			}
			dir = path.Dir(name)
			return fs.SkipAll
		})
	}
	var all metadata
	for _, name := range append(beside, annotations) {
		documents, err := readDocuments(files, path.Join(dir, name))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return all, err
		}
		for _, document := range documents {
			if err := json.Unmarshal(document, &all); err != nil {
				return all, fmt.Errorf("%s: %w", path.Join(dir, name), err)
			}
		}
	}
	return all, nil
}

func readDocuments(files fs.FS, name string) ([][]byte, error) {
	file, err := files.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	documents, err := manifest.All(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return documents, nil
}
