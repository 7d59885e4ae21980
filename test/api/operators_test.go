package api_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/client-go/rest"

	"davit.dev/davit/internal/certs"
	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
)

func kinds(t *T, operator *operatorsv1.Operator) func() []string {
	return func() (listed []string) {
		if t.Read(operator) == nil && operator.Status.Components != nil {
			for _, ref := range operator.Status.Components.Refs {
				listed = append(listed, ref.Kind)
			}
		}
		return listed
	}
}

func TestAnOperatorListsAnInstallAndGoesWithItsLastComponent(test *testing.T) {
	t := beginWithGroup(test)
	bundle := func(release string, options ...Option) map[string][]byte {
		return t.Bundle(t.CSV(release, append(options, Owns(t.CRD()), Permits(Rule("pods")))...), t.CRD(), configMap("settings", nil))
	}
	t.Catalog(bundle("1.0.0"), bundle("2.0.0", Replaces(name(t, "1.0.0"))))
	subscription := t.Subscription(t.NS)
	subscription.Spec.StartingCSV = name(t, "1.0.0")
	t.Create(subscription)
	t.Shows(subscription, "Ready", "Running", name(t, "2.0.0"))

	operator := &operatorsv1.Operator{ObjectMeta: Named(t.NS + "." + t.NS)}
	want := []string{"ClusterServiceVersion", "ConfigMap", "CustomResourceDefinition", "Deployment", "InstallPlan", "OperatorCondition", "Role", "RoleBinding", "ServiceAccount", "Subscription"}
	t.Eventually(kinds(t, operator)).Should(Equal(want))
	refs := operator.Status.Components.Refs
	t.Expect(refs[0].Conditions).To(ConsistOf(And(HaveField("Type", BeEquivalentTo("Succeeded")), HaveField("Reason", "InstallSucceeded"))))
	t.Expect(refs[slices.Index(want, "CustomResourceDefinition")].Conditions).To(ContainElement(HaveField("Type", BeEquivalentTo("Established"))))
	t.Expect(operator.Status.Components.LabelSelector.MatchExpressions).To(ConsistOf(HaveField("Key", "operators.coreos.com/"+operator.Name)))
	t.Returns(operator)

	t.Delete(subscription, t.Succeeds(name(t, "2.0.0")))
	t.Eventually(kinds(t, operator)).Should(Equal([]string{"CustomResourceDefinition"}))
	t.Delete(t.CRD())
	t.Gone(operator)
}

func TestAUsersOperatorListsWhatTheyLabelAndStaysWhenEmpty(test *testing.T) {
	t := beginWithGroup(test)
	operator, label := &operatorsv1.Operator{ObjectMeta: Named(t.NS)}, map[string]string{naming.ComponentLabel(t.NS): ""}
	secret, unmanaged := &corev1.Secret{ObjectMeta: t.Meta("listed")}, &corev1.ConfigMap{ObjectMeta: t.Meta("unlisted")}
	secret.Labels, unmanaged.Labels = label, label
	t.Create(operator, secret, unmanaged)
	t.Eventually(kinds(t, operator)).Should(Equal([]string{"Secret"}))

	csv := t.Install("1.0.0")
	t.Edit(csv, func() { csv.Labels = label })
	t.Eventually(kinds(t, operator)).Should(Equal([]string{"ClusterServiceVersion", "Deployment", "OperatorCondition", "Secret"}))

	t.Delete(csv)
	t.Edit(secret, func() { secret.Labels = nil })
	t.Eventually(kinds(t, operator)).Should(BeEmpty())
	t.Consistently(t.Exists).WithArguments(operator).Should(BeTrue())
}

// manyComponentLabels are 200 labels of Operators whose names end in the test's namespace.
func manyComponentLabels(t *T, prefix string) map[string]string {
	labels := map[string]string{}
	for i := range 200 {
		labels[naming.ComponentLabel(fmt.Sprintf("%s-%d.%s", prefix, i, t.NS))] = ""
	}
	return labels
}

func operatorsOf(t *T) func() []string {
	return func() []string {
		isForeign := func(name string) bool { return !strings.HasSuffix(name, "."+t.NS) }
		return slices.DeleteFunc(t.Names(&operatorsv1.OperatorList{}), isForeign)
	}
}

func TestATenantsLabelsMakeNoOperatorAndKeepNone(test *testing.T) {
	t := beginWithGroup(test)
	operator := &operatorsv1.Operator{ObjectMeta: Named(t.NS + "." + t.NS)}
	secret := &corev1.Secret{ObjectMeta: t.Meta("labelled")}
	secret.Labels = naming.Merge(manyComponentLabels(t, "secret"), naming.PackageLabels(t.NS, t.NS))
	subscription := t.Subscription(t.NS)
	subscription.Labels = manyComponentLabels(t, "subscription")
	t.Create(secret, subscription)
	t.Eventually(kinds(t, operator)).Should(Equal([]string{"Secret", "Subscription"}))
	t.Consistently(operatorsOf(t)).Should(ConsistOf(operator.Name))

	t.Delete(subscription)
	t.Gone(operator)
}

func TestABundlesLabelsMakeNoOperators(test *testing.T) {
	t := beginWithGroup(test)
	crd := t.CRD()
	csv := t.CSV("1.0.0", Owns(crd))
	crd.Labels, csv.Labels = manyComponentLabels(t, "crd"), manyComponentLabels(t, "csv")
	t.Catalog(t.Bundle(csv, crd))
	t.Subscribe(t.NS)
	operator := &operatorsv1.Operator{ObjectMeta: Named(t.NS + "." + t.NS)}
	t.Eventually(kinds(t, operator)).Should(ContainElements("CustomResourceDefinition", "Deployment"))
	t.Consistently(operatorsOf(t)).Should(ConsistOf(operator.Name))
}

