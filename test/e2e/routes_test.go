//go:build e2e

package e2e_test

import (
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/remote"
	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

// nodesOnly is a registry that the node mirrors, and that run.sh points Davit to a closed port for.
const nodesOnly = "nodes-only.example"

func TestImagesThatOnlyNodesCanPullAreReadThroughARestrictedPod(test *testing.T) {
	t := begin(test)
	catalogs := t.In(t.Namespace(map[string]string{"pod-security.kubernetes.io/enforce": "restricted"}))
	catalogs.Group(catalogs.NS)
	image := nodesOnly + "/" + t.NS + "/catalog:1"
	t.Must(t.Registry.Catalog(t.Ctx, image, t.Bundle(t.CSV("1.0.0", Deploys()))))
	source := NewSource(catalogs.Meta("catalog"), image)
	source.Spec.UpdateStrategy = nil
	t.Create(source)
	catalogs.Shows(catalogs.Subscribe(t.NS), "Ready", "Running", "v1.0.0")
	t.Eventually(func() []string { return t.Names(&corev1.PodList{}, client.InNamespace(catalogs.NS)) }).Should(BeEmpty())
}

func TestATenantGetsNoImageThatOnlyANodesCopyWouldGive(test *testing.T) {
	t := begin(test)
	image := nodesOnly + "/" + t.NS + "/catalog:1"
	t.Must(t.Registry.Catalog(t.Ctx, image, t.Bundle(t.CSV("1.0.0"))))
	tag, err := t.Registry.Locate(image)
	t.Must(err)
	found, err := remote.Head(tag)
	t.Must(err)
	reaches := func(in *T, state, message string, secrets ...string) {
		source := NewSource(in.Meta("catalog"), nodesOnly+"/"+t.NS+"/catalog@"+found.Digest.String())
		source.Spec.UpdateStrategy, source.Spec.Secrets = nil, secrets
		t.Create(source)
		t.Until(source, func(g Gomega) {
			g.Expect(source.Status.GRPCConnectionState).To(HaveField("LastObservedState", state))
			g.Expect(source.Status.Message).To(ContainSubstring(message))
		})
	}
	reaches(t, "READY", "", "pull")
	// From here on the registry refuses everyone, as it would a tenant without the secret.
	t.Must(t.Registry.Remove(t.Ctx, image))
	reaches(t.In(t.Namespace(nil)), "TRANSIENT_FAILURE", "a node cannot run")
}

func TestAnImageWithItsOwnServerRunsAsAPodAndFollowsItsTag(test *testing.T) {
	t := begin(test)
	t.Group(t.NS)
	_, err := t.Registry.Program(t.Ctx, t.CatalogImage(), "davit.dev/davit/test/e2e/catalogserver")
	t.Must(err)
	tag, err := t.Registry.Locate(t.CatalogImage())
	t.Must(err)
	base, err := remote.Image(tag)
	t.Must(err)
	listing := publish.Listing{Repository: "registry.example/" + t.NS}
	release := func(files publish.Files) {
		image, err := listing.Add(files)
		t.Must(err)
		t.Must(t.Registry.Bundle(t.Ctx, image, files))
		content, err := listing.Files(publish.YAMLDocument, ".yaml", nil)
		t.Must(err)
		_, err = t.Registry.PushOnto(t.Ctx, t.CatalogImage(), base, content.Under("database"))
		t.Must(err)
	}
	release(t.Bundle(t.CSV("1.0.0")))
	source := NewSource(t.Meta("catalog"), t.CatalogImage())
	source.Spec.GrpcPodConfig = &olm.GrpcPodConfig{SecurityContextConfig: olm.Restricted, Tolerations: []corev1.Toleration{{Key: "catalogs", Operator: corev1.TolerationOpExists}}}
	t.Create(source)
	t.Until(source, func(g Gomega) {
		g.Expect(source.Status.GRPCConnectionState).NotTo(BeNil())
		t.Expect(source.Status.Message).To(BeEmpty(), "a pod that is starting is no failure")
		g.Expect(source.Status.GRPCConnectionState.LastObservedState).To(Equal("READY"))
	})
	subscription := t.Subscribe(t.NS)
	t.Shows(subscription, "Ready", "Running", "v1.0.0")
	pods := List(t, &corev1.PodList{}, client.InNamespace(t.NS), client.MatchingLabels{"olm.catalogSource": "catalog", "olm.managed": "true"}).Items
	t.Expect(pods).To(ConsistOf(HaveField("Spec.Tolerations", ContainElement(HaveField("Key", "catalogs")))))

	release(t.Bundle(t.CSV("2.0.0", Replaces(t.NS+".v1.0.0"))))
	t.Shows(subscription, "Ready", "Running", "v2.0.0")
}

func TestACatalogAnswersAtItsServiceUnlessItIsPrivate(test *testing.T) {
	t := begin(test)
	t.Group(t.NS)
	origin := t.In(t.Namespace(nil))
	served := origin.Catalog(t.Bundle(t.CSV("1.0.0")))
	reader := func(name string) *olm.CatalogSource {
		source := &olm.CatalogSource{ObjectMeta: t.Meta(name), Spec: olm.CatalogSourceSpec{SourceType: olm.SourceTypeGrpc, Address: "catalog." + origin.NS + ".svc:50051"}}
		t.Create(source)
		return source
	}
	reader("catalog")
	t.Shows(t.Subscribe(t.NS), "Ready", "Running", "v1.0.0")

	t.Edit(served, func() { served.Spec.Secrets = []string{"pull"} })
	late := reader("late")
	t.Until(late, func(g Gomega) {
		g.Expect(late.Status.GRPCConnectionState).To(HaveField("LastObservedState", "TRANSIENT_FAILURE"))
	})
}
