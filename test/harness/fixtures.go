package harness

import (
	"slices"

	"github.com/blang/semver/v4"
	"github.com/operator-framework/api/pkg/lib/version"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/yaml"

	"davit.dev/davit/internal/naming"
	"davit.dev/davit/tools/publish"
)

// OperandImage holds test/e2e/operand.
const OperandImage = "registry.example/test/operand:1"

// CSV is a ClusterServiceVersion.
type CSV = v1alpha1.ClusterServiceVersion

// Option shapes a CSV.
type Option func(*CSV)

// NewCSV is a version of an operator with one Deployment, "app", in any install mode.
func NewCSV(pkg, release string, options ...Option) *CSV {
	csv := &CSV{
		TypeMeta:   metav1.TypeMeta{APIVersion: v1alpha1.ClusterServiceVersionAPIVersion, Kind: naming.CSVKind},
		ObjectMeta: metav1.ObjectMeta{Name: pkg + ".v" + release},
		Spec: v1alpha1.ClusterServiceVersionSpec{
			DisplayName: pkg, Version: version.OperatorVersion{Version: semver.MustParse(release)},
			InstallStrategy: v1alpha1.NamedInstallStrategy{StrategyName: v1alpha1.InstallStrategyNameDeployment},
		},
	}
	Modes(v1alpha1.InstallModeTypeOwnNamespace, v1alpha1.InstallModeTypeSingleNamespace, v1alpha1.InstallModeTypeMultiNamespace, v1alpha1.InstallModeTypeAllNamespaces)(csv)
	Deploys("app")(csv)
	for _, option := range options {
		option(csv)
	}
	return csv
}

// CSV is a version of the test's own operator, which is named after its namespace.
func (t *T) CSV(release string, options ...Option) *CSV {
	csv := NewCSV(t.NS, release, options...)
	csv.Namespace = t.NS
	return csv
}

// Install creates a CSV by hand and waits for it to succeed.
func (t *T) Install(release string, options ...Option) *CSV {
	t.Helper()
	csv := t.CSV(release, options...)
	t.Create(csv)
	return t.Succeeds(csv.Name)
}

// Modes sets the supported install modes.
func Modes(modes ...v1alpha1.InstallModeType) Option {
	return func(csv *CSV) {
		csv.Spec.InstallModes = nil
		for _, mode := range modes {
			csv.Spec.InstallModes = append(csv.Spec.InstallModes, v1alpha1.InstallMode{Type: mode, Supported: true})
		}
	}
}

// DeploymentSpec runs one pod that only waits.
func DeploymentSpec(name string) appsv1.DeploymentSpec {
	labels := map[string]string{"app": name}
	return appsv1.DeploymentSpec{
		Selector: &metav1.LabelSelector{MatchLabels: labels},
		Template: corev1.PodTemplateSpec{
			ObjectMeta: metav1.ObjectMeta{Labels: labels},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "main", Image: OperandImage, Args: []string{"idle"}}}},
		},
	}
}

// Deploys sets the Deployments.
func Deploys(names ...string) Option {
	return func(csv *CSV) {
		strategy := &csv.Spec.InstallStrategy.StrategySpec
		strategy.DeploymentSpecs = []v1alpha1.StrategyDeploymentSpec{}
		for _, name := range names {
			strategy.DeploymentSpecs = append(strategy.DeploymentSpecs, v1alpha1.StrategyDeploymentSpec{Name: name, Spec: DeploymentSpec(name)})
		}
	}
}

// Spec is that of a CSV's first Deployment.
func Spec(csv *CSV) *appsv1.DeploymentSpec {
	return &csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs[0].Spec
}

// Replaces names the predecessor.
func Replaces(name string) Option { return func(csv *CSV) { csv.Spec.Replaces = name } }

func describe(crd *extensionsv1.CustomResourceDefinition) v1alpha1.CRDDescription {
	return v1alpha1.CRDDescription{Name: crd.Name, Version: crd.Spec.Versions[len(crd.Spec.Versions)-1].Name, Kind: crd.Spec.Names.Kind}
}

// Owns adds a CRD's last version to the owned ones.
func Owns(crd *extensionsv1.CustomResourceDefinition) Option {
	return func(csv *CSV) {
		csv.Spec.CustomResourceDefinitions.Owned = append(csv.Spec.CustomResourceDefinitions.Owned, describe(crd))
	}
}

// Requires adds a CRD's last version to the required ones.
func Requires(crd *extensionsv1.CustomResourceDefinition) Option {
	return func(csv *CSV) {
		csv.Spec.CustomResourceDefinitions.Required = append(csv.Spec.CustomResourceDefinitions.Required, describe(crd))
	}
}

