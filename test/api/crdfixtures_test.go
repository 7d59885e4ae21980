package api_test

import (
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync/atomic"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	reviewv1 "k8s.io/api/admission/v1"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"

	. "davit.dev/davit/test/harness"
	"davit.dev/davit/test/transcript"
	"davit.dev/davit/tools/publish"
)

type (
	widgetDefinition = extensionsv1.CustomResourceDefinition
	widgetVersion    = extensionsv1.CustomResourceDefinitionVersion
	widgetSchema     = extensionsv1.JSONSchemaProps
	// widgetSpecs holds the spec of each Widget by its name.
	widgetSpecs map[string]map[string]any
)

// servedWidgets is a version with string fields under spec.
func servedWidgets(version string, fields ...string) widgetVersion {
	served := storedWidgets(version, fields...)
	served.Storage = false
	return served
}

// storedWidgets is a served version that is also the storage version.
func storedWidgets(version string, fields ...string) widgetVersion {
	return NewCRD("", fields, version).Spec.Versions[0]
}

// stubbedV1 is a version that is only still listed: it is not served, and its schema is empty.
func stubbedV1() widgetVersion {
	empty := &extensionsv1.CustomResourceValidation{OpenAPIV3Schema: &widgetSchema{Type: "object"}}
	return widgetVersion{Name: "v1", Schema: empty}
}

// defineWidgets is the test's CRD.
func defineWidgets(t *T, versions ...widgetVersion) *widgetDefinition {
	crd := NewCRD(t.APIGroup(), nil)
	crd.Spec.Versions = versions
	return crd
}

// widgetFields is the map of spec's fields in a CRD's first version. Changing it changes the CRD.
func widgetFields(crd *widgetDefinition) map[string]widgetSchema {
	return crd.Spec.Versions[0].Schema.OpenAPIV3Schema.Properties["spec"].Properties
}

func widgetStorageVersion(crd *widgetDefinition) string {
	at := slices.IndexFunc(crd.Spec.Versions, func(version widgetVersion) bool { return version.Storage })
	return crd.Spec.Versions[at].Name
}

// widgetRelease is what matters here of a release of the test's operator.
type widgetRelease struct {
	versions []widgetVersion
	// converts adds the operand's webhook, which turns v1's spec.colour into v2's spec.color.
	converts bool
}

func plainRelease(versions ...widgetVersion) widgetRelease { return widgetRelease{versions: versions} }

func convertingRelease(versions ...widgetVersion) widgetRelease {
	return widgetRelease{versions: versions, converts: true}
}

func (r widgetRelease) bundle(t *T, release string) publish.Files {
	crd := defineWidgets(t, r.versions...)
	if r.converts {
		return widgetBundle(t, release, crd, Converts(crd))
	}
	return widgetBundle(t, release, crd)
}

// widgetBundle is release 1.0.0, or one that replaces it. It ships a CRD and owns its last version.
func widgetBundle(t *T, release string, crd *widgetDefinition, options ...Option) publish.Files {
	csv := t.CSV(release, append(options, Owns(crd))...)
	if release != "1.0.0" {
		csv.Spec.Replaces = name(t, "1.0.0")
	}
	return t.Bundle(csv, crd)
}

// installFirstWidgetRelease publishes 1.0.0 and 1.1.0, and runs 1.0.0, pinned.
func installFirstWidgetRelease(t *T, first, next publish.Files) {
	t.Helper()
	source := NewSource(t.Meta("catalog"), t.CatalogImage())
	source.Spec.UpdateStrategy = nil
	t.Publish(first, next)
	t.Create(source)
	t.Shows(t.Subscribe(t.NS, "davit.dev/version", "1.0.0"), "Ready", "Running", name(t, "1.0.0"))
	// Widgets that outlived their converter would hold up the deletion of namespaces.
	t.Cleanup(func() {
		widgets := widgetsAPI(t, widgetStorageVersion(Get(t, t.CRD()))).Namespace(t.NS)
		_ = widgets.DeleteCollection(t.Ctx, metav1.DeleteOptions{}, metav1.ListOptions{})
	})
}

// beginWidgetUpgrade lets the operator go to 1.1.0, and returns the plan for that.
func beginWidgetUpgrade(t *T) *olm.InstallPlan {
	t.Helper()
	t.Annotate(t.Subscription(t.NS), "davit.dev/version", "1.1.0")
	return awaitWidgetPlan(t, name(t, "1.1.0"))
}

// awaitWidgetPlan waits for the plan that installs a CSV.
func awaitWidgetPlan(t *T, csv string) *olm.InstallPlan {
	t.Helper()
	plan := &olm.InstallPlan{}
	t.Eventually(func() []olm.InstallPlan { return plans(t) }).
		Should(ContainElement(HaveField("Spec.ClusterServiceVersionNames", ContainElement(csv)), plan))
	return plan
}

// planComesToRest waits for a plan to finish or to ask, so that a wrong outcome fails the test without a timeout.
func planComesToRest(t *T, plan *olm.InstallPlan) {
	t.Helper()
	t.Until(plan, func(g Gomega) {
		g.Expect(plan.Status.Phase).To(BeElementOf(
			olm.InstallPlanPhaseComplete, olm.InstallPlanPhaseFailed, olm.InstallPlanPhaseRequiresApproval,
		), plan.Status.Message)
	})
}

// widgetUpgradeFinishes expects a plan to complete with no question, and 1.1.0 to take the place of 1.0.0.
func widgetUpgradeFinishes(t *T, plan *olm.InstallPlan) {
	t.Helper()
	planComesToRest(t, plan)
	t.Expect(plan.Status.Phase).To(Equal(olm.InstallPlanPhaseComplete), plan.Status.Message)
	t.Succeeds(name(t, "1.1.0"))
	t.Gone(t.CSV("1.0.0"))
}

