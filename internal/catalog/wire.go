package catalog

import (
	"encoding/json"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/registryapi"
)

// WireDeprecation is nil for an empty message.
func WireDeprecation(message string) *registryapi.Deprecation {
	if message == "" {
		return nil
	}
	return &registryapi.Deprecation{Message: message}
}

// Wire is an entry as the registry protocol has it, without its manifests.
func (e *Entry) Wire() (*registryapi.Bundle, error) {
	b := e.Bundle
	wire := &registryapi.Bundle{
		CsvName: e.Name, PackageName: b.Package, ChannelName: e.Channel.Name, BundlePath: b.Image, Version: b.Version.String(),
		SkipRange: e.SkipRange, Replaces: e.Replaces, Skips: e.Skips, Deprecation: WireDeprecation(b.Deprecation),
	}
	for _, api := range b.APIs {
		wire.ProvidedApis = append(wire.ProvidedApis, &registryapi.GroupVersionKind{Group: api.Group, Version: api.Version, Kind: api.Kind})
	}
	for _, property := range b.Properties {
		wire.Properties = append(wire.Properties, &registryapi.Property{Type: property.Type, Value: string(property.Value)})
		switch property.Type {
		case bundle.TypeAPIRequired:
			var api bundle.API
			if err := json.Unmarshal(property.Value, &api); err != nil {
				return nil, err
			}
			wire.RequiredApis = append(wire.RequiredApis, &registryapi.GroupVersionKind{Group: api.Group, Version: api.Version, Kind: api.Kind})
			wire.Dependencies = append(wire.Dependencies, &registryapi.Dependency{Type: bundle.TypeAPI, Value: string(property.Value)})
		case bundle.TypePackageRequired:
			var value bundle.PackageValue
			if err := json.Unmarshal(property.Value, &value); err != nil {
				return nil, err
			}
			restated := naming.JSON(bundle.PackageValue{PackageName: value.PackageName, Version: value.VersionRange})
			wire.Dependencies = append(wire.Dependencies, &registryapi.Dependency{Type: bundle.TypePackage, Value: string(restated)})
		}
	}
	return wire, nil
}

// AddManifests fills in a bundle's display CSV and its objects.
func (p *Package) AddManifests(wire *registryapi.Bundle) error {
	b := p.Bundles[wire.CsvName]
	for _, stored := range b.objects {
		object, err := b.spool.read(stored)
		if err != nil {
			return err
		}
		wire.Object = append(wire.Object, strings.ToValidUTF8(string(object), "\uFFFD"))
	}
	if b.csv.length > 0 {
		csv, err := b.spool.read(b.csv)
		wire.CsvJson = strings.ToValidUTF8(string(csv), "\uFFFD")
		return err
	}
	csv, err := p.Display(b)
	if err != nil || csv == nil {
		return err
	}
	csv.APIVersion, csv.Kind = v1alpha1.ClusterServiceVersionAPIVersion, naming.CSVKind
	csv.Spec.InstallStrategy.StrategyName = v1alpha1.InstallStrategyNameDeployment
	if wire.CsvJson = string(naming.JSON(csv)); len(wire.Object) == 0 {
		wire.Object = []string{wire.CsvJson}
	}
	return nil
}
