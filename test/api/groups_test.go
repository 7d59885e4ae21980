package api_test

import (
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
)

func targets(t *T, group *operatorsv1.OperatorGroup, want ...string) {
	t.Helper()
	t.Until(group, func(g Gomega) {
		g.Expect(group.Status.LastUpdated).NotTo(BeNil())
		g.Expect(group.Status.Namespaces).To(ConsistOf(want))
	})
}

func marked(t *T, group *operatorsv1.OperatorGroup) func() []string {
	return func() []string {
		return t.Names(&corev1.NamespaceList{}, client.HasLabels{operatorsv1.OperatorGroupLabelPrefix + string(group.UID)})
	}
}

func groupRoles(t *T) func() []rbacv1.ClusterRole {
	return func() []rbacv1.ClusterRole {
		return List(t, &rbacv1.ClusterRoleList{}, client.MatchingLabels{naming.OwnerKind: naming.GroupKind, naming.OwnerNamespace: t.NS}).Items
	}
}

func claims(t *T, group *operatorsv1.OperatorGroup) func() string {
	return func() string { return Get(t, group).Annotations[operatorsv1.OperatorGroupProvidedAPIsAnnotationKey] }
}

func TestAGroupsTargetsFollowItsSpecAndNamespaceLabels(test *testing.T) {
	t := begin(test)
	label := map[string]string{"team": t.NS}
	group := &operatorsv1.OperatorGroup{ObjectMeta: t.Meta("group"), Spec: operatorsv1.OperatorGroupSpec{
		TargetNamespaces: []string{t.NS, "absent"}, Selector: metav1.SetAsLabelSelector(label),
	}}
	t.Create(group)
	targets(t, group, t.NS, "absent")
	t.Eventually(marked(t, group)).Should(ConsistOf(t.NS))

	t.Edit(group, func() { group.Spec.TargetNamespaces = []string{"", "other"} })
	t.Until(group, func(g Gomega) { g.Expect(group.Status.Conditions).To(ConsistOf(HaveField("Type", "InvalidTargets"))) })
	targets(t, group, t.NS, "absent")

	t.Edit(group, func() { group.Spec.TargetNamespaces = nil })
	targets(t, group)
	joined := t.Namespace(label)
	targets(t, group, joined)
	t.Eventually(marked(t, group)).Should(ConsistOf(joined))

	t.Edit(group, func() { group.Spec.Selector = &metav1.LabelSelector{} })
	targets(t, group, "")
	t.Eventually(marked(t, group)).Should(BeEmpty())
}

func TestADeletedGroupTakesOnlyItsOwnRolesAndLabels(test *testing.T) {
	t := begin(test)
	first := t.Group(t.NS)
	second := &operatorsv1.OperatorGroup{ObjectMeta: t.Meta(strings.Repeat("g", 240)), Spec: first.Spec}
	t.Create(second)
	for _, group := range []*operatorsv1.OperatorGroup{first, second} {
		t.Until(group, func(g Gomega) {
			g.Expect(group.Status.Conditions).To(ConsistOf(And(HaveField("Type", "MultipleOperatorGroup"), HaveField("Reason", "MultipleOperatorGroupsFound"))))
		})
		t.Eventually(marked(t, group)).Should(ConsistOf(t.NS))
	}
	t.Eventually(groupRoles(t)).Should(HaveLen(6))

	t.Delete(second)
	t.Eventually(groupRoles(t)).Should(ConsistOf(
		HaveField("Name", "olm.og.group.admin-"+naming.Hash([]byte(t.NS+"/group/admin"))), HaveField("Name", HavePrefix("olm.og.group.edit-")), HaveField("Name", HavePrefix("olm.og.group.view-"))))
	t.Eventually(marked(t, second)).Should(BeEmpty())
	t.Expect(marked(t, first)()).To(ConsistOf(t.NS))
	t.Until(first, func(g Gomega) { g.Expect(first.Status.Conditions).To(BeEmpty()) })

	// Kubernetes' aggregation, which applies, brings back a role that is deleted under its hands.
	revenant := clusterRole("olm.og.gone.edit-"+naming.Hash([]byte(t.NS)), Rule("pods"))
	t.Create(revenant)
	t.Gone(revenant)
}

func TestEachSetOfTargetsNeedsItsInstallModes(test *testing.T) {
	t := begin(test)
	group := t.Group("placeholder")
	csv := t.CSV("1.0.0", Modes())
	t.Create(csv)
	const own, single, multi, all = olm.InstallModeTypeOwnNamespace, olm.InstallModeTypeSingleNamespace, olm.InstallModeTypeMultiNamespace, olm.InstallModeTypeAllNamespaces
	for _, c := range []struct {
		targets        []string
		refused, works []olm.InstallModeType
	}{
		{nil, []olm.InstallModeType{own, single, multi}, []olm.InstallModeType{all}},
		{[]string{t.NS}, []olm.InstallModeType{single, multi, all}, []olm.InstallModeType{own}},
		{[]string{"a"}, []olm.InstallModeType{own, multi, all}, []olm.InstallModeType{single}},
		{[]string{"a", "b"}, []olm.InstallModeType{own, single, all}, []olm.InstallModeType{multi}},
		{[]string{"a", t.NS}, []olm.InstallModeType{multi}, []olm.InstallModeType{multi, own}},
	} {
		t.Edit(group, func() { group.Spec.TargetNamespaces = c.targets })
		t.Edit(csv, func() { Modes(c.refused...)(csv) })
		t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonUnsupportedOperatorGroup)
		t.Until(csv, func(g Gomega) {
			g.Expect(csv.Annotations).To(HaveKeyWithValue("olm.targetNamespaces", strings.Join(c.targets, ",")))
		})
		t.Edit(csv, func() { Modes(c.works...)(csv) })
		t.Reaches(csv, olm.CSVPhaseSucceeded)
	}
}

