package render

import (
	"cmp"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/settings"
)

// Settings are what shapes a Deployment from outside its CSV.
type Settings struct {
	Tuning
	// Proxy holds the cluster's proxy variables.
	Proxy []corev1.EnvVar
	// CAHash is set for a Deployment that serves an API or a webhook.
	CAHash string
}

// Tuning is what a Subscription asks of its operator's Deployments.
type Tuning struct {
	Config  *v1alpha1.SubscriptionConfig `json:"config,omitempty"`
	Patches []settings.Patch             `json:"patches,omitempty"`
}

// tuningKey annotates a Deployment with the Tuning that it was given.
const tuningKey = "davit.dev/tuning"

// TuningOf returns what a Deployment, which may be nil, was last given.
func TuningOf(deployment *appsv1.Deployment) (tuning Tuning) {
	if deployment != nil {
		_ = manifest.Decode([]byte(deployment.Annotations[tuningKey]), &tuning) // Absent for most.
	}
	return tuning
}

// UnusedPatches names what patches are for and a CSV lacks.
func UnusedPatches(csv *v1alpha1.ClusterServiceVersion, patches []settings.Patch) (absent []string) {
	entries := csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs
	for _, patch := range patches {
		at := slices.IndexFunc(entries, func(entry v1alpha1.StrategyDeploymentSpec) bool { return entry.Name == patch.Deployment })
		if at < 0 {
			absent = append(absent, "Deployment "+patch.Deployment)
			continue
		}
		for _, container := range patch.ApplyTo(entries[at].Spec.DeepCopy()) {
			absent = append(absent, "container "+container+" in Deployment "+patch.Deployment)
		}
	}
	return absent
}

// ProxyVariables are the variables that carry a proxy configuration.
var ProxyVariables = []string{"HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"}

// Deployment renders one entry of a CSV's strategy. The order of the steps decides the order of
// lists, which must stay OLM's or a takeover would restart pods.
func Deployment(csv *v1alpha1.ClusterServiceVersion, entry v1alpha1.StrategyDeploymentSpec, settings Settings) *appsv1.Deployment {
	deployment := &appsv1.Deployment{ObjectMeta: owned(csv, entry.Name), Spec: *entry.Spec.DeepCopy()}
	template := &deployment.Spec.Template
	if settings.CAHash != "" {
		mountCertificate(&template.Spec, SecretName(entry.Name))
		template.Annotations = naming.Merge(template.Annotations, map[string]string{naming.CAHash: settings.CAHash})
	}
	template.Annotations = naming.Merge(template.Annotations, csv.Annotations)

	config := cmp.Or(settings.Config.DeepCopy(), &v1alpha1.SubscriptionConfig{})
	if !slices.ContainsFunc(config.Env, func(v corev1.EnvVar) bool { return slices.Contains(ProxyVariables, v.Name) }) {
		config.Env = append(config.Env, settings.Proxy...)
	}
	config.Env = append(config.Env, corev1.EnvVar{Name: "OPERATOR_CONDITION_NAME", Value: csv.Name})
	configure(deployment, config)
	for _, patch := range settings.Patches {
		if patch.Deployment == entry.Name {
			patch.ApplyTo(&deployment.Spec)
		}
	}
	if settings.Config != nil || len(settings.Patches) > 0 {
		deployment.Annotations = naming.Merge(deployment.Annotations, map[string]string{tuningKey: string(naming.JSON(settings.Tuning))})
	}

	deployment.Spec.RevisionHistoryLimit = new(int32(1))
	deployment.Labels = naming.Merge(entry.Label, deployment.Labels, map[string]string{naming.DeploymentHash: naming.HashJSON(deployment.Spec)})
	return deployment
}

// labelled is the metadata of an object that a CSV owns by labels alone.
func labelled(csv metav1.Object, namespace, name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Name: name, Namespace: namespace, Labels: naming.Merge(naming.CSVOwner(csv).Labels(), naming.ComponentLabels(csv))}
}

// owned is the metadata of an object beside a CSV that goes with it.
func owned(csv metav1.Object, name string) metav1.ObjectMeta {
	meta := labelled(csv, csv.GetNamespace(), name)
	meta.OwnerReferences = []metav1.OwnerReference{naming.CSVReference(csv)}
	return meta
}

