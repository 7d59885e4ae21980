package install_test

import (
	"testing"

	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/install"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

func running(namespace, name, pkg string) *kube.CSV {
	csv := &kube.CSV{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
	properties := bundle.PropertyList{Properties: bundle.CSVProperties(csv, pkg)}
	csv.Annotations = map[string]string{naming.Properties: string(naming.JSON(properties))}
	return csv
}

func TestWhoseAnObjectIs(t *testing.T) {
	csvs := []*kube.CSV{running("a", "shop.v1.0.0", "shop"), running("b", "shop.v1.1.0", "shop"), running("a", "till.v1.0.0", "till")}
	find := func(owner naming.Owner) (found []*kube.CSV) {
		for _, csv := range csvs {
			if csv.Name == owner.Name && (owner.Namespace == "" || owner.Namespace == csv.Namespace) {
				found = append(found, csv)
			}
		}
		return found
	}
	const removable, own, foreign = "removable", "own", "foreign"
	ownedBy := func(csv string) string {
		return "namespace: a, ownerReferences: [{kind: ClusterServiceVersion, name: " + csv + "}]"
	}
	for metadata, want := range map[string]string{
		"":                     foreign,
		ownedBy("shop.v1.0.0"): removable,
		ownedBy("till.v1.0.0"): foreign,
		ownedBy("gone.v1.0.0"): removable,
		ownedBy("till.v1.0.0") + ", labels: {operators.coreos.com/shop.a: ''}":          foreign,
		ownedBy("till.v1.0.0") + ", annotations: {davit.dev/hand-over-to: a/shop}":      removable,
		"annotations: {davit.dev/hand-over-to: b/shop}":                                 foreign,
		`annotations: {davit.dev/claims: '{"b/shop.v1.1.0": null}'}`:                    removable,
		`annotations: {davit.dev/claims: '{"a/shop.v1.0.0": null, "*": null}'}`:         foreign,
		`annotations: {davit.dev/claims: 'damaged'}, labels: {olm.owner: shop.v1.0.0}`:  foreign,
		"annotations: {operatorframework.io/installed-alongside-0: c/shop.v0.9.0}":      removable,
		"annotations: {operatorframework.io/installed-alongside-0: c/shop-next.v1.0.0}": foreign,
		"labels: {olm.managed: 'true'}":                                                 foreign,
		"labels: {olm.owner: shop.v1.1.0}":                                              removable,
		"labels: {olm.owner: till.v1.0.0}":                                              foreign,
		"labels: {operators.coreos.com/shop.b: ''}":                                     own,
		"labels: {operators.coreos.com/shop.next.a: ''}":                                foreign,
		"namespace: a, labels: {operators.coreos.com/shop.a: ''}":                       own,
		"namespace: a, labels: {operators.coreos.com/shop.b: ''}":                       foreign,
	} {
		g, object := NewWithT(t), &metav1.ObjectMeta{}
		g.Expect(yaml.Unmarshal([]byte("{"+metadata+"}"), object)).To(Succeed())
		ownership := install.OwnershipOf(object, install.Operator{Namespace: "a", CSV: "shop.v2.0.0", Package: "shop"}, find)
		g.Expect([]bool{ownership.Own, ownership.Removable}).To(Equal([]bool{want != foreign, want == removable}), metadata)
	}
}

func TestConsentCoversJustWhatItNames(t *testing.T) {
	request := install.Request{Annotation: install.MayDrop, Value: `{"fields": {"spec.size": {"a": 2, "b": 1}}, "values": "digest"}`}
	for given, covers := range map[string]bool{
		request.Value: true,
		`{"fields": {"spec.size": {"a": 2, "b": 1}}}`:                       true,
		`{"fields": {"spec.size": {"a": 9, "b": 1}, "spec.x": {"a": 1}}}`:   true,
		`{"fields": {"spec.size": {"a": 2, "b": 1}}, "values": "earlier"}`:  false,
		`{"fields": {"spec.size": {"a": 1, "b": 2}}}`:                       false,
		`{"fields": {"spec.size": {"a": 3}}}`:                               false,
		`{"fields": {"spec.colour": {"a": 2, "b": 1}}, "values": "digest"}`: false,
		"true": false,
		"":     false,
	} {
		crd := &metav1.ObjectMeta{Annotations: map[string]string{install.MayDrop: given}}
		NewWithT(t).Expect(request.IsGivenBy(crd)).To(Equal(covers), given)
	}
}

func TestAScopedGroupsAccountActsUnlessNoTenantChoseTheWrite(t *testing.T) {
	g := NewWithT(t)
	scoped := &operatorsv1.OperatorGroup{ObjectMeta: metav1.ObjectMeta{Namespace: "a"}}
	scoped.Spec.ServiceAccountName = "installer"
	account := kube.Account("a", "installer")
	// The actors are those without and with a global catalog's word.
	for purpose, actors := range map[install.Purpose][2]kube.Actor{
		install.Install:       {account, account},
		install.RemoveOther:   {account, account},
		install.ExtendRights:  {account, kube.Davit},
		install.Adopt:         {account, kube.Davit},
		install.WriteOtherCRD: {account, kube.Davit},
		install.WriteOwnCRD:   {kube.Davit, kube.Davit},
		install.RemoveOwn:     {kube.Davit, kube.Davit},
		install.Publish:       {kube.Davit, kube.Davit},
	} {
		rights := install.RightsUnder(&operatorsv1.OperatorGroup{}, scoped)
		g.Expect(rights.ActorFor(purpose)).To(Equal(actors[0]))
		rights.Vouched = true
		g.Expect(rights.ActorFor(purpose)).To(Equal(actors[1]))
		g.Expect(install.RightsUnder(&operatorsv1.OperatorGroup{}).ActorFor(purpose)).To(Equal(kube.Davit))
	}
}
