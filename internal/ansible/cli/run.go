package cli

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	runtimelog "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	runtimemetrics "sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/metrics/filters"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"davit.dev/davit/internal/ansible/cache"
	"davit.dev/davit/internal/ansible/controller"
	"davit.dev/davit/internal/ansible/metrics"
	"davit.dev/davit/internal/ansible/proxy"
	"davit.dev/davit/internal/ansible/runner"
	"davit.dev/davit/internal/ansible/watches"
)

func (o *options) run(ctx context.Context) (err error) {
	log := zap.New(zap.UseFlagOptions(&o.log))
	runtimelog.SetLogger(log)
	klog.SetLogger(log)
	metrics.SetBuild(build())
	all, err := watches.Load(o.watchesFile)
	if err != nil {
		return err
	}
	cluster, err := config.GetConfig()
	if err != nil {
		return err
	}
	mgr, err := o.newManager(cluster)
	if err != nil {
		return err
	}
	// The cache and the proxy outlast the signal to stop, because runs do.
	lifetime, end := context.WithCancel(logr.NewContext(context.WithoutCancel(ctx), log))
	defer end()
	namespaces := cache.ParseNamespaces(o.namespaces)
	objects, err := cache.New(lifetime, cluster, namespaces)
	if err != nil {
		return err
	}
	proxyListener, proxyErr := listenOnLoopback(lifetime, o.proxyPort)
	metricsListener, metricsErr := listenOnLoopback(lifetime, o.metricsAPIPort)
	if err := errors.Join(proxyErr, metricsErr); err != nil {
		return err
	}
	proxyAddress := fmt.Sprintf("localhost:%d", proxyListener.Addr().(*net.TCPAddr).Port)
	playbooks, err := runner.New(runner.Options{Proxy: proxyAddress, Args: o.playbookArgs, Console: o.console(log)})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, playbooks.Close()) }()

	watchers, err := o.addControllers(mgr, all, objects, playbooks)
	if err != nil {
		return err
	}
	handler, err := proxy.New(cluster, proxy.Options{Cache: objects, Watchers: watchers, InjectOwner: o.injectOwner})
	if err != nil {
		return err
	}
	go serve(proxyListener, handler)
	go serve(metricsListener, metrics.API(runtimemetrics.Registry))
	log.Info("Ready", "namespaces", namespaces, "proxy", proxyAddress, "metricsAPI", metricsListener.Addr().String())
	return mgr.Start(ctx)
}

func (o *options) addControllers(mgr manager.Manager, all []*watches.Watch, objects *cache.Cache, playbooks *runner.Runner) (map[schema.GroupVersionKind]proxy.Watcher, error) {
	memory, _ := memlimit.FromCgroup() // It is zero where there is no limit to read.
	newSlots := controller.SlotsFor(memory)
	watchers := map[schema.GroupVersionKind]proxy.Watcher{}
	for _, watch := range all {
		c := &controller.Controller{Watch: watch, Cache: objects, Runner: playbooks, FollowDependents: o.injectOwner && watch.WatchDependentResources}
		if c.Defaults, c.Workers = o.forWatch(watch); c.Workers == 0 {
			c.Workers, c.Slots = runtime.GOMAXPROCS(0), newSlots() // Go's own default follows the CPU limit.
		}
		mgr.GetLogger().Info("Watching", "kind", watch.GroupVersionKind, "workers", c.Workers, "memoryLimit", memory)
		if err := c.Register(mgr); err != nil {
			return nil, err
		}
		watchers[watch.GroupVersionKind] = c
	}
	return watchers, nil
}

func (o *options) newManager(cluster *rest.Config) (manager.Manager, error) {
	served := metricsserver.Options{BindAddress: o.metricsAddress, SecureServing: o.metricsSecure}
	if o.metricsRBAC {
		served.FilterProvider = filters.WithAuthenticationAndAuthorization
	}
	if !o.http2 {
		served.TLSOpts = append(served.TLSOpts, func(c *tls.Config) { c.NextProtos = []string{"http/1.1"} })
	}
	mgr, err := manager.New(cluster, manager.Options{
		Metrics: served, HealthProbeBindAddress: o.probeAddress, GracefulShutdownTimeout: &o.grace,
		LeaderElection: o.leaderElect, LeaderElectionID: o.leaseName, LeaderElectionNamespace: o.leaseNamespace,
		LeaseDuration: &o.leaseDuration, RenewDeadline: &o.renewDeadline,
	})
	if err != nil {
		return nil, err
	}
	return mgr, errors.Join(mgr.AddHealthzCheck("ping", healthz.Ping), mgr.AddReadyzCheck("ping", healthz.Ping))
}

func (o *options) console(log logr.Logger) runner.Console {
	console := runner.Console{Level: strings.ToLower(o.logEvents)}
	if !slices.Contains([]string{runner.LogNothing, runner.LogTasks, runner.LogEverything}, console.Level) {
		log.Error(fmt.Errorf("--ansible-log-events is %q, not nothing, tasks or everything", o.logEvents), "Logging tasks")
		console.Level = runner.LogTasks
	}
	console.WholeOutput, _ = strconv.ParseBool(os.Getenv("ANSIBLE_DEBUG_LOGS"))
	return console
}

// listenOnLoopback is for servers that authenticate no one.
func listenOnLoopback(lifetime context.Context, port uint16) (net.Listener, error) {
	listener, err := net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", port))
	if err == nil {
		context.AfterFunc(lifetime, func() { _ = listener.Close() })
	}
	return listener, err
}

func serve(listener net.Listener, handler http.Handler) {
	_ = (&http.Server{Handler: handler, ReadHeaderTimeout: time.Minute}).Serve(listener) // It ends when the listener is closed.
}
