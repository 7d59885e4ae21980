package catalog

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	fastjson "github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/google/go-containerregistry/pkg/name"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/naming"
)

// Schemas of a file-based catalog.
const (
	SchemaPackage      = "olm.package"
	SchemaChannel      = "olm.channel"
	SchemaBundle       = "olm.bundle"
	SchemaDeprecations = "olm.deprecations"
)

// declaration is what one document adds to one package.
type declaration struct {
	pkg   string
	place manifest.Place
	addTo addition
}

type addition func(d *draft, at manifest.Place)

// document is the union of the known schemas. Fields stay raw so that one pass reads any schema.
type document struct {
	Schema         string         `json:"schema"`
	Package        string         `json:"package"`
	Name           string         `json:"name"`
	DefaultChannel jsontext.Value `json:"defaultChannel"`
	Description    jsontext.Value `json:"description"`
	Icon           jsontext.Value `json:"icon"`
	Entries        jsontext.Value `json:"entries"`
	Image          jsontext.Value `json:"image"`
	Properties     jsontext.Value `json:"properties"`
	RelatedImages  jsontext.Value `json:"relatedImages"`
}

// decode reads JSON whose keys match in any case. manifest.Documents has dealt with repeated keys.
func decode(data []byte, into any) error {
	if len(data) == 0 {
		return nil
	}
	return fastjson.Unmarshal(data, into, fastjson.MatchCaseInsensitiveNames(true), jsontext.AllowInvalidUTF8(true))
}

func declare(data []byte, spool *spool) (declaration, error) {
	var doc document
	if err := decode(data, &doc); err != nil {
		return declaration{}, err
	}
	declared := declaration{pkg: doc.Package}
	var err error
	switch doc.Schema {
	case "":
		return declared, errors.New("an object has no schema")
	case SchemaPackage:
		declared.pkg = doc.Name
		declared.addTo, err = declarePackage(doc, spool)
	case SchemaChannel:
		channel := &Channel{Name: doc.Name}
		err = decode(doc.Entries, &channel.Entries)
		declared.addTo = func(d *draft, at manifest.Place) { d.Channels, d.channelAt[channel] = append(d.Channels, channel), at }
	case SchemaBundle:
		declared.addTo, err = declareBundle(doc, spool)
	case SchemaDeprecations:
		var entries []deprecation
		err = decode(doc.Entries, &entries)
		declared.addTo = func(d *draft, at manifest.Place) { d.deprecations = append(d.deprecations, deprecations{at, entries}) }
	}
	if errors.Is(err, errSpool) {
		return declared, err
	}
	if err != nil {
		schema, name := doc.Schema, doc.Name
		declared.addTo = func(d *draft, at manifest.Place) {
			d.fault(at, "name", "%s %q: %w", schema, name, err)
			d.malformed[[2]string{schema, name}] = true
		}
	}
	return declared, nil
}

func declarePackage(doc document, spool *spool) (addition, error) {
	var defaultChannel string
	var about About
	if err := errors.Join(decode(doc.DefaultChannel, &defaultChannel), decode(doc.Description, &about.Description)); err != nil {
		return nil, err
	}
	_ = decode(doc.Icon, &about.Icon) // A bad icon makes no package invalid.
	stored, err := spool.write(naming.JSON(about))
	return func(d *draft, at manifest.Place) {
		d.declared++
		d.DefaultChannel, d.about, d.at = defaultChannel, stored, at
	}, err
}

func declareBundle(doc document, spool *spool) (addition, error) {
	b := &Bundle{Name: doc.Name, spool: spool}
	var properties []struct {
		Type  string         `json:"type"`
		Value jsontext.Value `json:"value"`
	}
	var related []struct {
		Image string `json:"image"`
	}
	err := errors.Join(decode(doc.Image, &b.Image), decode(doc.Properties, &properties), decode(doc.RelatedImages, &related))
	if err != nil {
		return nil, err
	}
	images := []string{b.Image}
	for _, item := range related {
		images = append(images, item.Image)
	}
	for _, image := range images {
		if _, err := name.ParseReference(image); image != "" && err != nil {
			return nil, fmt.Errorf("%q is no image reference", image)
		}
	}
	if b.relatedImages, err = spool.write(doc.RelatedImages); err != nil {
		return nil, err
	}
	var kept []bundle.Property
	for _, property := range properties {
		switch property.Type {
		case bundle.TypeObject:
			err = b.embed(property.Value)
		case bundle.TypeCSVMetadata:
			err = b.setMetadata(property.Value)
		default:
			if len(property.Value) == 0 {
				property.Value = jsontext.Value("null")
			}
			err = property.Value.Compact(jsontext.AllowInvalidUTF8(true))
			kept = append(kept, bundle.Property{Type: property.Type, Value: json.RawMessage(bytes.Clone(property.Value))})
		}
		if err != nil {
			return nil, fmt.Errorf("property %s: %w", property.Type, err)
		}
	}
	if b.Traits, err = bundle.Describe(kept); err != nil {
		return nil, err
	}
	return func(d *draft, at manifest.Place) {
		if d.Bundles[b.Name] != nil {
			d.fault(at, "name", "bundle %q is declared twice", b.Name)
		}
		d.Bundles[b.Name], d.report.Places[b] = b, at
	}, nil
}

type kubeVersioned struct {
	MinKubeVersion string `json:"minKubeVersion"`
}

func (b *Bundle) setMetadata(value []byte) (err error) {
	if b.csvMetadata.length > 0 {
		return errors.New("it is given twice")
	}
	var metadata kubeVersioned
	if err := decode(value, &metadata); err != nil {
		return err
	}
	b.MinKubeVersion = metadata.MinKubeVersion
	b.csvMetadata, err = b.spool.write(value)
	return err
}

func (b *Bundle) embed(value []byte) error {
	var embedded struct {
		Data []byte `json:"data"`
	}
	if err := decode(value, &embedded); err != nil {
		return err
	}
	for object, err := range manifest.Documents(bytes.NewReader(embedded.Data)) {
		if err != nil {
			return err
		}
		if err := b.addObject(object); err != nil {
			return err
		}
	}
	return nil
}

func (b *Bundle) addObject(object []byte) error {
	stored, err := b.spool.write(object)
	if err != nil {
		return err
	}
	var head struct {
		Kind string        `json:"kind"`
		Spec kubeVersioned `json:"spec"`
	}
	if decode(object, &head) == nil && head.Kind == naming.CSVKind {
		b.MinKubeVersion, b.csv = head.Spec.MinKubeVersion, stored
	}
	b.objects = append(b.objects, stored)
	return nil
}
