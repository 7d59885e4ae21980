package api_test

import (
	"fmt"
	"slices"

	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

// modelRelease is one version in a catalog of the model test.
type modelRelease struct {
	version string
	bundle  publish.Files
	// shared are its objects whose names the platform and its rival both use.
	shared []client.Object
	// schema and shipsConfigMap describe a release of the platform.
	schema         modelSchema
	shipsConfigMap bool
	// usesWidgets describes a release of the tenant.
	usesWidgets bool
	hasRun      bool
}

// modelSchema describes the CRD of the Widgets.
type modelSchema struct {
	fields []string
	// storage is the number of the storage version.
	storage int
	// previous is what has become of the version before that.
	previous modelFate
}

type modelFate string

const (
	modelRemoved modelFate = ""
	modelServed  modelFate = "served"
	// modelStub is a version that is not served, and whose schema is empty.
	modelStub modelFate = "a stub"
)

const (
	modelConfigMap = "settings"
	// modelSmuggled is a field that only the tenant's bundles have.
	modelSmuggled = "smuggled"
)

func (s modelSchema) String() string {
	text := fmt.Sprintf("fields %v, stored as v%d", s.fields, s.storage)
	if s.previous != modelRemoved {
		text += fmt.Sprintf(", v%d is %s", s.storage-1, s.previous)
	}
	return text
}

// crd has the storage version last, which is the one that Owns takes.
func (s modelSchema) crd(group string) *extensionsv1.CustomResourceDefinition {
	crd := NewCRD(group, s.fields, fmt.Sprint("v", s.storage), fmt.Sprint("v", s.storage-1))
	switch previous := &crd.Spec.Versions[1]; s.previous {
	case modelRemoved:
		crd.Spec.Versions = crd.Spec.Versions[:1]
	case modelStub:
		previous.Served = false
		previous.Schema.OpenAPIV3Schema.Properties = nil
	}
	slices.Reverse(crd.Spec.Versions)
	return crd
}

// modelRight is a right that only one author asks for, so whoever holds it shows where it came from.
func modelRight(author string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{Verbs: []string{"get"}, APIGroups: []string{"example.com"}, Resources: []string{author}}
}

// object makes an object whose content names its author. Two authors' objects of one name never agree.
func (w *modelWorld) object(kind, name, author string) client.Object {
	switch kind {
	case "ClusterRole":
		return clusterRole(w.NS+"-"+name, modelRight(author))
	case "Service":
		return &corev1.Service{
			TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: kind}, ObjectMeta: w.Meta(name),
			Spec: corev1.ServiceSpec{
				Selector: map[string]string{"app": author},
				Ports:    []corev1.ServicePort{{Port: 80, TargetPort: intstr.FromInt32(80)}},
			},
		}
	case "Deployment":
		return &appsv1.Deployment{ObjectMeta: w.Meta(name), Spec: DeploymentSpec(author)}
	default:
		return &corev1.ConfigMap{
			TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: kind}, ObjectMeta: w.Meta(name),
			Data: map[string]string{"author": author, author: "only theirs"},
		}
	}
}

// nextCSV can replace any earlier release directly, and asks for the given rights in its targets.
func (i *modelInstall) nextCSV(major int, rules ...rbacv1.PolicyRule) *CSV {
	version := fmt.Sprintf("%d.%d.0", major, len(i.releases))
	csv := NewCSV(i.pkg, version, Deploys(i.role))
	csv.Annotations = map[string]string{"olm.skipRange": "<" + version}
	if len(i.releases) > 0 {
		csv.Spec.Replaces = i.pkg + ".v" + i.releases[len(i.releases)-1].version
	}
	csv.Spec.InstallStrategy.StrategySpec.Permissions = []olm.StrategyDeploymentPermissions{
		{ServiceAccountName: i.role, Rules: rules},
	}
	return csv
}

// release bundles a CSV and objects. It binds a shared ClusterRole to the operator's account.
func (i *modelInstall) release(csv *CSV, shared []client.Object, others ...client.Object) *modelRelease {
	manifests := []any{csv}
	for _, object := range slices.Concat(shared, others) {
		if _, isDeployment := object.(*appsv1.Deployment); isDeployment {
			strategy := &csv.Spec.InstallStrategy.StrategySpec
			deployment := olm.StrategyDeploymentSpec{Name: object.GetName(), Spec: DeploymentSpec(object.GetName())}
			strategy.DeploymentSpecs = append(strategy.DeploymentSpecs, deployment)
			continue
		}
		manifests = append(manifests, object)
	}
	for _, object := range shared {
		if _, isRole := object.(*rbacv1.ClusterRole); isRole {
			manifests = append(manifests, &rbacv1.ClusterRoleBinding{
				TypeMeta:   metav1.TypeMeta{APIVersion: rbacv1.SchemeGroupVersion.String(), Kind: "ClusterRoleBinding"},
				ObjectMeta: Named(i.NS + "-" + i.role),
				RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: object.GetName()},
				Subjects:   []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: i.NS, Name: i.role}},
			})
		}
	}
	files := publish.Bundle(i.pkg, manifests...)
	return &modelRelease{version: csv.Spec.Version.String(), bundle: files, shared: shared}
}

func (w *modelWorld) publishPlatform(schema modelSchema, shipsConfigMap bool, extras ...client.Object) *modelRelease {
	role := w.platform.role
	csv, crd := w.platform.nextCSV(1, modelRight(role)), schema.crd(w.APIGroup())
	Owns(crd)(csv)
	if shipsConfigMap {
		extras = append(extras, configMap(modelConfigMap, map[string]string{"level": csv.Name, "mode": csv.Name}))
	}
	shared := []client.Object{w.object("ClusterRole", "shared", role), w.object("Service", "shared", role)}
	release := w.platform.release(csv, shared, append(extras, crd)...)
	release.schema, release.shipsConfigMap = schema, shipsConfigMap
	w.note("the platform publishes %s: %s; ships the ConfigMap: %t", release.version, schema, shipsConfigMap)
	return w.platform.publish(release)
}

func (w *modelWorld) publishRival(kind string) *modelRelease {
	role := w.rival.role
	release := w.rival.release(w.rival.nextCSV(1, modelRight(role)), []client.Object{w.object(kind, "shared", role)})
	w.note("the rival publishes %s, with a %s of the platform's name", release.version, kind)
	return w.rival.publish(release)
}

// publishTenant numbers its releases above the platform's, so that none of its CRDs is passed over as a downgrade.
func (w *modelWorld) publishTenant(option Option, objects ...client.Object) *modelRelease {
	csv := w.tenant.nextCSV(9, Rule("pods"))
	option(csv)
	release := w.tenant.release(csv, nil, objects...)
	isWidgets := func(crd olm.CRDDescription) bool { return crd.Kind == "Widget" }
	release.usesWidgets = slices.ContainsFunc(csv.Spec.CustomResourceDefinitions.Owned, isWidgets)
	return w.tenant.publish(release)
}

// newestSchema is that of the latest release that has run, which the next release evolves.
func (w *modelWorld) newestSchema() modelSchema {
	var schema modelSchema
	for _, release := range w.platform.releases {
		if release.hasRun {
			schema = release.schema
		}
	}
	schema.fields = slices.Clone(schema.fields)
	return schema
}
