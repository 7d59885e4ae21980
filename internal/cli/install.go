package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/live"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/settings"
	"davit.dev/davit/internal/tenancy"
)

type installOptions struct {
	channel, source                                string
	targets, settings                              []string
	allNamespaces, manual, createNamespace, dryRun bool
}

func installCommand() *cobra.Command {
	c := newCommand("install PACKAGE[@RANGE]", "Subscribe to a package, and follow it until it is ready or cannot be", cobra.ExactArgs(1),
		"davit install greeter -n demo --create-namespace", "davit install greeter@1.x --manual --set on-failure=rollback", "davit install greeter --dry-run > greeter.yaml")
	c.waitFlags()
	c.completesPackages(new(""))
	var options installOptions
	flags := c.Flags()
	flags.StringVar(&options.channel, "channel", "", "the channel to follow (default: the package's default, or one that has the range)")
	flags.StringVar(&options.source, "source", "", "the catalog, where several offer the package")
	flags.StringSliceVar(&options.targets, "target-namespaces", nil, "the namespaces that it is to work in (default: its own, if it can)")
	flags.BoolVar(&options.allNamespaces, "all-namespaces", false, "let it work in every namespace")
	flags.BoolVar(&options.manual, "manual", false, "make every plan wait for approval, the first included")
	flags.StringArrayVar(&options.settings, "set", nil, "one of Davit's settings, such as on-failure=rollback")
	flags.BoolVar(&options.createNamespace, "create-namespace", false, "create the namespace if it does not exist")
	flags.BoolVar(&options.dryRun, "dry-run", false, "print the objects, and change nothing")
	c.MarkFlagsMutuallyExclusive("target-namespaces", "all-namespaces")
	return c.onCluster(func(args []string) error { return c.install(args[0], options) })
}

func (c *command) install(argument string, options installOptions) error {
	chosen, err := c.choose(argument, "", options.source, options.channel)
	if err != nil {
		return err
	}
	name, channel := chosen.PackageName, chosen.channel
	subscription, err := options.subscription(c.namespace, chosen)
	if err != nil {
		return err
	}
	cluster, err := c.cluster.Read(c.namespace)
	if err != nil {
		return err
	}
	// An offer has the install modes of a channel's head alone, and those of another version are only likely to be the same.
	group, err := options.group(c.namespace, cluster.Groups, channel.Head.InstallModes, chosen.isHead())
	if err != nil {
		return exitf(exitNo, "%s cannot be installed in namespace %s: %w", name, c.namespace, err)
	}
	var objects []client.Object
	if options.createNamespace {
		objects = append(objects, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: c.namespace}})
	}
	if group != nil {
		objects = append(objects, group)
	}
	if options.dryRun {
		return c.printManifests(append(objects, subscription)...)
	}
	for _, o := range cluster.Operators() {
		if s := o.Subscription; s != nil && o.Name == name {
			if !equality.Semantic.DeepEqual(s.Spec, subscription.Spec) || !naming.Contains(s.Annotations, subscription.Annotations) {
				return fmt.Errorf("%s is already subscribed to, with other settings; see: %s", name, o.Command("why"))
			}
			return c.settle(o)
		}
	}
	for _, notice := range []explain.Notice{chosen.Deprecation, channel.Deprecation} {
		if notice.Message != "" {
			c.progress.linef("Warning: deprecated: %s", notice.Message)
		}
	}
	if err := c.prepare(objects); err != nil {
		return err
	}
	c.progress.linef("Subscribing to channel %s of %s in catalog %s.", channel.Name, name, chosen.Catalog())
	if err := c.cluster.Create(subscription); err != nil {
		return explainCreate(err)
	}
	return c.settle(&explain.Operator{Namespace: c.namespace, Name: name, Subscription: subscription})
}

