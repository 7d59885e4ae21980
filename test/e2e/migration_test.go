//go:build e2e

package e2e_test

import (
	"testing"

	. "github.com/onsi/gomega"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"

	. "davit.dev/davit/test/harness"
)

func TestObjectsAreMigratedThroughTheConverterThatAnUpgradeBrings(test *testing.T) {
	t := begin(test)
	t.Group()
	before := NewCRD(t.APIGroup(), []string{"colour", "size"}, "v1")
	after := NewCRD(t.APIGroup(), []string{"color"}, "v2")
	first := t.Bundle(t.CSV("1.0.0", Owns(before)), before)
	t.Catalog(first)
	subscription := t.Subscribe(t.NS)
	t.Ready(subscription, "Running", "v1.0.0")
	widget := t.Widget("v1", "stored", "red")
	widget.Object["spec"].(map[string]any)["size"] = "big"
	t.Create(widget)

	t.Publish(first, t.Bundle(t.CSV("2.0.0", Owns(after), Converts(after), Replaces(t.NS+".v1.0.0")), after))
	t.Ready(subscription, "RequiresApproval", "values of spec.size (1 in "+t.NS+");")
	t.Edit(widget, func() { delete(widget.Object["spec"].(map[string]any), "size") })
	t.Ready(subscription, "Running", "v2.0.0")
	t.Expect(Get(t, after).Status.StoredVersions).To(ConsistOf("v2"))

	csv := t.CSV("2.0.0")
	t.Delete(subscription, csv)
	t.Gone(csv)
	t.Expect(Get(t, after).Spec.Conversion.Strategy).To(Equal(extensionsv1.NoneConverter))
	t.Expect(Get(t, t.Widget("v2", "stored", "")).Object["spec"]).To(Equal(map[string]any{"color": "red"}))
}
