package lint

import (
	"context"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/blang/semver/v4"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"k8s.io/apiextensions-apiserver/pkg/apis/apiextensions"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	crdvalidation "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/resolve"
)

func bundleFindings(files fs.FS) []Finding {
	report, metadata := bundle.Inspect(files), bundle.InspectMetadata(files)
	l := &linter{faults: slices.Concat(report.Faults, metadata.Faults)}
	in := func(name string) manifest.Place { return manifest.Place{File: path.Join(metadata.Dir, name), Line: 1} }
	if metadata.Package == "" && len(metadata.Faults) == 0 {
		l.fail(in("annotations.yaml"), "annotations", "annotation %s must name the package", bundle.PackageKey)
	}
	for i, property := range metadata.Properties {
		at, field := in("dependencies.yaml"), fmt.Sprint("dependencies.", i)
		if i >= metadata.Dependencies {
			at, field = in("properties.yaml"), fmt.Sprint("properties.", i-metadata.Dependencies)
		}
		if err := resolve.Malformed(property); err != nil {
			l.fail(at, field, "the requirement is malformed: %w", err)
		}
	}
	l.content(report)
	return l.findings(files)
}

func (l *linter) content(report *bundle.Report) {
	seen, crds := sets.New[string](), map[string]*unstructured.Unstructured{}
	for _, object := range report.Objects {
		at, name := report.Places[object], object.GetKind()+" "+object.GetName()
		if !plan.Installable.Has(plan.StepKind(object)) {
			l.fail(at, "kind", "a bundle cannot install %s", name)
		}
		if seen.Has(name) {
			l.warn(at, "metadata.name", "%s is in the bundle twice, and only the first is installed", name)
		}
		if seen.Insert(name); object.GetKind() == bundle.CRDKind {
			crds[object.GetName()] = object
			l.crd(object, at)
		}
	}
	csv := report.CSV
	if csv == nil {
		return
	}
	at := report.Places[csv]
	for i, owned := range csv.Spec.CustomResourceDefinitions.Owned {
		field := fmt.Sprint("spec.customresourcedefinitions.owned.", i)
		// A manifest that does not parse may well be the missing one.
		if crd := crds[owned.Name]; crd == nil && len(report.Faults) == 0 {
			l.fail(at, field, "the bundle lacks the owned CRD %s", owned.Name)
		} else if crd != nil && !slices.ContainsFunc(bundle.CRDAPIs(crd), func(api bundle.API) bool { return api.Version == owned.Version }) {
			l.fail(at, field, "CRD %s has no version %q", owned.Name, owned.Version)
		}
	}
	if _, err := report.Properties(""); err != nil {
		l.fail(at, "metadata.annotations", "%w", err)
	}
	l.identity(csv, at)
	l.strategy(csv, at)
}

// crd applies the API server's own validation.
func (l *linter) crd(object *unstructured.Unstructured, at manifest.Place) {
	if object.GetAPIVersion() != extensionsv1.SchemeGroupVersion.String() {
		l.fail(at, "apiVersion", "CRD %s has apiVersion %s, which Kubernetes has not served since 1.22", object.GetName(), object.GetAPIVersion())
		return
	}
	var external extensionsv1.CustomResourceDefinition
	var internal apiextensions.CustomResourceDefinition
	err := runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &external)
	if err == nil {
		external.Status = extensionsv1.CustomResourceDefinitionStatus{}
		extensionsv1.SetObjectDefaults_CustomResourceDefinition(&external)
		err = extensionsv1.Convert_v1_CustomResourceDefinition_To_apiextensions_CustomResourceDefinition(&external, &internal, nil)
	}
	if err != nil {
		l.fail(at, "kind", "CRD %s is malformed: %w", object.GetName(), err)
		return
	}
	internal.Namespace = ""
	for _, fault := range crdvalidation.ValidateCustomResourceDefinition(context.Background(), &internal) {
		// The status is the server's to write, and Davit replaces a placeholder for a conversion webhook.
		if strings.HasPrefix(fault.Field, "status") || strings.HasPrefix(fault.Field, "spec.conversion") {
			continue
		}
		// The internal form hoists a schema that all versions share.
		field := strings.Replace(fault.Field, "spec.validation.", "spec.versions[0].schema.", 1)
		l.fail(at, strings.NewReplacer("[", ".", "]", "").Replace(field), "CRD %s: %s: %s: %s", object.GetName(), field, fault.Type, fault.Detail)
	}
}