// Rule lets its holder get a core resource.
func Rule(resource string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{Verbs: []string{"get"}, APIGroups: []string{""}, Resources: []string{resource}}
}

// Account is the service account of Permits and ClusterPermits.
const Account = "operator"

// Permits adds namespaced permissions.
func Permits(rules ...rbacv1.PolicyRule) Option {
	return func(csv *CSV) {
		strategy := &csv.Spec.InstallStrategy.StrategySpec
		strategy.Permissions = append(strategy.Permissions, v1alpha1.StrategyDeploymentPermissions{ServiceAccountName: Account, Rules: rules})
	}
}

// ClusterPermits adds cluster-wide permissions.
func ClusterPermits(rules ...rbacv1.PolicyRule) Option {
	return func(csv *CSV) {
		strategy := &csv.Spec.InstallStrategy.StrategySpec
		strategy.ClusterPermissions = append(strategy.ClusterPermissions, v1alpha1.StrategyDeploymentPermissions{ServiceAccountName: Account, Rules: rules})
	}
}

const operandPort = 8443

// serving makes the first Deployment run the operand's server, and returns its name.
func serving(csv *CSV) string {
	container := &Spec(csv).Template.Spec.Containers[0]
	container.Args = nil
	container.ReadinessProbe = &corev1.Probe{PeriodSeconds: 1, ProbeHandler: corev1.ProbeHandler{
		HTTPGet: &corev1.HTTPGetAction{Path: "/ready", Port: intstr.FromInt32(operandPort), Scheme: corev1.URISchemeHTTPS},
	}}
	return csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs[0].Name
}

// Serves adds an owned API of kind Gadget.
func Serves(group, version string) Option {
	return func(csv *CSV) {
		csv.Spec.APIServiceDefinitions.Owned = append(csv.Spec.APIServiceDefinitions.Owned, v1alpha1.APIServiceDescription{
			Name: "gadgets", Group: group, Version: version, Kind: "Gadget", DeploymentName: serving(csv), ContainerPort: operandPort,
		})
	}
}

func webhook(csv *CSV, kind v1alpha1.WebhookAdmissionType, name, path string) *v1alpha1.WebhookDescription {
	csv.Spec.WebhookDefinitions = append(csv.Spec.WebhookDefinitions, v1alpha1.WebhookDescription{
		Type: kind, GenerateName: name, DeploymentName: serving(csv), ContainerPort: 443, TargetPort: new(intstr.FromInt32(operandPort)), WebhookPath: &path,
		SideEffects: new(admissionv1.SideEffectClassNone), AdmissionReviewVersions: []string{"v1"},
	})
	return &csv.Spec.WebhookDefinitions[len(csv.Spec.WebhookDefinitions)-1]
}

// Admits adds an admission webhook for the creation of a group's resources.
func Admits(kind v1alpha1.WebhookAdmissionType, name, group, resource string) Option {
	return func(csv *CSV) {
		webhook(csv, kind, name, "/admit").Rules = []admissionv1.RuleWithOperations{{
			Operations: []admissionv1.OperationType{admissionv1.Create},
			Rule:       admissionv1.Rule{APIGroups: []string{group}, APIVersions: []string{"v1"}, Resources: []string{resource}},
		}}
	}
}

// Converts adds a conversion webhook, which allows the AllNamespaces mode alone.
func Converts(crd *extensionsv1.CustomResourceDefinition) Option {
	return func(csv *CSV) {
		Modes(v1alpha1.InstallModeTypeAllNamespaces)(csv)
		webhook(csv, v1alpha1.ConversionWebhook, "convert.example.com", "/convert").ConversionCRDs = []string{crd.Name}
	}
}

// NewCRD defines Widgets with string fields under spec, in versions of which the first is stored.
func NewCRD(group string, fields []string, versions ...string) *extensionsv1.CustomResourceDefinition {
	crd := &extensionsv1.CustomResourceDefinition{
		TypeMeta:   metav1.TypeMeta{APIVersion: "apiextensions.k8s.io/v1", Kind: "CustomResourceDefinition"},
		ObjectMeta: Named("widgets." + group),
		Spec: extensionsv1.CustomResourceDefinitionSpec{
			Group: group, Scope: extensionsv1.NamespaceScoped, Names: extensionsv1.CustomResourceDefinitionNames{Plural: "widgets", Kind: "Widget"},
		},
	}
	for i, name := range versions {
		spec := extensionsv1.JSONSchemaProps{Type: "object", Properties: map[string]extensionsv1.JSONSchemaProps{}}
		for _, field := range fields {
			spec.Properties[field] = extensionsv1.JSONSchemaProps{Type: "string"}
		}
		crd.Spec.Versions = append(crd.Spec.Versions, extensionsv1.CustomResourceDefinitionVersion{
			Name: name, Served: true, Storage: i == 0, Schema: &extensionsv1.CustomResourceValidation{
				OpenAPIV3Schema: &extensionsv1.JSONSchemaProps{Type: "object", Properties: map[string]extensionsv1.JSONSchemaProps{"spec": spec}},
			},
		})
	}
	return crd
}

