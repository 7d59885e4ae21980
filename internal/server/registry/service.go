// Package registry serves each catalog over the registry gRPC protocol.
package registry

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/catalog"
	api "davit.dev/davit/internal/registryapi"
)

// NewServer serves whatever index is current at each request. While there is none, requests are Unavailable.
func NewServer(current func() *catalog.Index, options ...grpc.ServerOption) *grpc.Server {
	server := grpc.NewServer(options...)
	api.RegisterRegistryServer(server, service{current: current})
	grpc_health_v1.RegisterHealthServer(server, health{current: current})
	reflection.Register(server)
	return server
}

type health struct {
	grpc_health_v1.UnimplementedHealthServer
	current func() *catalog.Index
}

func (h health) Check(context.Context, *grpc_health_v1.HealthCheckRequest) (*grpc_health_v1.HealthCheckResponse, error) {
	if h.current() == nil {
		return &grpc_health_v1.HealthCheckResponse{Status: grpc_health_v1.HealthCheckResponse_NOT_SERVING}, nil
	}
	return &grpc_health_v1.HealthCheckResponse{Status: grpc_health_v1.HealthCheckResponse_SERVING}, nil
}

// service answers a request that matches nothing with a plain error, which has the code Unknown that clients expect.
type service struct {
	api.UnimplementedRegistryServer
	current func() *catalog.Index
}

var errUnread = status.Error(codes.Unavailable, "the catalog has not been read")

// packages lists the valid ones of those that choose picks.
func (s service) packages(choose func(*catalog.Index) []*catalog.Package) ([]*catalog.Package, error) {
	index := s.current()
	if index == nil {
		return nil, errUnread
	}
	return slices.DeleteFunc(slices.Clone(choose(index)), func(pkg *catalog.Package) bool { return pkg == nil || pkg.Err != nil }), nil
}

func all(index *catalog.Index) []*catalog.Package { return index.Packages }

func (s service) pkg(name string) (*catalog.Package, error) {
	found, err := s.packages(func(index *catalog.Index) []*catalog.Package { return []*catalog.Package{index.Package(name)} })
	if err != nil {
		return nil, err
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("package %q not found", name)
	}
	return found[0], nil
}

func (s service) ListPackages(_ *api.ListPackageRequest, stream grpc.ServerStreamingServer[api.PackageName]) error {
	packages, err := s.packages(all)
	for _, pkg := range packages {
		if err := stream.Send(&api.PackageName{Name: pkg.Name}); err != nil {
			return err
		}
	}
	return err
}

func (s service) GetPackage(_ context.Context, request *api.GetPackageRequest) (*api.Package, error) {
	pkg, err := s.pkg(request.Name)
	if err != nil {
		return nil, err
	}
	answer := &api.Package{Name: pkg.Name, DefaultChannelName: pkg.DefaultChannel, Deprecation: catalog.WireDeprecation(pkg.Deprecation)}
	for _, channel := range pkg.Channels {
		answer.Channels = append(answer.Channels, &api.Channel{Name: channel.Name, CsvName: channel.Order[0].Name, Deprecation: catalog.WireDeprecation(channel.Deprecation)})
	}
	return answer, nil
}

func (s service) ListBundles(_ *api.ListBundlesRequest, stream grpc.ServerStreamingServer[api.Bundle]) error {
	packages, err := s.packages(all)
	if err != nil {
		return err
	}
	return eachEntry(packages, func(pkg *catalog.Package, entry *catalog.Entry) error {
		wire, err := entry.Wire()
		if err == nil && wire.BundlePath == "" {
			err = pkg.AddManifests(wire)
		}
		if err != nil {
			return err
		}
		return stream.Send(wire)
	})
}

