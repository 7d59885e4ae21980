// Package bundle reads operator bundles of the registry+v1 format.
package bundle

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"

	jsonv1 "github.com/go-json-experiment/json/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
func Read(files fs.FS) (*Bundle, error) { return Inspect(files).result() }

// FromDocuments builds a bundle from JSON documents, skipping those that are no Kubernetes object.
func FromDocuments(documents [][]byte) (*Bundle, error) {
	report := &Report{Places: map[metav1.Object]manifest.Place{}}
	for _, document := range documents {
		report.add(document, manifest.Place{})
	}
	report.finish(manifest.Place{})
	return report.result()
}

// Report is as much of a bundle as could be read, with everything that keeps the rest from being read.
type Report struct {
	Bundle
	Faults []manifest.Fault
	// Places says where the CSV and each of the objects is.
	Places map[metav1.Object]manifest.Place
}

// Inspect is Read for someone who wants every fault.
func Inspect(files fs.FS) *Report {
	report := &Report{Places: map[metav1.Object]manifest.Place{}}
	metadata := readMetadata(files)
	report.Faults = metadata.faults
	dir := cmp.Or(strings.Trim(path.Clean("/"+metadata.annotation(ManifestsKey)), "/"), "manifests")
	entries, err := fs.ReadDir(files, dir)
	if err != nil {
		report.fault(manifest.Place{}, "", "the bundle has no %s directory", dir)
		return report
	}
	for _, entry := range entries {
		if entry.IsDir() {
			continue
		}
		documents, faults := readDocuments(files, path.Join(dir, entry.Name()))
		// A README need not parse, but skipping a broken manifest would install half an operator.
		if ext := path.Ext(entry.Name()); len(faults) > 0 && ext != ".yaml" && ext != ".yml" && ext != ".json" {
			continue
		}
		report.Faults = append(report.Faults, faults...)
		for _, document := range documents {
			report.add(document.json, document.at)
		}
	}
	report.finish(manifest.Place{File: dir})
	return report
}

func (r *Report) fault(at manifest.Place, field, format string, args ...any) {
	r.Faults = append(r.Faults, at.Faultf(field, format, args...))
}

func (r *Report) add(document []byte, at manifest.Place) {
	object := &unstructured.Unstructured{}
	if k8sjson.Unmarshal(document, &object.Object) != nil {
		return
	}
	_, installs, _ := unstructured.NestedFieldNoCopy(object.Object, "spec", "install")
	switch kind := object.GetKind(); {
	case kind == "" && installs:
		r.fault(at, "kind", "%w: %s is missing Kind", ErrIncompleteCSV, object.GetName())
	case kind == "":
	case kind != naming.CSVKind:
		if object.GetAPIVersion() == "" {
			object.SetAPIVersion(impliedVersions[kind])
		}
		if object.GetAPIVersion() == "" || object.GetName() == "" {
			r.fault(at, "kind", "the bundle's %s %q needs both apiVersion and metadata.name", kind, object.GetName())
			return
		}
		r.Objects, r.Places[object] = append(r.Objects, object), at
	case object.GetAPIVersion() == "":
		r.fault(at, "kind", "%w: %s is missing APIVersion", ErrIncompleteCSV, object.GetName())
	case r.CSV != nil:
		r.fault(at, "kind", "the bundle has two ClusterServiceVersions, %s and %s", r.CSV.Name, object.GetName())
	default:
		csv := &v1alpha1.ClusterServiceVersion{}
		if err := manifest.Decode(document, csv); err != nil {
			field := "kind"
			if mistyped, is := errors.AsType[*jsonv1.UnmarshalTypeError](err); is {
				field = mistyped.Field
			}
			r.fault(at, field, "ClusterServiceVersion %s is malformed: %w", object.GetName(), err)
			return
		}
		r.CSV, r.Places[csv] = csv, at
	}
}

func (r *Report) finish(dir manifest.Place) {
	if r.CSV == nil && len(r.Faults) == 0 {
		r.fault(dir, "", "the bundle has no ClusterServiceVersion")
	}
}

func (r *Report) result() (*Bundle, error) {
	if err := first(r.Faults); err != nil {
		return nil, err
	}
	return &Bundle{CSV: r.CSV, Objects: r.Objects}, nil
}

func first(faults []manifest.Fault) error {
	switch {
	case len(faults) == 0:
		return nil
	case faults[0].File == "":
		return faults[0].Err
	}
	return fmt.Errorf("%s: %w", faults[0].File, faults[0].Err)
}

// metadata is the union of the files in a bundle's metadata directory.
type metadata struct {
	// Values are not all strings: published files hold unquoted channel numbers.
	Annotations  map[string]any `json:"annotations"`
	Dependencies []Property     `json:"dependencies"`
	Properties   []Property     `json:"properties"`

	dir    string
	faults []manifest.Fault
}

func (m metadata) annotation(key string) string {
	value, _ := m.Annotations[key].(string)
	return value
}

// readMetadata reads annotations.yaml, and those of the named files beside it that exist.
func readMetadata(files fs.FS, beside ...string) metadata {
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
	all := metadata{dir: dir}
	for _, name := range append(beside, annotations) {
		documents, faults := readDocuments(files, path.Join(dir, name))
		if len(faults) > 0 && !errors.Is(faults[0].Err, fs.ErrNotExist) {
			all.faults = append(all.faults, faults...)
		}
		for _, document := range documents {
			if err := json.Unmarshal(document.json, &all); err != nil {
				all.faults = append(all.faults, manifest.Fault{Place: document.at, Err: err})
			}
		}
	}
	return all
}

type document struct {
	json []byte
	at   manifest.Place
}

func readDocuments(files fs.FS, name string) (documents []document, faults []manifest.Fault) {
	file, err := files.Open(name)
	if err != nil {
		return nil, []manifest.Fault{{Place: manifest.Place{File: name}, Err: err}}
	}
	defer file.Close()
	for found, err := range manifest.Located(file) {
		if at := (manifest.Place{File: name, Line: found.Line}); err != nil {
			faults = append(faults, manifest.Fault{Place: at, Err: err})
		} else {
			documents = append(documents, document{bytes.Clone(found.JSON), at})
		}
	}
	return documents, faults
}
