//go:build e2e

package swap_test

import (
	"flag"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/client-go/discovery"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/settings"
	. "davit.dev/davit/test/harness"
	. "davit.dev/davit/test/swap"
	"davit.dev/davit/tools/publish"
)

var (
	catalogBase = flag.String("catalog-base", "", "an image that serves /configs over gRPC; the test needs it, and OLM on a fresh test/cluster")
	record      = flag.String("record", "", "write what OLM made to this file")
)

// begin connects to the cluster that runs OLM.
func begin(test *testing.T) *T {
	if *catalogBase == "" {
		test.Skip("this needs OLM and -catalog-base; see docs/compatibility.md")
	}
	log.SetLogger(logr.Discard())
	cluster, err := client.NewWithWatch(config.GetConfigOrDie(), client.Options{Scheme: kube.Scheme})
	NewWithT(test).Expect(err).NotTo(HaveOccurred())
	t := Cluster{Client: cluster, Registry: publish.Registry(os.Getenv("REGISTRY"))}.Begin(test)
	t.SetDefaultEventuallyTimeout(10 * time.Minute)
	t.SetDefaultEventuallyPollingInterval(time.Second)
	return t
}

func TestDavitTakesOverFromOLMAndGivesTheClusterBack(test *testing.T) {
	t := begin(test)
	image := publishAll(t)
	installUnderOLM(t)
	Advance(t, BeforeTakeover)
	waiting := t.In(Manual).Plan(Subscription(Manual), olm.InstallPlanPhaseRequiresApproval)
	t.Reaches(&CSV{ObjectMeta: t.In(Slow).Meta(Slow + ".v2.0.0")}, olm.CSVPhaseInstalling)
	if *record != "" {
		t.Must(os.WriteFile(*record, Record(t), 0o644))
	}

	t.SetDefaultEventuallyTimeout(3 * time.Minute)
	before, groups := Footprint(t), discovery.NewDiscoveryClientForConfigOrDie(config.GetConfigOrDie())
	stop := t.Stream(map[string]func() error{
		"discovery": func() error { _, _, err := groups.ServerGroupsAndResources(); return err },
		"packages": func() error {
			return t.Read(t.FromYAML(`{apiVersion: packages.operators.coreos.com/v1, kind: PackageManifest, metadata: {name: ` + API + `}}`))
		},
	})
	take := takeover(t, image)
	// The first run is cut short while it waits for Davit's pods.
	_, code := Davit(t, append(take, "--timeout=0")...)
	t.Expect(code).NotTo(BeZero())
	_, code = Davit(t, take...)
	t.Expect(code).To(BeZero())
	t.Eventually(func() []string { return t.Names(&corev1.PodList{}, client.InNamespace("olm")) }).Should(HaveExactElements(HavePrefix("davit-"), HavePrefix("davit-")))
	sent, failures := stop()
	t.Logf("%d requests, %d failed; %d pods and rights compared", sent, len(failures), len(before))
	t.Expect(failures).To(BeEmpty())

	for _, pod := range List(t, &corev1.PodList{}, client.InNamespace(Slow)).Items {
		t.Edit(&pod, func() { pod.Spec.SchedulingGates = nil })
	}
	t.Ready(Subscription(Slow), settings.Running, Slow+".v2.0.0")
	CheckAfterTakeover(t, before, waiting.Name)

	davits := t.In(Undone).Plan(Subscription(Undone), olm.InstallPlanPhaseRequiresApproval)
	before = Footprint(t)
	_, code = Davit(t, "takeover", "--undo", "--yes")
	t.Expect(code).To(BeZero())
	t.Gone(davits)
	t.Expect(strings.Join(t.Names(&corev1.PodList{}, client.InNamespace("olm")), " ")).NotTo(ContainSubstring("davit"))
	t.In(Undone).Plan(Subscription(Undone), olm.InstallPlanPhaseRequiresApproval)
	t.Expect(Footprint(t).SymmetricDifference(before)).To(BeEmpty())
	Approve(t, Undone)
	t.In(Undone).Succeeds(Undone + ".v2.0.0")
	t.Expect(t.In(Multi).Succeeds(Multi+".v1.0.0").Status.Phase).To(Equal(olm.CSVPhaseSucceeded), "the pin holds under OLM")
}