func configure(deployment *appsv1.Deployment, config *v1alpha1.SubscriptionConfig) {
	template := &deployment.Spec.Template
	pod := &template.Spec
	for i := range pod.Containers {
		container := &pod.Containers[i]
		container.Env = upsert(container.Env, config.Env, func(a, b corev1.EnvVar) bool { return a.Name == b.Name })
		container.EnvFrom = upsert(container.EnvFrom, config.EnvFrom, identical)
		container.VolumeMounts = upsert(container.VolumeMounts, config.VolumeMounts, func(a, b corev1.VolumeMount) bool { return a.Name == b.Name })
		if config.Resources != nil {
			container.Resources = *config.Resources
		}
	}
	pod.Volumes = upsert(pod.Volumes, config.Volumes, sameVolume)
	pod.Tolerations = upsert(pod.Tolerations, config.Tolerations, identical)
	if config.NodeSelector != nil {
		pod.NodeSelector = config.NodeSelector
	}
	pod.Affinity = mergeAffinity(pod.Affinity, config.Affinity)
	deployment.Annotations = naming.Merge(config.Annotations, deployment.Annotations)
	template.Annotations = naming.Merge(config.Annotations, template.Annotations)
}

// upsert replaces in place each item that has a match, and appends the others.
func upsert[T any](list, items []T, match func(a, b T) bool) []T {
	for _, item := range items {
		found := false
		for i := range list {
			if match(list[i], item) {
				list[i], found = item, true
			}
		}
		if !found {
			list = append(list, item)
		}
	}
	return list
}

func identical[T any](a, b T) bool { return equality.Semantic.DeepEqual(a, b) }

func sameVolume(a, b corev1.Volume) bool { return a.Name == b.Name }

func mergeAffinity(own, override *corev1.Affinity) *corev1.Affinity {
	if override == nil {
		return own
	}
	if *override == (corev1.Affinity{}) {
		return nil
	}
	own = cmp.Or(own, &corev1.Affinity{})
	merged := corev1.Affinity{
		NodeAffinity:    overridden(own.NodeAffinity, override.NodeAffinity),
		PodAffinity:     overridden(own.PodAffinity, override.PodAffinity),
		PodAntiAffinity: overridden(own.PodAntiAffinity, override.PodAntiAffinity),
	}
	return overridden(nil, &merged)
}

// overridden keeps own when override is unset, and is nil when override is empty.
func overridden[T any](own, override *T) *T {
	switch {
	case override == nil:
		return own
	case identical(override, new(T)):
		return nil
	}
	return override
}

func mountCertificate(pod *corev1.PodSpec, secret string) {
	pod.ServiceAccountName = serviceAccountOf(*pod)
	for _, place := range []struct{ volume, dir, stem string }{
		{"apiservice-cert", "/apiserver.local.config/certificates", "apiserver"},
		{"webhook-cert", "/tmp/k8s-webhook-server/serving-certs", "tls"},
	} {
		source := &corev1.SecretVolumeSource{SecretName: secret, Items: []corev1.KeyToPath{
			{Key: corev1.TLSCertKey, Path: place.stem + ".crt"}, {Key: corev1.TLSPrivateKeyKey, Path: place.stem + ".key"},
		}}
		pod.Volumes = upsert(pod.Volumes, []corev1.Volume{{Name: place.volume, VolumeSource: corev1.VolumeSource{Secret: source}}}, sameVolume)
		for i := range pod.Containers {
			container := &pod.Containers[i]
			if slices.ContainsFunc(container.VolumeMounts, func(m corev1.VolumeMount) bool { return m.Name == place.volume }) {
				continue
			}
			container.VolumeMounts = upsert(container.VolumeMounts, []corev1.VolumeMount{{Name: place.volume, MountPath: place.dir}},
				func(a, b corev1.VolumeMount) bool { return a.MountPath == b.MountPath })
		}
	}
}

func serviceAccountOf(pod corev1.PodSpec) string {
	return cmp.Or(pod.ServiceAccountName, pod.DeprecatedServiceAccount, "default")
}
