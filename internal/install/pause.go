package install

import (
	"context"
	"slices"
	"time"

	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
)

// A value that is written after Davit has looked at the objects, and before the CRD changes, would be dropped unasked.
// So the CRD gets a CEL rule that refuses every write meanwhile. The write that changes the schema also removes that
// rule, so no API server ever has the old schema without it.

// writesPaused annotates a CRD that has the rule.
const writesPaused = "davit.dev/writes-paused"

var refuseAll = extensionsv1.ValidationRule{
	Rule:    "false",
	Message: "Davit is changing this API; try again in a few seconds",
}

// pauseDelay lets every API server learn of the rule, and finish the writes that it had begun. None of them says when
// it has.
const pauseDelay = 2 * time.Second

// WritesArePaused reports whether a CRD refuses writes for a change's sake.
func WritesArePaused(crd metav1.Object) bool { return crd.GetAnnotations()[writesPaused] != "" }

// pauseWrites returns the CRD once nothing can be written to its objects.
func pauseWrites(ctx context.Context, c *kube.Cluster, actor kube.Actor, live *liveCRD) (*liveCRD, error) {
	paused, err := kube.Change(ctx, c, actor, live.CRD, func(edited *crdcheck.CRD) {
		annotate(edited, writesPaused, "true")
		for i := range edited.Spec.Versions {
			refuseWrites(&edited.Spec.Versions[i])
		}
	})
	if err != nil {
		return nil, err
	}
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-time.After(pauseDelay):
	}
	return rereadCRD(ctx, c, live, paused.Generation)
}

// ResumeWrites ends a pause that no change is under way for. One that was refused or interrupted leaves it behind.
func ResumeWrites(ctx context.Context, c *kube.Cluster, name string) error {
	defer lockCRD(name)()
	_, err := readCRD(ctx, c, name)
	return err
}

func resumeWrites(ctx context.Context, c *kube.Cluster, live *liveCRD) error {
	_, err := kube.Change(ctx, c, kube.Davit, live.CRD, func(edited *crdcheck.CRD) {
		unannotate(edited, writesPaused)
		for i := range edited.Spec.Versions {
			acceptWrites(&edited.Spec.Versions[i])
		}
	})
	return err
}

func refuseWrites(version *crdcheck.Version) {
	if version.Schema == nil {
		return
	}
	root := version.Schema.OpenAPIV3Schema
	root.Type = "object" // A rule needs a type, which a schema that takes anything may leave out.
	root.XValidations = append(root.XValidations, refuseAll)
}

func acceptWrites(version *crdcheck.Version) {
	if version.Schema == nil {
		return
	}
	root := version.Schema.OpenAPIV3Schema
	root.XValidations = slices.DeleteFunc(root.XValidations, func(rule extensionsv1.ValidationRule) bool {
		return rule.Message == refuseAll.Message
	})
}
