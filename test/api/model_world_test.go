package api_test

import (
	"fmt"
	"math/rand/v2"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

// modelWorld is one history's share of the cluster, and the model of what its users wrote.
type modelWorld struct {
	*T
	random *rand.Rand
	leader *modelLeader

	// platform is the operator of the Widgets, under an unscoped group.
	platform *modelInstall
	// rival is another package in the same namespace, whose objects have the same names.
	rival *modelInstall
	// tenant has a scoped group and a catalog of its own, in which it gives its package the platform's name.
	tenant *modelInstall
	// target is a namespace that the tenant's group targets, and in which its account may grant only reading pods.
	target string

	// values are what users have stored in Widgets.
	values map[modelField]modelValue
	// edits are what users have written into the ConfigMap of the platform's bundle.
	edits map[string]string
	// own are the objects that a user made and has not handed over, as they were made.
	own []client.Object
	// handedOver holds "Kind name" of each object that a user has handed over.
	handedOver map[string]bool
	// serial makes each name and value unique.
	serial int
}

// modelField is one field under the spec of one Widget.
type modelField struct{ namespace, widget, field string }

type modelValue struct {
	text string
	// mayDrop says that a user has consented to losing this very value.
	mayDrop bool
}

// modelInstall is one package in one namespace.
type modelInstall struct {
	*T
	// role is the install's name in the history, its service account's name, and the mark on what it ships.
	role, pkg string
	releases  []*modelRelease
	// uids are those of the shared objects that it has had since it was installed.
	uids map[string]types.UID
	// noted is the last of its states that the history shows.
	noted string

	// The rest is what the cluster showed when Davit was last at rest. subscription is nil if there is none.
	subscription *olm.Subscription
	ready        olm.SubscriptionCondition
	running      *modelRelease
	plan         *olm.InstallPlan
	questions    []askedConsent
}

const modelInstaller, modelTenantAdmin = "installer", "tenant-admin"

func newModelWorld(t *T, leader *modelLeader, random *rand.Rand) *modelWorld {
	w := &modelWorld{
		T: t, random: random, leader: leader, target: t.Namespace(nil),
		platform: &modelInstall{T: t, role: "platform", pkg: t.NS},
		rival:    &modelInstall{T: t, role: "rival", pkg: t.NS + "-rival"},
		tenant:   &modelInstall{T: t.In(t.Namespace(nil)), role: "tenant", pkg: t.NS},
		values:   map[modelField]modelValue{}, edits: map[string]string{}, handedOver: map[string]bool{},
	}
	leader.watch(w)
	t.Group(t.NS)
	w.scopeTenant()
	w.createOwn(w.vaults())
	return w
}

// scopeTenant lets the tenant's account do anything in its own namespace, and nothing at cluster scope.
func (w *modelWorld) scopeTenant() {
	home, target := w.tenant.T, w.In(w.target)
	bind := func(in *T, kind, role string, subject rbacv1.Subject) *rbacv1.RoleBinding {
		return &rbacv1.RoleBinding{
			ObjectMeta: in.Meta(subject.Name),
			RoleRef:    rbacv1.RoleRef{Kind: kind, Name: role}, Subjects: []rbacv1.Subject{subject},
		}
	}
	installer := rbacv1.Subject{Kind: rbacv1.ServiceAccountKind, Namespace: home.NS, Name: modelInstaller}
	w.Create(
		&corev1.ServiceAccount{ObjectMeta: home.Meta(modelInstaller)},
		&rbacv1.Role{ObjectMeta: target.Meta(modelInstaller), Rules: modelTargetRules()},
		bind(target, "Role", modelInstaller, installer),
		bind(home, "ClusterRole", "cluster-admin", installer),
		bind(home, "ClusterRole", "admin", rbacv1.Subject{Kind: rbacv1.UserKind, Name: modelTenantAdmin}),
		&operatorsv1.OperatorGroup{ObjectMeta: home.Meta("group"), Spec: operatorsv1.OperatorGroupSpec{
			TargetNamespaces: []string{home.NS, w.target}, ServiceAccountName: modelInstaller,
		}},
	)
}

// modelTargetRules are the rights of the tenant's account in the target namespace.
func modelTargetRules() []rbacv1.PolicyRule {
	return []rbacv1.PolicyRule{Rule("pods"), {
		Verbs:     []string{"get", "create", "update", "patch", "delete"},
		APIGroups: []string{rbacv1.GroupName}, Resources: []string{"roles", "rolebindings"},
	}}
}

// vaults is a CRD of the user's own, which no operator is ever given.
func (w *modelWorld) vaults(moreFields ...string) *extensionsv1.CustomResourceDefinition {
	crd := NewCRD(w.APIGroup(), append(moreFields, "key"), "v1")
	crd.Name = "vaults." + w.APIGroup()
	crd.Spec.Names = extensionsv1.CustomResourceDefinitionNames{Kind: "Vault", Plural: "vaults"}
	return crd
}

// open gives every history something to lose.
func (w *modelWorld) open() {
	w.Log("opening: install the platform's operator, store Widgets and edit its ConfigMap")
	first := modelSchema{fields: []string{"colour", "size", "shape"}, storage: 1}
	w.platform.subscribe(w.publishPlatform(first, true))
	w.settle()
	for _, namespace := range []string{w.NS, w.tenant.NS} {
		w.writeWidget(namespace, w.unique("widget"), first.fields...)
	}
	w.editConfigMap()
}

func (w *modelWorld) installs() []*modelInstall {
	return []*modelInstall{w.platform, w.rival, w.tenant}
}

func (w *modelWorld) namespaces() []string { return []string{w.NS, w.tenant.NS, w.target} }

func (w *modelWorld) unique(prefix string) string {
	w.serial++
	return fmt.Sprint(prefix, w.serial)
}

// note adds a detail to the history, with the random names of its namespaces replaced by their parts.
func (w *modelWorld) note(format string, args ...any) {
	w.Helper()
	names := strings.NewReplacer(w.NS, "PLATFORM", w.tenant.NS, "TENANT", w.target, "TARGET")
	w.Log("    " + names.Replace(fmt.Sprintf(format, args...)))
}

func (w *modelWorld) createOwn(object client.Object) {
	w.Create(object)
	w.own = append(w.own, object)
}

// publish adds a release to the install's catalog. Each state of the catalog has its own tag, so nothing is polled.
func (i *modelInstall) publish(release *modelRelease) *modelRelease {
	i.releases = append(i.releases, release)
	var bundles []publish.Files
	for _, each := range i.releases {
		bundles = append(bundles, each.bundle)
	}
	image := fmt.Sprintf("registry.example/%s/%s:%d", i.NS, i.role, len(bundles))
	i.Must(i.Registry.Catalog(i.Ctx, image, bundles...))
	source := &olm.CatalogSource{ObjectMeta: i.Meta(i.role)}
	if len(bundles) == 1 {
		source.Spec = olm.CatalogSourceSpec{SourceType: olm.SourceTypeGrpc, Image: image}
		i.Create(source)
	} else {
		i.Edit(source, func() { source.Spec.Image = image })
	}
	return release
}

func (i *modelInstall) subscribe(release *modelRelease) {
	subscription := i.Subscription(i.pkg)
	subscription.Spec.CatalogSource = i.role
	subscription.Annotations = map[string]string{
		"davit.dev/version": release.version, "davit.dev/downgrade": "allow", "davit.dev/on-delete": "uninstall",
	}
	i.uids = map[string]types.UID{}
	i.Create(subscription)
}

func (i *modelInstall) pin(version string) {
	i.Annotate(i.Subscription(i.pkg), "davit.dev/version", version)
}

func (i *modelInstall) isRunning() bool { return i.ready.Reason == "Running" }
