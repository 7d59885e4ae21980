package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	api "davit.dev/davit/internal/registryapi"
	"davit.dev/davit/test/bench/figures"
	"davit.dev/davit/tools/publish"
)

// requests holds one for each method of the registry API. All concern a release in the middle of its channel.
func requests(r release) map[string]proto.Message {
	group, csv := r.apiGroup(), r.csvName()
	return map[string]proto.Message{
		"ListPackages":                       &api.ListPackageRequest{},
		"GetPackage":                         &api.GetPackageRequest{Name: r.pkg},
		"ListBundles":                        &api.ListBundlesRequest{},
		"GetBundleForChannel":                &api.GetBundleInChannelRequest{PkgName: r.pkg, ChannelName: publish.Channel},
		"GetBundle":                          &api.GetBundleRequest{PkgName: r.pkg, ChannelName: publish.Channel, CsvName: csv},
		"GetBundleThatReplaces":              &api.GetReplacementRequest{PkgName: r.pkg, ChannelName: publish.Channel, CsvName: csv},
		"GetChannelEntriesThatReplace":       &api.GetAllReplacementsRequest{CsvName: csv},
		"GetChannelEntriesThatProvide":       &api.GetAllProvidersRequest{Group: group, Version: "v1", Kind: "Widget"},
		"GetLatestChannelEntriesThatProvide": &api.GetLatestProvidersRequest{Group: group, Version: "v1", Kind: "Widget"},
		"GetDefaultBundleThatProvides":       &api.GetDefaultProviderRequest{Group: group, Version: "v1", Kind: "Widget"},
	}
}

func (b *bench) grpc(ctx context.Context, _ int) (measured, error) {
	if err := b.needCatalog(ctx); err != nil {
		return nil, err
	}
	address, err := b.expose(ctx)
	if err != nil {
		return nil, err
	}
	connection, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(), grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { connection.Close() })
	// Each call asks about another package, as far as there are any.
	asked := make([]map[string]proto.Message, b.packages)
	for i := range asked {
		asked[i] = requests(release{b.packageName(i), versions / 2})
	}
	_, _, err = call(ctx, connection, api.Registry_ListPackages_FullMethodName, &api.ListPackageRequest{}) // Waits for the node to open the port.
	return func() (all timings, err error) {
		methods := api.File_registry_proto.Services().ByName("Registry").Methods()
		for i := range methods.Len() {
			method := string(methods.Get(i).Name())
			var replies, bytes int
			var timing figures.Timing
			timing, err = sample(method, func(i int) (err error) {
				const stride = 151
				replies, bytes, err = call(ctx, connection, "/"+api.Registry_ServiceDesc.ServiceName+"/"+method, asked[i*stride%len(asked)][method])
				return err
			})
			if err != nil {
				return nil, err
			}
			all = append(all, timing.Of(replies, bytes))
		}
		timing, err := sample(figures.RoundTrip, func(int) error {
			_, _, err := call(ctx, connection, grpc_health_v1.Health_Check_FullMethodName, &grpc_health_v1.HealthCheckRequest{})
			return err
		})
		return append(all, timing), err
	}, err
}

// call reads a method's replies without decoding their fields. On the wire a unary method is a stream of one.
func call(ctx context.Context, connection *grpc.ClientConn, method string, request proto.Message) (replies, bytes int, err error) {
	stream, err := connection.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, method)
	if err == nil {
		err = stream.SendMsg(request)
	}
	for err == nil {
		var reply emptypb.Empty
		if err = stream.RecvMsg(&reply); err == nil {
			replies, bytes = replies+1, bytes+proto.Size(&reply)
		}
	}
	if errors.Is(err, io.EOF) && replies > 0 {
		return replies, bytes, nil
	}
	return 0, 0, fmt.Errorf("after %d replies: %w", replies, err)
}

// expose leads a NodePort to the endpoints of the Service that the generated catalog publishes, and returns its address.
// It takes the API server's host for a node.
func (b *bench) expose(ctx context.Context) (string, error) {
	source := b.source(b.name)
	if err := b.Get(ctx, client.ObjectKeyFromObject(source), source); err != nil {
		return "", err
	}
	if source.Status.RegistryServiceStatus == nil {
		return "", errors.New("the catalog publishes no Service")
	}
	var published discoveryv1.EndpointSliceList
	err := poll(ctx, func(ctx context.Context) (bool, error) {
		err := b.List(ctx, &published, client.InNamespace(source.Namespace), client.MatchingLabels{discoveryv1.LabelServiceName: source.Status.RegistryServiceStatus.ServiceName})
		return len(published.Items) > 0, err
	})
	if err != nil {
		return "", fmt.Errorf("finding the catalog's endpoints: %w", err)
	}
	namespaces, err := b.namespaces(ctx, 1)
	if err != nil {
		return "", err
	}
	slice := &published.Items[0]
	slice.ObjectMeta = metav1.ObjectMeta{Namespace: namespaces[0], Name: "catalog", Labels: map[string]string{discoveryv1.LabelServiceName: "catalog"}}
	service := &corev1.Service{ObjectMeta: slice.ObjectMeta, Spec: corev1.ServiceSpec{
		Type: corev1.ServiceTypeNodePort, Ports: []corev1.ServicePort{{Name: *slice.Ports[0].Name, Port: api.Port}},
	}}
	server, err := url.Parse(b.config.Host)
	if err := errors.Join(err, b.Create(ctx, slice), b.Create(ctx, service)); err != nil {
		return "", err
	}
	return net.JoinHostPort(server.Hostname(), fmt.Sprint(service.Spec.Ports[0].NodePort)), nil
}
