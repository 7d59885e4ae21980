package settings

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"davit.dev/davit/internal/manifest"
)

// Patch changes one Deployment of an operator.
type Patch struct {
	Deployment string           `json:"deployment"`
	Replicas   *int32           `json:"replicas,omitzero"`
	Containers []ContainerPatch `json:"containers,omitzero"`
}

// ContainerPatch changes one container or init container.
type ContainerPatch struct {
	Name string `json:"name"`
	// Args replace the container's arguments, and ExtraArgs follow them.
	Args      []string                     `json:"args,omitzero"`
	ExtraArgs []string                     `json:"extraArgs,omitzero"`
	Resources *corev1.ResourceRequirements `json:"resources,omitzero"`
}

func parsePatches(text string) ([]Patch, error) {
	var patches []Patch
	for document, err := range manifest.Documents(strings.NewReader(text)) {
		if err != nil {
			return nil, err
		}
		if document[0] != '[' {
			return nil, errors.New(`it is not a list, such as [{deployment: NAME, replicas: 2}]`)
		}
		// The lenient decoder below, which takes a number for an argument, bounds no quantity.
		var sizes []struct {
			Containers []struct{ Resources corev1.ResourceRequirements }
		}
		if err := manifest.Decode(document, &sizes); err != nil {
			return nil, err
		}
		var some []Patch
		if err := yaml.UnmarshalStrict(document, &some); err != nil {
			return nil, err
		}
		patches = append(patches, some...)
	}
	for i, patch := range patches {
		switch {
		case patch.Deployment == "":
			return nil, fmt.Errorf("patch %d names no deployment", i+1)
		case patch.Replicas != nil && *patch.Replicas < 0:
			return nil, fmt.Errorf("patch %d has negative replicas", i+1)
		case slices.ContainsFunc(patch.Containers, func(c ContainerPatch) bool { return c.Name == "" }):
			return nil, fmt.Errorf("patch %d has a container without a name", i+1)
		}
	}
	return patches, nil
}

// ApplyTo changes the spec of the patch's Deployment, and returns the names of the containers that it lacks.
func (p Patch) ApplyTo(spec *appsv1.DeploymentSpec) (absent []string) {
	if p.Replicas != nil {
		spec.Replicas = new(*p.Replicas)
	}
	for _, change := range p.Containers {
		container := find(&spec.Template.Spec, change.Name)
		if container == nil {
			absent = append(absent, change.Name)
			continue
		}
		if change.Args != nil {
			container.Args = change.Args
		}
		container.Args = slices.Concat(container.Args, change.ExtraArgs)
		if change.Resources != nil {
			container.Resources = *change.Resources.DeepCopy()
		}
	}
	return absent
}

func find(pod *corev1.PodSpec, name string) *corev1.Container {
	for _, containers := range [][]corev1.Container{pod.Containers, pod.InitContainers} {
		if i := slices.IndexFunc(containers, func(c corev1.Container) bool { return c.Name == name }); i >= 0 {
			return &containers[i]
		}
	}
	return nil
}