func eachEntry(packages []*catalog.Package, visit func(*catalog.Package, *catalog.Entry) error) error {
	for _, pkg := range packages {
		for _, channel := range pkg.Channels {
			for _, entry := range channel.Entries {
				if err := visit(pkg, entry); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// one answers with the first entry of a channel that matches, with its manifests and without its edges.
func (s service) one(pkgName, channelName string, matches func(*catalog.Entry) bool) (*api.Bundle, error) {
	pkg, err := s.pkg(pkgName)
	if err != nil {
		return nil, err
	}
	channel := pkg.Channel(channelName)
	if channel == nil {
		return nil, fmt.Errorf("package %q, channel %q not found", pkgName, channelName)
	}
	entries := slices.Concat(channel.Order, channel.Entries)
	at := slices.IndexFunc(entries, matches)
	if at < 0 {
		return nil, fmt.Errorf("no such entry in package %q, channel %q", pkgName, channelName)
	}
	wire, err := entries[at].Wire()
	if err != nil {
		return nil, err
	}
	wire.Replaces, wire.Skips = "", nil
	return wire, pkg.AddManifests(wire)
}

func isHead(entry *catalog.Entry) bool { return entry == entry.Channel.Order[0] }

func (s service) GetBundle(_ context.Context, request *api.GetBundleRequest) (*api.Bundle, error) {
	return s.one(request.PkgName, request.ChannelName, func(entry *catalog.Entry) bool { return entry.Name == request.CsvName })
}

func (s service) GetBundleForChannel(_ context.Context, request *api.GetBundleInChannelRequest) (*api.Bundle, error) {
	return s.one(request.PkgName, request.ChannelName, isHead)
}

func (s service) GetBundleThatReplaces(_ context.Context, request *api.GetReplacementRequest) (*api.Bundle, error) {
	return s.one(request.PkgName, request.ChannelName, func(entry *catalog.Entry) bool {
		return entry.Replaces == request.CsvName || slices.Contains(entry.Skips, request.CsvName)
	})
}

// rows sends one row for each name that replaced returns.
func (s service) rows(stream grpc.ServerStreamingServer[api.ChannelEntry], choose func(*catalog.Index) []*catalog.Package, replaced func(*catalog.Entry) []string) error {
	packages, err := s.packages(choose)
	if err != nil {
		return err
	}
	sent := false
	err = eachEntry(packages, func(pkg *catalog.Package, entry *catalog.Entry) error {
		for _, name := range replaced(entry) {
			sent = true
			if err := stream.Send(&api.ChannelEntry{PackageName: pkg.Name, ChannelName: entry.Channel.Name, BundleName: entry.Name, Replaces: name}); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil && !sent {
		return errors.New("no channel entries found")
	}
	return err
}

// edges is what an entry replaces, even if that is nothing, and then what else it skips.
func edges(entry *catalog.Entry) []string {
	return append([]string{entry.Replaces}, slices.DeleteFunc(slices.Clone(entry.Skips), func(name string) bool { return name == entry.Replaces })...)
}

func (s service) GetChannelEntriesThatReplace(request *api.GetAllReplacementsRequest, stream grpc.ServerStreamingServer[api.ChannelEntry]) error {
	return s.rows(stream, all, func(entry *catalog.Entry) (rows []string) {
		if entry.Replaces == request.CsvName {
			return []string{entry.Replaces}
		}
		for _, name := range entry.Skips {
			if name == request.CsvName {
				rows = append(rows, entry.Replaces)
			}
		}
		return rows
	})
}

type apiRequest interface {
	GetGroup() string
	GetVersion() string
	GetKind() string
}

func providers(request apiRequest) (bundle.API, func(*catalog.Index) []*catalog.Package) {
	wanted := bundle.API{Group: request.GetGroup(), Version: request.GetVersion(), Kind: request.GetKind()}
	return wanted, func(index *catalog.Index) []*catalog.Package { return index.Providers(wanted) }
}

func (s service) GetChannelEntriesThatProvide(request *api.GetAllProvidersRequest, stream grpc.ServerStreamingServer[api.ChannelEntry]) error {
	wanted, choose := providers(request)
	return s.rows(stream, choose, func(entry *catalog.Entry) []string {
		if !entry.Bundle.Provides(wanted) {
			return nil
		}
		return edges(entry)
	})
}

func (s service) GetLatestChannelEntriesThatProvide(request *api.GetLatestProvidersRequest, stream grpc.ServerStreamingServer[api.ChannelEntry]) error {
	wanted, choose := providers(request)
	return s.rows(stream, choose, func(entry *catalog.Entry) []string {
		if !isHead(entry) || !entry.Bundle.Provides(wanted) {
			return nil
		}
		return slices.DeleteFunc(edges(entry), func(name string) bool {
			return name != entry.Replaces && !slices.ContainsFunc(entry.Channel.Entries, func(other *catalog.Entry) bool { return other.Name == name })
		})
	})
}

func (s service) GetDefaultBundleThatProvides(_ context.Context, request *api.GetDefaultProviderRequest) (*api.Bundle, error) {
	wanted, choose := providers(request)
	packages, err := s.packages(choose)
	if err != nil {
		return nil, err
	}
	for _, pkg := range packages {
		if channel := pkg.Channel(pkg.DefaultChannel); channel != nil && channel.Order[0].Bundle.Provides(wanted) {
			return s.one(pkg.Name, channel.Name, isHead)
		}
	}
	return nil, fmt.Errorf("no default channel's head provides %s", wanted.Key())
}
