package catalog

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"

	"github.com/blang/semver/v4"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/registryapi"
)

// Limits on what a server may send.
const (
	maxRemoteBytes   = 4 << 30
	maxRemoteEntries = 1_000_000
)

// ErrTooLarge says that a server's catalog is past a limit.
var ErrTooLarge = fmt.Errorf("the catalog is over the limit of %d entries or %d GiB", maxRemoteEntries, maxRemoteBytes>>30)

// errRemoteInvalid stands for any fault of a package from a server. The server's own words must not reach a status.
var errRemoteInvalid = errors.New("the server's description of it is malformed, or a channel has no single head")

// FromRegistry reads a whole catalog from a server, or nothing.
func FromRegistry(ctx context.Context, server registryapi.RegistryClient) (*Index, error) {
	spool, err := newSpool()
	if err != nil {
		return nil, err
	}
	packages := map[string]*Package{}
	bundles, err := server.ListBundles(ctx, &registryapi.ListBundlesRequest{})
	if err != nil {
		return nil, err
	}
	err = receive(bundles, func(wire *registryapi.Bundle) error {
		if packages[wire.PackageName] == nil {
			packages[wire.PackageName] = &Package{Name: wire.PackageName, Bundles: map[string]*Bundle{}, spool: spool}
		}
		return packages[wire.PackageName].addWire(wire)
	})
	if err != nil {
		return nil, err
	}
	for _, pkg := range packages {
		if err := pkg.describeFrom(ctx, server); err != nil {
			return nil, err
		}
	}
	return newIndex(packages), nil
}

func receive(stream grpc.ServerStreamingClient[registryapi.Bundle], each func(*registryapi.Bundle) error) error {
	for count, size := 0, 0; count < maxRemoteEntries && size < maxRemoteBytes; count++ {
		wire, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = each(wire)
		}
		if err != nil {
			return err
		}
		size += proto.Size(wire)
	}
	return ErrTooLarge
}

func (p *Package) addWire(wire *registryapi.Bundle) error {
	if p.Bundles[wire.CsvName] == nil {
		b := &Bundle{Name: wire.CsvName, Image: wire.BundlePath, Deprecation: wire.GetDeprecation().GetMessage(), spool: p.spool}
		p.Bundles[b.Name] = b
		var err error
		if b.Traits, err = bundle.Describe(wireProperties(wire)); err != nil {
			p.reject("%w", errRemoteInvalid)
		}
		objects := wire.Object
		if len(objects) == 0 && wire.CsvJson != "" {
			objects = []string{wire.CsvJson}
		}
		for _, object := range objects {
			if err := b.addObject([]byte(object)); err != nil {
				return err
			}
		}
	}
	channel := p.Channel(wire.ChannelName)
	if channel == nil {
		channel = &Channel{Name: wire.ChannelName}
		p.Channels = append(p.Channels, channel)
	}
	channel.Entries = append(channel.Entries, &Entry{
		Name: wire.CsvName, Replaces: wire.Replaces, Skips: wire.Skips, SkipRange: wire.SkipRange, Bundle: p.Bundles[wire.CsvName], Channel: channel,
	})
	return nil
}

// wireProperties also derives what servers from before properties leave out.
func wireProperties(wire *registryapi.Bundle) []bundle.Property {
	var properties []bundle.Property
	add := func(property bundle.Property) {
		if !slices.ContainsFunc(properties, func(p bundle.Property) bool { return p.Type == property.Type && equalJSON(p.Value, property.Value) }) {
			properties = append(properties, property)
		}
	}
	apis := func(kind string, listed []*registryapi.GroupVersionKind) {
		for _, api := range listed {
			add(bundle.NewProperty(kind, bundle.API{Group: api.Group, Version: api.Version, Kind: api.Kind}))
		}
	}
	for _, property := range wire.Properties {
		if property.Type != bundle.TypeObject && property.Type != bundle.TypeCSVMetadata && json.Valid([]byte(property.Value)) {
			properties = append(properties, bundle.Property{Type: property.Type, Value: []byte(property.Value)})
		}
	}
	if len(wire.Properties) == 0 {
		apis(bundle.TypeAPI, wire.ProvidedApis)
	}
	if !slices.ContainsFunc(properties, func(p bundle.Property) bool { return p.Type == bundle.TypePackage }) {
		version, _ := semver.ParseTolerant(wire.Version)
		add(bundle.NewProperty(bundle.TypePackage, bundle.PackageValue{PackageName: wire.PackageName, Version: version.String()}))
	}
	if len(wire.Dependencies) == 0 {
		apis(bundle.TypeAPIRequired, wire.RequiredApis)
	}
	for _, dependency := range wire.Dependencies {
		stated := bundle.Property{Type: dependency.Type, Value: []byte(dependency.Value)}
		if dependency.Type == bundle.TypeLabel {
			stated.Type = bundle.TypeLabelRequired
		}
		if required, err := bundle.Required(stated); err == nil && bundle.IsRequirement(required) && json.Valid(required.Value) {
			add(required)
		}
	}
	return properties
}

func equalJSON(a, b []byte) bool {
	var first, second any
	return json.Unmarshal(a, &first) == nil && json.Unmarshal(b, &second) == nil && reflect.DeepEqual(first, second)
}

// describeFrom asks for what the list of bundles lacks: the default channel, and the heads' display CSVs.
func (p *Package) describeFrom(ctx context.Context, server registryapi.RegistryClient) error {
	described, err := server.GetPackage(ctx, &registryapi.GetPackageRequest{Name: p.Name})
	if err != nil {
		return err
	}
	p.DefaultChannel, p.Deprecation = described.DefaultChannelName, described.GetDeprecation().GetMessage()
	for _, listed := range described.Channels {
		if channel := p.Channel(listed.Name); channel != nil {
			channel.Deprecation = listed.GetDeprecation().GetMessage()
		}
	}
	for _, channel := range p.Channels {
		// Unlike a file, a server may list entries from which no upgrade leads to the head.
		if err := channel.order(); err != nil && !errors.Is(err, errStranded) {
			p.reject("%w", errRemoteInvalid)
			continue
		}
		head := channel.Order[0].Bundle
		if head.csv.length > 0 {
			continue
		}
		wire, err := server.GetBundleForChannel(ctx, &registryapi.GetBundleInChannelRequest{PkgName: p.Name, ChannelName: channel.Name})
		if status.Code(err) == codes.Unknown {
			continue
		}
		if err == nil {
			head.csv, err = p.spool.write([]byte(wire.CsvJson))
		}
		if err != nil {
			return err
		}
	}
	return nil
}
