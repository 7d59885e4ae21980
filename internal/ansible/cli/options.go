package cli

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/kballard/go-shellquote"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	"sigs.k8s.io/yaml"

	"davit.dev/davit/internal/ansible/controller"
	"davit.dev/davit/internal/ansible/watches"
)

type options struct {
	watchesFile, configFile               string
	period                                time.Duration
	workers, verbosity                    int
	injectOwner                           bool
	rolesPath, collectionsPath            string
	ansibleArgs, logEvents                string
	proxyPort, metricsAPIPort             uint16
	probeAddress, metricsAddress          string
	metricsSecure, metricsRBAC, http2     bool
	leaderElect                           bool
	leaseName, leaseNamespace, namespaces string
	leaseDuration, renewDeadline, grace   time.Duration
	log                                   zap.Options

	playbookArgs []string
}

// oldNames are flags that operators' manifests still carry.
var oldNames = map[string]string{"metrics-addr": "metrics-bind-address", "enable-leader-election": "leader-elect"}

func (o *options) bind(command *cobra.Command) {
	flags := command.Flags()
	flags.StringVar(&o.watchesFile, "watches-file", "./watches.yaml", "the kinds to watch, and the play for each")
	flags.StringVar(&o.configFile, "config", "", "a ControllerManagerConfig file; flags take precedence")
	flags.DurationVar(&o.period, "reconcile-period", 10*time.Hour, "time between runs when nothing changes; 0s for no timer")
	flags.IntVar(&o.workers, "max-concurrent-reconciles", 0, "runs at once for each watch (default: by the container's CPU and memory limits)")
	flags.BoolVar(&o.injectOwner, "inject-owner-ref", true, "give new objects an owner, and run it again when they change")
	flags.IntVar(&o.verbosity, "ansible-verbosity", 2, "Ansible's verbosity, from 0 to 7")
	flags.StringVar(&o.rolesPath, "ansible-roles-path", "", "replaces ANSIBLE_ROLES_PATH")
	flags.StringVar(&o.collectionsPath, "ansible-collections-path", "", "replaces ANSIBLE_COLLECTIONS_PATH")
	flags.StringVar(&o.ansibleArgs, "ansible-args", "", "more arguments for ansible-playbook, quoted as for a shell")
	flags.StringVar(&o.logEvents, "ansible-log-events", "tasks", "what to log of a run: nothing, tasks or everything")
	flags.Uint16Var(&o.proxyPort, "proxy-port", 8888, "loopback port of the API proxy")
	flags.Uint16Var(&o.metricsAPIPort, "metrics-api-port", 5050, "loopback port on which playbooks report metrics")
	flags.StringVar(&o.probeAddress, "health-probe-bind-address", ":6789", "address of /healthz and /readyz")
	flags.StringVar(&o.metricsAddress, "metrics-bind-address", ":8443", "address of /metrics; 0 for none")
	flags.BoolVar(&o.metricsSecure, "metrics-secure", false, "serve /metrics over TLS")
	flags.BoolVar(&o.metricsRBAC, "metrics-require-rbac", false, "authenticate and authorize readers of /metrics")
	flags.BoolVar(&o.http2, "enable-http2", false, "offer HTTP/2 for /metrics")
	flags.BoolVar(&o.leaderElect, "leader-elect", false, "run only while holding a Lease")
	flags.StringVar(&o.leaseName, "leader-election-id", "", "name of the Lease (default: $OPERATOR_NAME)")
	flags.StringVar(&o.leaseNamespace, "leader-election-namespace", "", "namespace of the Lease (default: the pod's)")
	flags.DurationVar(&o.leaseDuration, "leader-elect-lease-duration", 15*time.Second, "how long others wait for a silent leader")
	flags.DurationVar(&o.renewDeadline, "leader-elect-renew-deadline", 10*time.Second, "how long the leader tries to renew")
	flags.String("leader-elect-resource-lock", "", "ignored: the lock is always a Lease")
	flags.DurationVar(&o.grace, "graceful-shutdown-timeout", 30*time.Second, "how long runs may go on after a signal to stop")
	for old, current := range oldNames {
		alias := *flags.Lookup(current)
		alias.Name, alias.Deprecated, alias.Hidden = old, "use --"+current, true
		flags.AddFlag(&alias)
		command.MarkFlagsMutuallyExclusive(old, current)
	}
	logFlags := flag.NewFlagSet("", flag.ContinueOnError)
	o.log.BindFlags(logFlags)
	flags.AddGoFlagSet(logFlags)
}