// OpenCRD defines a kind that takes any content.
func OpenCRD(group, kind, plural string, scope extensionsv1.ResourceScope) *extensionsv1.CustomResourceDefinition {
	crd := NewCRD(group, nil, "v1")
	crd.Name, crd.Spec.Scope, crd.Spec.Names = plural+"."+group, scope, extensionsv1.CustomResourceDefinitionNames{Kind: kind, Plural: plural}
	crd.Spec.Versions[0].Schema.OpenAPIV3Schema = &extensionsv1.JSONSchemaProps{Type: "object", XPreserveUnknownFields: new(true)}
	return crd
}

// FromYAML reads an object and puts it in the test's namespace.
func (t *T) FromYAML(text string) *unstructured.Unstructured {
	t.Helper()
	object := &unstructured.Unstructured{}
	t.Must(yaml.Unmarshal([]byte(text), &object.Object))
	object.SetNamespace(t.NS)
	return object
}

// APIGroup is the test's own.
func (t *T) APIGroup() string { return t.NS + ".example.com" }

// CRD defines the test's Widgets, in v1 unless versions are given.
func (t *T) CRD(versions ...string) *extensionsv1.CustomResourceDefinition {
	if len(versions) == 0 {
		versions = []string{"v1"}
	}
	return NewCRD(t.APIGroup(), []string{"colour", "color"}, versions...)
}

// Widget is one of the test's Widgets.
func (t *T) Widget(version, name, colour string) *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": t.APIGroup() + "/" + version, "kind": "Widget",
		"metadata": map[string]any{"namespace": t.NS, "name": name}, "spec": map[string]any{"colour": colour},
	}}
}

// Group makes the namespace's OperatorGroup. With no targets it has all namespaces.
func (t *T) Group(targets ...string) *operatorsv1.OperatorGroup {
	t.Helper()
	group := &operatorsv1.OperatorGroup{ObjectMeta: t.Meta("group"), Spec: operatorsv1.OperatorGroupSpec{TargetNamespaces: slices.Clone(targets)}}
	t.Create(group)
	return group
}

// NewSource is a CatalogSource of an image, polled each second.
func NewSource(meta metav1.ObjectMeta, image string) *v1alpha1.CatalogSource {
	return &v1alpha1.CatalogSource{ObjectMeta: meta, Spec: v1alpha1.CatalogSourceSpec{
		SourceType: v1alpha1.SourceTypeGrpc, Image: image, UpdateStrategy: &v1alpha1.UpdateStrategy{RegistryPoll: &v1alpha1.RegistryPoll{RawInterval: "1s"}},
	}}
}

// CatalogImage is where Publish pushes.
func (t *T) CatalogImage() string { return "registry.example/" + t.NS + "/catalog:latest" }

// Publish pushes the test's catalog, replacing what it held.
func (t *T) Publish(bundles ...publish.Files) {
	t.Helper()
	t.Must(t.Registry.Catalog(t.Ctx, t.CatalogImage(), bundles...))
}

// Catalog publishes bundles and makes CatalogSource "catalog" of them.
func (t *T) Catalog(bundles ...publish.Files) *v1alpha1.CatalogSource {
	t.Helper()
	t.Publish(bundles...)
	source := NewSource(t.Meta("catalog"), t.CatalogImage())
	t.Create(source)
	return source
}

// Bundle is a bundle of the test's own package.
func (t *T) Bundle(objects ...any) publish.Files { return publish.Bundle(t.NS, objects...) }

// Subscription is to a package of the test's catalog.
func (t *T) Subscription(pkg string) *v1alpha1.Subscription {
	return &v1alpha1.Subscription{ObjectMeta: t.Meta(pkg), Spec: &v1alpha1.SubscriptionSpec{
		CatalogSource: "catalog", CatalogSourceNamespace: t.NS, Package: pkg, Channel: publish.Channel,
	}}
}

// Subscribe creates a Subscription, with annotations as keys and values in turn.
func (t *T) Subscribe(pkg string, annotations ...string) *v1alpha1.Subscription {
	t.Helper()
	subscription := t.Subscription(pkg)
	annotate(subscription, annotations)
	t.Create(subscription)
	return subscription
}