func TestALabelledCSVOrClusterScopedObjectGetsAnOperator(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.CSV("1.0.0")
	csv.Labels = naming.PackageLabels("csv", t.NS)
	t.Create(csv)
	namespace := &corev1.Namespace{ObjectMeta: Named(t.NS)}
	t.Edit(namespace, func() { namespace.Labels[naming.ComponentLabel("namespace."+t.NS)] = "" })
	t.Eventually(operatorsOf(t)).Should(ConsistOf("csv."+t.NS, "namespace."+t.NS))
}

func scrape(path string) func(Gomega) string {
	return func(g Gomega) string {
		response, err := http.Get("http://" + plane.Davit.MetricsAddress + path)
		g.Expect(err).NotTo(HaveOccurred())
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		g.Expect(err).NotTo(HaveOccurred())
		return string(body)
	}
}

func TestMetricsDescribeObjectsWhileTheyExist(test *testing.T) {
	t := beginWithGroup(test)
	// The API server warns of a secret that has no valid key pair.
	warned := t.FromYAML(`{apiVersion: v1, kind: Secret, metadata: {name: warned}, type: kubernetes.io/tls, stringData: {tls.crt: x, tls.key: x}}`).Object
	source := t.Catalog(t.Bundle(t.CSV("1.0.0")), t.Bundle(t.CSV("2.0.0", Replaces(name(t, "1.0.0"))), warned))
	subscription := t.Subscription(t.NS)
	subscription.Spec.StartingCSV = name(t, "1.0.0")
	stuck := t.CSV("0.0.0", Deploys("stuck"), Requires(t.CRD()), func(csv *CSV) { csv.Name = "stuck" })
	t.Create(subscription, stuck)
	csv := t.Succeeds(name(t, "2.0.0"))

	for _, line := range []string{
		`csv_count [1-9]`, `install_plan_count [1-9]`, `subscription_count [1-9]`, `catalog_source_count [1-9]`, `csv_upgrade_count [1-9]`, `installplan_warnings_total [1-9]`,
		`csv_succeeded{name="` + csv.Name + `",namespace="` + t.NS + `",version="2.0.0"} 1`,
		`csv_succeeded{name="stuck",namespace="` + t.NS + `",version="0.0.0"} 0`,
		`csv_abnormal{name="stuck",namespace="` + t.NS + `",phase="Pending",reason="RequirementsNotMet",version="0.0.0"} 1`,
		`catalogsource_ready{name="catalog",namespace="` + t.NS + `"} 1`,
		`catalog_source_snapshots_total{name="catalog",namespace="` + t.NS + `"} 1`,
		`subscription_sync_total{approval="",channel="stable",installed="` + csv.Name + `",name="` + t.NS + `",package="` + t.NS + `"} [1-9]`,
		`olm_resolution_duration_seconds{outcome="succeeded",quantile="0.95"} `,
	} {
		t.Eventually(scrape("/metrics")).Should(MatchRegexp("(?m)^" + line))
	}
	t.Eventually(scrape("/healthz")).Should(Equal("ok"))
	t.Eventually(t.Events).WithArguments(t.Plan(subscription, olm.InstallPlanPhaseComplete)).Should(ContainElement(HavePrefix("Warning AppliedWithWarnings: 1 warning(s)")))
	t.Delete(subscription, source, csv, stuck)
	t.Eventually(scrape("/metrics")).ShouldNot(ContainSubstring(t.NS))
}

func TestMetricsOverTLSAreForAuthorizedClientsAlone(test *testing.T) {
	t := alone(test)
	serving, err := certs.Issue([]string{"davit"}, time.Now(), time.Now().Add(time.Hour))
	t.Must(err)
	plain, dir := plane.Davit, t.TempDir()
	t.Must(errors.Join(os.WriteFile(dir+"/cert", serving.Cert, 0o600), os.WriteFile(dir+"/key", serving.Key, 0o600)))
	options := plain
	options.TLSCert, options.TLSKey = dir+"/cert", dir+"/key"
	restartDavit(t, options)

	account, token := &corev1.ServiceAccount{ObjectMeta: t.Meta(Account)}, &authenticationv1.TokenRequest{}
	t.Create(account)
	grantEverywhere(t, Account, rbacv1.PolicyRule{Verbs: []string{"get"}, NonResourceURLs: []string{"/metrics"}})
	t.Must(t.Client.SubResource("token").Create(t.Ctx, account, token))
	status := func(path, token string) (int, error) {
		web, err := rest.HTTPClientFor(&rest.Config{BearerToken: token, TLSClientConfig: rest.TLSClientConfig{CAData: serving.CA, ServerName: "davit"}})
		t.Must(err)
		response, err := web.Get("https://" + plain.MetricsAddress + path)
		if err != nil {
			return 0, err
		}
		return response.StatusCode, response.Body.Close()
	}
	t.Eventually(status).WithArguments("/healthz", "").Should(Equal(http.StatusOK))
	t.Expect(status("/metrics", "")).To(Equal(http.StatusUnauthorized))
	t.Expect(status("/metrics", token.Status.Token)).To(Equal(http.StatusOK))
}