func (l *linter) identity(csv *v1alpha1.ClusterServiceVersion, at manifest.Place) {
	if len(validation.IsDNS1123Subdomain(csv.Name)) > 0 {
		l.fail(at, "metadata.name", "%q is no valid name for a ClusterServiceVersion", csv.Name)
	}
	if csv.Spec.Version.Equals(semver.Version{}) {
		l.warn(at, "spec.version", "spec.version is missing or 0.0.0")
	}
	if csv.Spec.Replaces == csv.Name {
		l.fail(at, "spec.replaces", "%s replaces itself", csv.Name)
	}
	if text := csv.Annotations["olm.skipRange"]; text != "" {
		if _, err := semver.ParseRange(text); err != nil {
			l.fail(at, "metadata.annotations", "annotation olm.skipRange: %w", err)
		}
	}
	if _, err := semver.ParseTolerant(csv.Spec.MinKubeVersion); err != nil && csv.Spec.MinKubeVersion != "" {
		l.fail(at, "spec.minKubeVersion", "minKubeVersion %q is no version", csv.Spec.MinKubeVersion)
	}
	if _, err := v1alpha1.NewInstallModeSet(csv.Spec.InstallModes); err != nil {
		l.fail(at, "spec.installModes", "%w", err)
	} else if !slices.ContainsFunc(csv.Spec.InstallModes, func(mode v1alpha1.InstallMode) bool { return mode.Supported }) {
		l.fail(at, "spec.installModes", "no install mode is supported")
	}
}

func (l *linter) strategy(csv *v1alpha1.ClusterServiceVersion, at manifest.Place) {
	if name := csv.Spec.InstallStrategy.StrategyName; name != v1alpha1.InstallStrategyNameDeployment {
		l.fail(at, "spec.install.strategy", "the install strategy is %q, and must be %q", name, v1alpha1.InstallStrategyNameDeployment)
	}
	deployments := sets.New[string]()
	for i, entry := range csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs {
		field, pod := fmt.Sprint("spec.install.spec.deployments.", i), entry.Spec.Template
		if deployments.Has(entry.Name) || len(validation.IsDNS1123Subdomain(entry.Name)) > 0 {
			l.fail(at, field+".name", "Deployment name %q is invalid or used twice", entry.Name)
		}
		deployments.Insert(entry.Name)
		if selector, err := metav1.LabelSelectorAsSelector(entry.Spec.Selector); err != nil || selector.Empty() || !selector.Matches(labels.Set(pod.Labels)) {
			l.fail(at, field+".spec.selector", "Deployment %s needs a selector that matches its pods' labels", entry.Name)
		}
		if len(pod.Spec.Containers) == 0 {
			l.fail(at, field+".spec.template.spec", "Deployment %s has no container", entry.Name)
		}
		for j, container := range pod.Spec.Containers {
			if container.Name == "" || container.Image == "" {
				l.fail(at, fmt.Sprint(field, ".spec.template.spec.containers.", j), "a container of Deployment %s lacks its name or its image", entry.Name)
			}
		}
	}
	if err := render.CheckWebhooks(csv); err != nil {
		l.fail(at, "spec.webhookdefinitions", "%w", err)
	}
	for i, webhook := range csv.Spec.WebhookDefinitions {
		field := fmt.Sprint("spec.webhookdefinitions.", i)
		if !deployments.Has(webhook.DeploymentName) {
			l.fail(at, field+".deploymentName", "webhook %s names Deployment %q, which the CSV lacks", webhook.GenerateName, webhook.DeploymentName)
		}
		if err := render.CheckConversion(csv, webhook); err != nil && webhook.Type == v1alpha1.ConversionWebhook {
			l.fail(at, field, "%w", err)
		}
	}
	for i, api := range csv.Spec.APIServiceDefinitions.Owned {
		if !deployments.Has(api.DeploymentName) {
			l.fail(at, fmt.Sprint("spec.apiservicedefinitions.owned.", i), "API %s names Deployment %q, which the CSV lacks", api.GetName(), api.DeploymentName)
		}
	}
}