func (options installOptions) subscription(namespace string, chosen *choice) (*v1alpha1.Subscription, error) {
	s := &v1alpha1.Subscription{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: chosen.PackageName},
		Spec: &v1alpha1.SubscriptionSpec{
			Package: chosen.PackageName, Channel: chosen.channel.Name, CatalogSource: chosen.CatalogSource, CatalogSourceNamespace: chosen.CatalogSourceNamespace,
		},
	}
	if options.manual {
		s.Spec.InstallPlanApproval = v1alpha1.ApprovalManual
	}
	for _, setting := range options.settings {
		key, value, _ := strings.Cut(setting, "=")
		metav1.SetMetaDataAnnotation(&s.ObjectMeta, settings.Prefix+strings.TrimPrefix(key, settings.Prefix), value)
	}
	if chosen.versions != nil {
		metav1.SetMetaDataAnnotation(&s.ObjectMeta, settings.Version, chosen.versions.String())
	}
	if _, err := settings.Of(s); err != nil {
		return nil, exitf(exitUsage, "--set: %w", err)
	}
	return s, nil
}

// group is the OperatorGroup to create, if the namespace has none. Unless asked for more, it is the narrowest that the operator supports.
func (options installOptions) group(namespace string, existing []operatorsv1.OperatorGroup, modes []v1alpha1.InstallMode, sure bool) (*operatorsv1.OperatorGroup, error) {
	supported, err := v1alpha1.NewInstallModeSet(modes)
	if err != nil {
		return nil, err
	}
	asked := tenancy.Targets(sets.List(sets.New(options.targets...)))
	if options.allNamespaces {
		asked = tenancy.Targets{metav1.NamespaceAll}
	} else if slices.Contains(asked, metav1.NamespaceAll) {
		return nil, errors.New("--target-namespaces holds an empty name")
	}
	targets := asked
	switch {
	case len(existing) > 1:
		return nil, fmt.Errorf("it has %d OperatorGroups, and must have one", len(existing))
	case len(existing) == 1:
		if targets = tenancy.TargetsOf(&existing[0]); len(asked) > 0 && !slices.Equal(asked, targets) {
			return nil, fmt.Errorf("its OperatorGroup %s targets %s; choose another namespace", existing[0].Name, describeTargets(targets))
		}
	case len(asked) > 0:
	case supported[v1alpha1.InstallModeTypeAllNamespaces] && !supported[v1alpha1.InstallModeTypeOwnNamespace]:
		targets = tenancy.Targets{metav1.NamespaceAll}
	default:
		targets = tenancy.Targets{namespace}
	}
	if sure && len(modes) > 0 && len(targets) > 0 && supported.Supports(namespace, targets) != nil {
		return nil, fmt.Errorf("it would have to work in %s, and its install modes are %s; choose a namespace without an OperatorGroup, and --target-namespaces if need be",
			describeTargets(targets), strings.Join(supportedModes(modes), ", "))
	}
	if len(existing) > 0 {
		return nil, nil
	}
	group := &operatorsv1.OperatorGroup{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: namespace}}
	if !targets.All() {
		group.Spec.TargetNamespaces = targets
	}
	return group, nil
}

func describeTargets(targets tenancy.Targets) string {
	if targets.All() {
		return "all namespaces"
	}
	return cmp.Or(strings.Join(targets, ", "), "no namespace")
}

// prepare creates the namespace and the group. It waits until Davit has seen the group, or the Subscription would first be told that there is none.
func (c *command) prepare(objects []client.Object) error {
	for _, object := range objects {
		// The group has a fixed name, so two installs at once make one between them.
		if err := c.cluster.Create(object); client.IgnoreAlreadyExists(err) != nil {
			return explainCreate(err)
		}
		if group, is := object.(*operatorsv1.OperatorGroup); is {
			targets, _ := tenancy.Select(group, func() []*corev1.Namespace { return nil })
			c.progress.linef("Created OperatorGroup %s, which targets %s.", group.Name, describeTargets(targets))
			err := c.cluster.Poll(func() (bool, error) {
				err := c.cluster.Reread(group)
				return c.noWait || len(group.Status.Namespaces) > 0, err
			})
			if !errors.Is(err, live.ErrTimeout) { // The Subscription is made all the same, and says what it waits for.
				return err
			}
		}
	}
	return nil
}

func explainCreate(err error) error {
	if apierrors.IsNotFound(err) {
		return fmt.Errorf("%w; --create-namespace creates it", err)
	}
	return err
}