// widgetsAPI reaches one version without discovery, which lags behind a CRD that changes.
func widgetsAPI(t *T, version string) dynamic.NamespaceableResourceInterface {
	resource := schema.GroupVersionResource{Group: t.APIGroup(), Version: version, Resource: "widgets"}
	return dynamic.NewForConfigOrDie(plane.Config).Resource(resource)
}

// createWidget is strict: a field that the API server does not know is refused, where it would otherwise be pruned.
func createWidget(t *T, version, namespace, name string, spec map[string]any, dryRun ...string) error {
	widget := t.Widget(version, name, "")
	widget.SetNamespace(namespace)
	widget.Object["spec"] = spec
	options := metav1.CreateOptions{FieldValidation: metav1.FieldValidationStrict, DryRun: dryRun}
	_, err := widgetsAPI(t, version).Namespace(namespace).Create(t.Ctx, widget, options)
	return err
}

// storeWidgetSpecs creates Widgets, as soon as the API server takes them.
func storeWidgetSpecs(t *T, version, namespace string, specs widgetSpecs) {
	t.Helper()
	for name, spec := range specs {
		t.Eventually(func() error { return createWidget(t, version, namespace, name, spec) }).Should(Succeed())
	}
}

// numberedWidgetSpecs gives each of a number of Widgets a value of its own in one field.
func numberedWidgetSpecs(count int, field string) widgetSpecs {
	specs := widgetSpecs{}
	for i := range count {
		specs[fmt.Sprintf("widget-%05d", i)] = map[string]any{field: fmt.Sprintf("shade-%05d", i)}
	}
	return specs
}

func patchWidget(t *T, version, name, patch string) error {
	widgets := widgetsAPI(t, version).Namespace(t.NS)
	_, err := widgets.Patch(t.Ctx, name, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
	return err
}

// listWidgetSpecs reads the Widgets of all namespaces through a version.
func listWidgetSpecs(t *T, version string) (widgetSpecs, error) {
	list, err := widgetsAPI(t, version).List(t.Ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	specs := widgetSpecs{}
	for _, widget := range list.Items {
		specs[widget.GetName()], _, _ = unstructured.NestedMap(widget.Object, "spec")
	}
	return specs, nil
}

// widgetLister is listWidgetSpecs for Eventually.
func widgetLister(t *T, version string) func() (widgetSpecs, error) {
	return func() (widgetSpecs, error) { return listWidgetSpecs(t, version) }
}

// readWidgetSpecs is listWidgetSpecs, once the API server answers.
func readWidgetSpecs(t *T, version string) (specs widgetSpecs) {
	t.Helper()
	t.Eventually(func() (err error) {
		specs, err = listWidgetSpecs(t, version)
		return err
	}).Should(Succeed())
	return specs
}

// runOnWidgetOperator runs a command of davit's on the test's operator.
func runOnWidgetOperator(t *T, command string, flags ...string) transcript.Result {
	args := []string{command, t.NS, "-n", t.NS, "--kubeconfig", plane.Kubeconfig, "--timeout=90s"}
	return transcript.Run(nil, append(args, flags...)...)
}

// serveLocalWebhook runs a webhook in this process, and returns its URL and the CA by which the API server trusts it.
func serveLocalWebhook(t *T, handler http.Handler) (url string, ca []byte) {
	server := httptest.NewTLSServer(handler)
	t.Cleanup(server.Close)
	return server.URL, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
}

// writeInterceptor is an admission webhook for one object. It lets a test act at an exact point of a plan, or hold
// the plan there, while other tests go on.
type writeInterceptor struct {
	operation       admissionv1.OperationType
	group, resource string
	namespace, name string
	// dryRun makes such a write as a dry run, by which the webhook is seen to be in force.
	dryRun func() error
	// admit is given the object of each real write before it is stored, and says whether it may be.
	admit func(object []byte) bool
}

func (i writeInterceptor) start(t *T) {
	t.Helper()
	var called atomic.Bool
	url, ca := serveLocalWebhook(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review reviewv1.AdmissionReview
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		called.Store(true)
		review.Response = &reviewv1.AdmissionResponse{
			UID:     review.Request.UID,
			Allowed: *review.Request.DryRun || i.admit(review.Request.Object.Raw),
			Result:  &metav1.Status{Code: http.StatusServiceUnavailable, Message: "the test holds this write"},
		}
		_ = json.NewEncoder(w).Encode(review) // The client has gone.
	}))
	isTheObject := fmt.Sprintf("object.metadata.name == %q && object.metadata.?namespace.orValue('') == %q",
		i.name, i.namespace)
	configuration := &admissionv1.ValidatingWebhookConfiguration{
		ObjectMeta: Named(t.NS),
		Webhooks: []admissionv1.ValidatingWebhook{{
			Name:         "interceptor.example.com",
			ClientConfig: admissionv1.WebhookClientConfig{URL: &url, CABundle: ca},
			Rules: []admissionv1.RuleWithOperations{{
				Operations: []admissionv1.OperationType{i.operation},
				Rule: admissionv1.Rule{
					APIGroups: []string{i.group}, APIVersions: []string{"*"}, Resources: []string{i.resource},
				},
			}},
			MatchConditions:         []admissionv1.MatchCondition{{Name: "the-object", Expression: isTheObject}},
			SideEffects:             new(admissionv1.SideEffectClassNoneOnDryRun),
			TimeoutSeconds:          new(int32(30)),
			AdmissionReviewVersions: []string{"v1"},
		}},
	}
	t.Create(configuration)
	t.Cleanup(func() { t.Delete(configuration) })
	t.Eventually(func() (bool, error) {
		err := i.dryRun()
		return called.Load(), err
	}).Should(BeTrue())
}
