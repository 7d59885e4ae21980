package api_test

import (
	"testing"

	. "github.com/onsi/gomega"
	corev1 "k8s.io/api/core/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"

	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

func TestAUsersCRDIsOnlyEverAddedTo(test *testing.T) {
	test.Parallel()
	status := &extensionsv1.CustomResourceSubresources{Status: &extensionsv1.CustomResourceSubresourceStatus{}}
	for title, differ := range map[string]func(users, bundles *widgetDefinition, csv *CSV){
		"a column": func(users, _ *widgetDefinition, _ *CSV) {
			users.Spec.Versions[0].AdditionalPrinterColumns = []extensionsv1.CustomResourceColumnDefinition{
				{Name: "Colour", Type: "string", JSONPath: ".spec.colour"},
			}
		},
		"a constraint": func(users, _ *widgetDefinition, _ *CSV) {
			widgetFields(users)["colour"] = widgetSchema{Type: "string", Enum: []extensionsv1.JSON{{Raw: []byte(`"red"`)}}}
		},
		"a subresource": func(_, bundles *widgetDefinition, _ *CSV) {
			bundles.Spec.Versions[0].Subresources = status
		},
		"a converter": func(_, bundles *widgetDefinition, csv *CSV) { Converts(bundles)(csv) },
	} {
		test.Run(title, func(test *testing.T) {
			t := begin(test)
			t.Group()
			users, bundles := defineWidgets(t, storedWidgets("v1", "colour")), defineWidgets(t, storedWidgets("v1", "colour", "size"))
			t.Catalog(widgetBundle(t, "1.0.0", bundles, func(csv *CSV) { differ(users, bundles, csv) }))
			t.Create(users)
			t.Ready(t.Subscribe(t.NS), "RequiresApproval", "CustomResourceDefinition "+users.Name+" exists")
			t.Expect(Get(t, users).Generation).To(BeEquivalentTo(1))
			t.Expect(users.Annotations).To(BeEmpty())
		})
	}
}

func TestASecondInstallDoesNotPointASharedBindingAtAnotherRole(test *testing.T) {
	t := beginWithGroup(test)
	second := t.In(t.Namespace(nil))
	second.Group(second.NS)
	release := func(in *T, version, resource string) publish.Files {
		role := t.NS + "-" + resource
		binding := t.FromYAML(`{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: ` + t.NS + `},
			roleRef: {kind: ClusterRole, name: ` + role + `}, subjects: [{kind: ServiceAccount, name: a, namespace: ` + in.NS + `}]}`)
		return t.Bundle(t.CSV(version), clusterRole(role, Rule(resource)), binding.Object)
	}
	t.Catalog(release(t, "1.0.0", "nodes"))
	t.Ready(t.Subscribe(t.NS), "Running", "")

	second.Catalog(release(second, "1.1.0", "secrets"))
	second.Ready(second.Subscribe(t.NS), "RequiresApproval", "is in use by "+t.NS+"/"+name(t, "1.0.0"))
	t.Expect([]bool{t.Can("a", "get", "", "nodes", ""), t.Can("a", "get", "", "secrets", "")}).To(Equal([]bool{true, false}))
}

func TestAHandedOverServiceTakesAPortOfTheSameNameFromTheBundle(test *testing.T) {
	t := beginWithGroup(test)
	withPort := func(port int32) *corev1.Service {
		service := &corev1.Service{ObjectMeta: t.Meta("metrics")}
		service.APIVersion, service.Kind = "v1", "Service"
		service.Spec.Ports = []corev1.ServicePort{{Name: "http", Port: port}}
		return service
	}
	users := withPort(80)
	t.Create(users)
	t.Catalog(t.Bundle(t.CSV("1.0.0"), withPort(81)))
	t.Ready(t.Subscribe(t.NS), "RequiresApproval", "spec.ports")

	t.Expect(runOnWidgetOperator(t, "approve", "--hand-over")).To(HaveField("Code", 0))
	expectNeverDeleted(t, users)
	t.Expect(users.Spec.Ports).To(ConsistOf(HaveField("Port", int32(81))))
}

func TestAPlanStopsAtAUsersSecretThatCouldNeverHoldItsCertificate(test *testing.T) {
	t := beginWithGroup(test)
	t.Create(certificate(t))
	t.Catalog(t.Bundle(t.CSV("1.0.0", validates(t))))
	t.Ready(t.Subscribe(t.NS), "InstallPlanBlocked", "a Secret of another type has the name app-service-cert")
	t.Expect(originals(t)).To(BeEmpty())
}