func TestOfRacingGroupsOneClaimsAnAPIAndTheNextFollowsWhenItGoes(test *testing.T) {
	t := begin(test)
	crd := t.CRD()
	t.Create(crd)
	var csvs []*CSV
	for range 4 {
		in := t.In(t.Namespace(nil))
		targets(t, in.Group(t.NS), t.NS)
		csvs = append(csvs, in.CSV("1.0.0", Owns(crd)))
	}
	t.Create(csvs[0], csvs[1], csvs[2], csvs[3])
	for left := csvs; len(left) > 2; {
		winner := -1
		t.Eventually(func(g Gomega) {
			var losers int
			for i, csv := range left {
				if Get(t, csv).Status.Phase == olm.CSVPhaseSucceeded {
					winner = i
				} else if csv.Status.Reason == olm.CSVReasonInterOperatorGroupOwnerConflict && !t.Exists(app(t.In(csv.Namespace))) {
					losers++
				}
			}
			g.Expect(losers).To(Equal(len(left) - 1))
			g.Expect(winner).NotTo(Equal(-1))
		}).Should(Succeed())
		group := &operatorsv1.OperatorGroup{ObjectMeta: t.In(left[winner].Namespace).Meta("group")}
		t.Expect(claims(t, group)()).To(Equal("Widget.v1." + t.APIGroup()))
		t.Delete(left[winner])
		t.Eventually(claims(t, group)).Should(BeEmpty())
		left = append(left[:winner], left[winner+1:]...)
	}
}

func TestWideningAGroupIntoAnothersClaimFailsItsOwnCSV(test *testing.T) {
	test.Parallel()
	for title, static := range map[string]bool{"dynamic": false, "static": true} {
		test.Run(title, func(test *testing.T) {
			t := begin(test)
			other, key := t.In(t.Namespace(nil)), "Widget.v1."+t.APIGroup()
			t.Create(t.CRD())
			held := &operatorsv1.OperatorGroup{ObjectMeta: other.Meta("group"), Spec: operatorsv1.OperatorGroupSpec{TargetNamespaces: []string{other.NS}, StaticProvidedAPIs: static}}
			held.Annotations = map[string]string{operatorsv1.OperatorGroupProvidedAPIsAnnotationKey: " " + key}
			t.Create(held)
			holder := other.Install("1.0.0", Owns(t.CRD()))
			group := t.Group(t.NS)
			csv := t.Install("1.0.0", Owns(t.CRD()))

			t.Edit(group, func() { group.Spec.TargetNamespaces = []string{t.NS, other.NS} })
			t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonInterOperatorGroupOwnerConflict)
			t.Gone(app(t))
			t.Expect(claims(t, group)()).To(BeEmpty())
			neverFailed(t, holder)

			t.Edit(group, func() { group.Spec.TargetNamespaces = []string{t.NS} })
			t.Reaches(csv, olm.CSVPhaseSucceeded)
		})
	}
}

func TestAStaticGroupsClaimsNeverChange(test *testing.T) {
	t := begin(test)
	other, key := t.In(t.Namespace(nil)), "Widget.v1."+t.APIGroup()
	static := func(in *T, claimed string) *operatorsv1.OperatorGroup {
		group := &operatorsv1.OperatorGroup{ObjectMeta: in.Meta("group"), Spec: operatorsv1.OperatorGroupSpec{TargetNamespaces: []string{t.NS}, StaticProvidedAPIs: true}}
		group.Annotations = map[string]string{operatorsv1.OperatorGroupProvidedAPIsAnnotationKey: claimed}
		t.Create(group)
		return group
	}
	group, csv := static(t, "Other.v1.example.com"), t.CSV("1.0.0", Owns(t.CRD()))
	t.Create(t.CRD(), csv)
	t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonCannotModifyStaticOperatorGroupProvidedAPIs)
	rival := static(other, key)
	t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonInterOperatorGroupOwnerConflict)
	t.Expect(claims(t, group)()).To(Equal("Other.v1.example.com"))

	t.Edit(group, func() { group.Annotations[operatorsv1.OperatorGroupProvidedAPIsAnnotationKey] = key })
	t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonCannotModifyStaticOperatorGroupProvidedAPIs)
	t.Delete(rival)
	t.Reaches(csv, olm.CSVPhaseSucceeded)
}
