// Command samples pushes the sample operators and two catalogs of them to a development registry.
package main

import (
	"bytes"
	"context"
	"log"
	"maps"
	"os"

	"davit.dev/davit/samples"
	"davit.dev/davit/tools/publish"
)

// faults are edits to the last sample, each of which makes a release that cannot run.
var faults = []struct{ version, old, new string }{
	{"2.1.0", samples.OperatorImage, "registry.example/samples/operator:absent"},
	// Without a probe, a container that crashes may count as ready for a moment.
	{"2.2.0", "args: [greeter]", "args: [greter]\n                    readinessProbe: {tcpSocket: {port: 8081}}"},
	{"2.3.0", "args: [greeter]", "args: [greeter]\n                    resources: {requests: {memory: 1Pi}}"},
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: samples HOST:PORT")
	}
	if err := push(context.Background(), publish.Registry(os.Args[1])); err != nil {
		log.Fatal(err)
	}
}

func push(ctx context.Context, registry publish.Registry) error {
	bundles, err := publish.Samples("phrasebook/1.0.0", "greeter/1.0.0", "greeter/1.1.0", "greeter/2.0.0")
	if err != nil {
		return err
	}
	if _, err := registry.Program(ctx, samples.OperatorImage, "davit.dev/davit/samples/operator"); err != nil {
		return err
	}
	if err := registry.Catalog(ctx, "registry.example/samples/catalog:latest", bundles...); err != nil {
		return err
	}
	const csv = "manifests/greeter.clusterserviceversion.yaml"
	sound, previous := bundles[len(bundles)-1], "2.0.0"
	for _, fault := range faults {
		release := maps.Clone(sound)
		for _, edit := range [][2]string{
			{"2.0.0", fault.version}, {"greeter.v1.1.0", "greeter.v" + previous}, {fault.old, fault.new},
			{"\nmetadata:\n", "\nmetadata:\n  annotations: {olm.skipRange: '>=2.0.0 <" + fault.version + "'}\n"},
		} {
			release[csv] = bytes.ReplaceAll(release[csv], []byte(edit[0]), []byte(edit[1]))
		}
		bundles, previous = append(bundles, release), fault.version
	}
	return registry.Catalog(ctx, "registry.example/samples/catalog:faulty", bundles...)
}