// publishAll returns Davit's image.
func publishAll(t *T) string {
	_, err := t.Registry.Program(t.Ctx, OperandImage, "davit.dev/davit/test/e2e/operand")
	t.Must(err)
	base := catalogServer(t)
	for _, stage := range []Stage{First, BeforeTakeover, AfterTakeover} {
		t.Must(t.Registry.CatalogOnto(t.Ctx, stage.Image(), base, stage.Bundles()...))
	}
	return publishDavit(t)
}

// catalogServer is the base of a catalog's image, which OLM runs as a pod.
func catalogServer(t *T) oci.Image {
	reference, err := t.Registry.Locate(*catalogBase)
	t.Must(err)
	base, err := remote.Image(reference)
	t.Must(err)
	return base
}

// publishDavit returns Davit's image.
func publishDavit(t *T) string {
	image, err := t.Registry.Program(t.Ctx, "registry.example/davit:latest", "davit.dev/davit/cmd/davit")
	t.Must(err)
	return image
}

// takeover returns the arguments that swap the image in for OLM, and have it pull from the cluster's registry alone.
func takeover(t *T, image string) []string {
	registry := string(t.Registry)
	return []string{"takeover", "--yes", "--image", image, "--mirror", "*=" + registry, "--plain-http", registry}
}

func installUnderOLM(t *T) {
	t.Create(Source(First), &corev1.Namespace{ObjectMeta: Named(Target)})
	targets := map[string][]string{API: nil, Plain()[0]: nil, Multi: {Multi, Target}, Scoped: {Scoped, Target}, Single: {Target}}
	packages := append(Plain(), API, Multi, Manual, Scoped, Single, Slow, Undone)
	for _, pkg := range packages {
		in := t.In(pkg)
		group := &operatorsv1.OperatorGroup{ObjectMeta: in.Meta("group"), Spec: operatorsv1.OperatorGroupSpec{TargetNamespaces: []string{pkg}}}
		if chosen, special := targets[pkg]; special {
			group.Spec.TargetNamespaces = chosen
		}
		if t.Create(&corev1.Namespace{ObjectMeta: Named(pkg)}); pkg == Scoped {
			// It may grant nothing in the second target.
			group.Spec.ServiceAccountName = "installer"
			subjects := []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: pkg, Name: "installer"}}
			// OLM acts as the account by its token.
			token := &corev1.Secret{ObjectMeta: in.Meta("token"), Type: corev1.SecretTypeServiceAccountToken}
			token.Annotations = map[string]string{corev1.ServiceAccountNameKey: "installer"}
			t.Create(&corev1.ServiceAccount{ObjectMeta: in.Meta("installer")},
				token,
				&rbacv1.RoleBinding{ObjectMeta: in.Meta("installer"), RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"}, Subjects: subjects},
				&rbacv1.ClusterRole{ObjectMeta: Named(pkg + "-installer"), Rules: []rbacv1.PolicyRule{
					Rule("nodes"), {Verbs: []string{"get", "create", "update", "patch"}, APIGroups: []string{rbacv1.GroupName}, Resources: []string{"clusterroles", "clusterrolebindings"}},
				}},
				&rbacv1.ClusterRoleBinding{ObjectMeta: Named(pkg + "-installer"), RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: pkg + "-installer"}, Subjects: subjects})
		}
		t.Create(group, Subscription(pkg))
	}
	for _, pkg := range []string{Manual, Undone} {
		Approve(t, pkg)
		t.In(pkg).Succeeds(pkg + ".v1.0.0")
	}
	t.Create(Subscription(Neighbour))
	Approve(t, Neighbour)
	for _, pkg := range packages {
		t.In(pkg).Succeeds(pkg + ".v1.0.0")
	}
	t.In(Manual).Succeeds(Neighbour + ".v1.0.0")
	t.In(Single).Succeeds(Provider + ".v1.0.0")
}
