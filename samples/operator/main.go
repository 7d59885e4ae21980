// Command operator is both sample operators: "phrasebook" checks Phrasebooks, and "greeter" uses them to answer Greetings.
package main

import (
	"errors"
	"log"
	"os"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
)

func main() {
	ctrl.SetLogger(zap.New())
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	operators := map[string]func(ctrl.Manager) error{"greeter": addGreeter, "phrasebook": addPhrasebook}
	if len(os.Args) != 2 || operators[os.Args[1]] == nil {
		return errors.New("usage: operator greeter|phrasebook")
	}
	config, err := ctrl.GetConfig()
	if err != nil {
		return err
	}
	// The CSV passes its group's targets in WATCH_NAMESPACE. An empty one means all namespaces, here as there.
	namespaces := map[string]cache.Config{}
	for namespace := range strings.SplitSeq(os.Getenv("WATCH_NAMESPACE"), ",") {
		namespaces[namespace] = cache.Config{}
	}
	scheme := runtime.NewScheme()
	addTypes(scheme)
	manager, err := ctrl.NewManager(config, ctrl.Options{
		Scheme: scheme, Cache: cache.Options{DefaultNamespaces: namespaces}, Metrics: metricsserver.Options{BindAddress: "0"},
	})
	if err != nil {
		return err
	}
	if err := operators[os.Args[1]](manager); err != nil {
		return err
	}
	return manager.Start(ctrl.SetupSignalHandler())
}
