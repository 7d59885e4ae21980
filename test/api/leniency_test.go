package api_test

import (
	"slices"
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"

	"davit.dev/davit/internal/settings"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

func TestAnInvalidPackageIsNamedAndNoOtherCatalogsTakesItsPlace(test *testing.T) {
	t := beginWithGroup(test)
	provider, needy := t.NS+"-provider", t.NS+"-needy"
	provides := func(release string) publish.Files {
		return publish.Bundle(provider, NewCSV(provider, release, Deploys(), Owns(t.CRD())), t.CRD())
	}
	twoInOne := t.Bundle(t.CSV("1.0.0", Deploys()), configMap("first", nil), configMap("second", nil))
	twoInOne["manifests/01.yaml"] = slices.Concat(twoInOne["manifests/01.yaml"], []byte("---\n"), twoInOne["manifests/02.yaml"])
	delete(twoInOne, "manifests/02.yaml")
	// Two heads make a package invalid.
	source := t.Catalog(twoInOne, provides("1.0.0"), provides("2.0.0"), publish.Bundle(needy, NewCSV(needy, "1.0.0", Deploys(), Requires(t.CRD()))))
	others := map[string]*olm.CatalogSource{}
	for _, name := range []string{"b", "a"} {
		others[name] = NewSource(t.Meta(name), "registry.example/"+t.NS+"/other/catalog:1")
		t.Must(t.Registry.Catalog(t.Ctx, others[name].Spec.Image, provides("3.0.0")))
		t.Create(others[name])
	}
	t.Until(source, func(g Gomega) {
		g.Expect(source.Status.Message).To(ContainSubstring(`package "` + provider + `" is invalid`))
	})
	t.Ready(t.Subscribe(t.NS), settings.Running, "")
	t.Expect(t.Exists(&corev1.ConfigMap{ObjectMeta: t.Meta("second")})).To(BeTrue())
	t.Ready(t.Subscribe(needy), settings.CatalogUnreadable, "package "+provider+" is invalid")

	manifest := t.FromYAML(`{apiVersion: packages.operators.coreos.com/v1, kind: PackageManifest, metadata: {name: ` + provider + `}}`)
	comesFrom := func(catalog string) {
		t.Eventually(func(g Gomega) {
			g.Expect(t.Read(manifest)).To(Succeed())
			g.Expect(manifest.GetLabels()).To(HaveKeyWithValue("catalog", catalog))
		}).MustPassRepeatedly(5).Should(Succeed())
	}
	comesFrom("a")
	t.Edit(others["b"], func() { others["b"].Spec.Priority = 1 })
	comesFrom("b")
}