// complete adds what the configuration file and the environment say, and checks the whole.
func (o *options) complete(flags *pflag.FlagSet) (err error) {
	if o.configFile != "" {
		if err := o.readConfig(flags); err != nil {
			return fmt.Errorf("--config %s: %w", o.configFile, err)
		}
	}
	if list, set := os.LookupEnv("WATCH_NAMESPACE"); set {
		o.namespaces = list
	}
	o.leaseName = cmp.Or(o.leaseName, os.Getenv("OPERATOR_NAME"))
	if len(o.ansibleArgs) > 1 && strings.HasPrefix(o.ansibleArgs, "'") && strings.HasSuffix(o.ansibleArgs, "'") {
		o.ansibleArgs = o.ansibleArgs[1 : len(o.ansibleArgs)-1]
	}
	o.playbookArgs, err = shellquote.Split(o.ansibleArgs)
	switch {
	case err != nil:
		return fmt.Errorf("--ansible-args: %w", err)
	case o.metricsRBAC && !o.metricsSecure:
		return errors.New("--metrics-require-rbac needs --metrics-secure, or tokens would travel in the clear")
	case o.period < 0, o.workers < 0, o.verbosity < 0:
		return errors.New("--reconcile-period, --max-concurrent-reconciles and --ansible-verbosity cannot be negative")
	}
	for name, value := range map[string]string{"ANSIBLE_ROLES_PATH": o.rolesPath, "ANSIBLE_COLLECTIONS_PATH": o.collectionsPath} {
		if value != "" {
			err = errors.Join(err, os.Setenv(name, value))
		}
	}
	return err
}

func (o *options) readConfig(flags *pflag.FlagSet) error {
	text, err := os.ReadFile(o.configFile)
	if err != nil {
		return err
	}
	var file struct {
		CacheNamespace, GracefulShutDown string
		Health                           struct{ HealthProbeBindAddress string }
		Metrics                          struct{ BindAddress string }
		LeaderElection                   struct{ LeaderElect, ResourceName, ResourceNamespace, LeaseDuration, RenewDeadline string }
	}
	if _, err := yaml.YAMLToJSONStrict(text); err != nil { // This finds repeated keys.
		return err
	}
	if err := yaml.Unmarshal(text, &file); err != nil {
		return err
	}
	given := map[string]bool{}
	flags.Visit(func(f *pflag.Flag) { given[cmp.Or(oldNames[f.Name], f.Name)] = true })
	o.namespaces = file.CacheNamespace
	lease := file.LeaderElection
	for name, value := range map[string]string{
		"graceful-shutdown-timeout": file.GracefulShutDown, "health-probe-bind-address": file.Health.HealthProbeBindAddress,
		"metrics-bind-address": file.Metrics.BindAddress, "leader-elect": lease.LeaderElect, "leader-election-id": lease.ResourceName,
		"leader-election-namespace": lease.ResourceNamespace, "leader-elect-lease-duration": lease.LeaseDuration, "leader-elect-renew-deadline": lease.RenewDeadline,
	} {
		if value != "" && !given[name] {
			err = errors.Join(err, flags.Set(name, value))
		}
	}
	return err
}

// forWatch returns a watch's settings, and the workers that were asked for, or zero.
func (o *options) forWatch(watch *watches.Watch) (controller.Settings, int) {
	suffix := strings.ToUpper(strings.ReplaceAll("_"+watch.Kind+"_"+watch.Group, ".", "_"))
	number := func(name string, least, most, otherwise int) int {
		if value, err := strconv.Atoi(os.Getenv(name)); err == nil && least <= value && value <= most {
			return value
		}
		return otherwise
	}
	return controller.Settings{
		Period: cmp.Or(watch.ReconcilePeriod, o.period), Artifacts: watch.MaxRunnerArtifacts,
		Verbosity: number("ANSIBLE_VERBOSITY"+suffix, 0, controller.MaxVerbosity, min(o.verbosity, controller.MaxVerbosity)),
		Verbose:   number("ANSIBLE_VERBOSITY", 0, math.MaxInt, 0) > 0,
	}, number("MAX_CONCURRENT_RECONCILES"+suffix, 1, math.MaxInt, number("WORKER"+suffix, 1, math.MaxInt, o.workers))
}
