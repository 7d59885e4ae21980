package catalogsource

import (
	"context"
	"fmt"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/kube"
)

const (
	imageTemplate     = "olm.catalogImageTemplate"
	templatesResolved = "TemplatesHaveResolved"
	resolvedImage     = "ResolvedImage"
)

// fillTemplate writes the image that a source's template stands for on this cluster. It returns the source, and its conditions.
func (c *controller) fillTemplate(ctx context.Context, source *content.Source) (*content.Source, []metav1.Condition, error) {
	conditions := source.Status.DeepCopy().Conditions
	template := source.Annotations[imageTemplate]
	if template == "" {
		meta.RemoveStatusCondition(&conditions, templatesResolved)
		meta.RemoveStatusCondition(&conditions, resolvedImage)
		return source, conditions, nil
	}
	version, err := c.KubeVersion()
	if err != nil {
		return nil, nil, err
	}
	c.loop.WakeAfter(client.ObjectKeyFromObject(source), kube.VersionMaxAge) // Nothing announces an upgrade of the cluster.
	image := strings.NewReplacer("{kube_major_version}", fmt.Sprint(version.Major), "{kube_minor_version}", fmt.Sprint(version.Minor),
		"{kube_patch_version}", fmt.Sprint(version.Patch)).Replace(template)
	outcome := metav1.Condition{Type: templatesResolved, Status: metav1.ConditionTrue, Reason: "AllTemplatesResolved", Message: "catalog image reference was successfully resolved"}
	if _, invalid := name.ParseReference(image); invalid != nil {
		outcome.Status, outcome.Reason, outcome.Message = metav1.ConditionFalse, "UnableToResolve", fmt.Sprintf("%q is no image reference", image)
	} else {
		source, err = kube.Change(ctx, c.Cluster, kube.Davit, source, func(s *content.Source) { s.Spec.Image = image })
	}
	meta.SetStatusCondition(&conditions, outcome)
	outcome.Type, outcome.Message = resolvedImage, image
	meta.SetStatusCondition(&conditions, outcome)
	return source, conditions, err
}
