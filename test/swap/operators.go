// Package swap holds the operators that a takeover is tested on, and the checks that the test with OLM and the one from its recording share.
package swap

import (
	"fmt"
	"slices"

	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"

	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

// Prefix begins the name of each package and namespace. A package has the name of its namespace, unless it shares one.
const Prefix = "swap-"

// The packages and namespaces that have a part to play.
const (
	API, Multi, Manual, Neighbour, Scoped = Prefix + "api", Prefix + "multi", Prefix + "manual", Prefix + "neighbour", Prefix + "scoped"
	Single, Provider, Slow, Undone        = Prefix + "single", Prefix + "provider", Prefix + "slow", Prefix + "undone"
	Target                                = Prefix + "target"
)

// Recorded are the namespaces of the recording.
var Recorded = []string{Target, API, Multi, Manual, Scoped}

// Plain names the operators that make up the twenty.
func Plain() (names []string) {
	for i := range 11 {
		names = append(names, fmt.Sprint(Prefix, "plain", i))
	}
	return names
}

// Stage is how far the catalog has come.
type Stage int

// The catalog first has each package's first version, then two upgrades, and after the takeover three more.
const (
	First Stage = iota
	BeforeTakeover
	AfterTakeover
)

// Image is the catalog's at a stage.
func (s Stage) Image() string { return fmt.Sprint("registry.example/swap/catalog:", int(s)) }

func release(pkg, version string, options ...Option) publish.Files {
	crd := NewCRD(pkg+".example.com", []string{"colour", "color"}, "v1")
	if pkg == API {
		crd = NewCRD(pkg+".example.com", []string{"colour", "color"}, "v1", "v2")
		options = append(options, Converts(crd), Serves("api."+pkg+".example.com", "v1"), Admits(olm.ValidatingAdmissionWebhook, "v.example.com", crd.Spec.Group, "widgets"))
	}
	if version != "1.0.0" {
		options = append(options, Replaces(pkg+".v1.0.0"))
	}
	shipped := &rbacv1.ClusterRole{ObjectMeta: Named(pkg + "-reader"), Rules: []rbacv1.PolicyRule{Rule("nodes")}}
	shipped.APIVersion, shipped.Kind = rbacv1.SchemeGroupVersion.String(), "ClusterRole"
	usual := []Option{Deploys(pkg), Owns(crd), Permits(Rule("pods")), ClusterPermits(Rule("nodes"))}
	return publish.Bundle(pkg, NewCSV(pkg, version, slices.Concat(usual, options)...), crd, shipped)
}

// Bundles are the catalog's at a stage.
func (s Stage) Bundles() []publish.Files {
	bundles := []publish.Files{
		release(Multi, "1.0.0", func(csv *CSV) {
			pod := &Spec(csv).Template.Spec
			pod.Containers = append(pod.Containers, pod.Containers[0])
			pod.Containers[0].Env, pod.Containers[1].Name = []corev1.EnvVar{{Name: "DROPPED", Value: "soon"}}, "sidecar"
		}),
		release(Single, "1.0.0", Requires(NewCRD(Provider+".example.com", nil, "v1"))),
	}
	for _, pkg := range append(Plain(), API, Manual, Neighbour, Scoped, Provider, Slow, Undone) {
		bundles = append(bundles, release(pkg, "1.0.0"))
	}
	if s >= BeforeTakeover {
		bundles = append(bundles, release(Manual, "2.0.0"), release(Slow, "2.0.0", func(csv *CSV) {
			Spec(csv).Template.Spec.SchedulingGates = []corev1.PodSchedulingGate{{Name: "example.com/wait"}}
		}))
	}
	if s >= AfterTakeover {
		bundles = append(bundles, release(Multi, "2.0.0"), release(Neighbour, "2.0.0"), release(Undone, "2.0.0"))
	}
	return bundles
}

// Subscription is to a package of the catalog.
func Subscription(pkg string) *olm.Subscription {
	subscription := &olm.Subscription{ObjectMeta: Named(pkg), Spec: &olm.SubscriptionSpec{CatalogSource: "swap", CatalogSourceNamespace: "olm", Package: pkg, Channel: publish.Channel}}
	switch subscription.Namespace = pkg; pkg {
	case Manual, Undone:
		subscription.Spec.InstallPlanApproval = olm.ApprovalManual
	case Neighbour:
		subscription.Namespace = Manual
	case Multi:
		subscription.Spec.Config = &olm.SubscriptionConfig{Env: []corev1.EnvVar{{Name: "CONFIGURED", Value: "yes"}}}
	}
	return subscription
}
