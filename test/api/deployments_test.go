package api_test

import (
	"testing"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
)

func TestADeploymentCarriesItsCSVsMarksAndOverwritesANamesakeThatWasHandedOver(test *testing.T) {
	t := beginWithGroup(test)
	namesake := &appsv1.Deployment{ObjectMeta: t.Meta("app"), Spec: DeploymentSpec("app")}
	namesake.Annotations = map[string]string{"davit.dev/hand-over-to": t.NS + "/" + name(t, "1.0.0")}
	t.Create(namesake)
	csv := t.Install("1.0.0", func(csv *CSV) {
		csv.Annotations = map[string]string{"shared": "csv"}
		csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs[0].Label = map[string]string{"tier": "control"}
		Spec(csv).RevisionHistoryLimit = new(int32(9))
		Spec(csv).Template.Annotations = map[string]string{"shared": "template", "own": "template"}
		Spec(csv).Template.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "OPERATOR_CONDITION_NAME", Value: "other"}}
	})
	deployment := Get(t, app(t))

	want := Spec(csv).DeepCopy()
	want.RevisionHistoryLimit = new(int32(1))
	want.Template.Spec.Containers[0].Env[0].Value = csv.Name
	want.Template.Annotations = map[string]string{
		"shared": "csv", "own": "template", "olm.operatorGroup": "group", "olm.operatorNamespace": t.NS, "olm.targetNamespaces": t.NS,
	}
	t.Expect(deployment.Labels).To(Equal(map[string]string{
		"tier": "control", "olm.managed": "true", "olm.owner": csv.Name, "olm.owner.namespace": t.NS, "olm.owner.kind": "ClusterServiceVersion",
		"olm.deployment-spec-hash": naming.HashJSON(want),
	}))
	t.Expect(deployment.OwnerReferences).To(ConsistOf(naming.CSVReference(csv)))
	t.Expect(deployment.Spec.Template.Annotations).To(Equal(want.Template.Annotations))
	t.Expect(deployment.Spec.Template.Spec.Containers[0].Env).To(Equal(want.Template.Spec.Containers[0].Env))
	t.Expect(deployment.Spec.RevisionHistoryLimit).To(Equal(want.RevisionHistoryLimit))
}

func TestEachFieldOfASubscriptionsConfigIsMergedFromTheFirstRollout(test *testing.T) {
	t := beginWithGroup(test)
	volume := func(name, path string) corev1.Volume {
		return corev1.Volume{Name: name, VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: path, Type: new(corev1.HostPathUnset)}}}
	}
	from := func(name string) corev1.EnvFromSource {
		return corev1.EnvFromSource{ConfigMapRef: &corev1.ConfigMapEnvSource{LocalObjectReference: corev1.LocalObjectReference{Name: name}}}
	}
	tolerate := func(key string) corev1.Toleration {
		return corev1.Toleration{Key: key, Operator: corev1.TolerationOpExists}
	}
	cpu := corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("1")}
	terms := []corev1.PodAffinityTerm{{TopologyKey: "zone"}}
	shape := func(csv *CSV) {
		Spec(csv).Template.Annotations = map[string]string{"own": "csv"}
		Spec(csv).Template.Spec = corev1.PodSpec{
			InitContainers: []corev1.Container{{Name: "init", Image: "init"}},
			Containers: []corev1.Container{{
				Name: "main", Image: "main", Env: []corev1.EnvVar{{Name: "A", Value: "csv"}, {Name: "B", Value: "csv"}}, EnvFrom: []corev1.EnvFromSource{from("a")},
				VolumeMounts: []corev1.VolumeMount{{Name: "a", MountPath: "/csv"}}, Resources: corev1.ResourceRequirements{Limits: cpu},
			}},
			Volumes: []corev1.Volume{volume("a", "/csv")}, Tolerations: []corev1.Toleration{tolerate("a")}, NodeSelector: map[string]string{"a": "csv"},
			Affinity: &corev1.Affinity{
				PodAffinity:     &corev1.PodAffinity{RequiredDuringSchedulingIgnoredDuringExecution: terms},
				PodAntiAffinity: &corev1.PodAntiAffinity{RequiredDuringSchedulingIgnoredDuringExecution: terms},
			},
		}
	}
	first := t.Bundle(t.CSV("1.0.0", shape))
	t.Catalog(first, t.Bundle(t.CSV("2.0.0", shape, Replaces(name(t, "1.0.0")))))
	config := &olm.SubscriptionConfig{
		Env: []corev1.EnvVar{{Name: "C", Value: "config"}, {Name: "A", Value: "config"}}, EnvFrom: []corev1.EnvFromSource{from("a"), from("b")},
		Volumes: []corev1.Volume{volume("a", "/config"), volume("b", "/b")}, VolumeMounts: []corev1.VolumeMount{{Name: "a", MountPath: "/config"}, {Name: "b", MountPath: "/b"}},
		Tolerations: []corev1.Toleration{tolerate("a"), tolerate("b")}, Resources: &corev1.ResourceRequirements{Requests: cpu}, NodeSelector: map[string]string{"b": "config"},
		Affinity: &corev1.Affinity{PodAntiAffinity: &corev1.PodAntiAffinity{}}, Annotations: map[string]string{"own": "config", "added": "config"},
		Selector: metav1.SetAsLabelSelector(map[string]string{"matches": "nothing"}),
	}
	subscription := t.Subscription(t.NS)
	subscription.Spec.Config, subscription.Spec.StartingCSV = config, name(t, "1.0.0")
	t.Create(subscription)
	t.Succeeds(name(t, "2.0.0"))

	deployment := Get(t, app(t))
	t.Expect(deployment.Annotations).To(And(HaveKeyWithValue("deployment.kubernetes.io/revision", "2"), HaveKeyWithValue("added", "config")))
	t.Expect(deployment.Spec.Template.Annotations).To(And(HaveKeyWithValue("own", "csv"), HaveKeyWithValue("added", "config")))
	pod := deployment.Spec.Template.Spec
	t.Expect(pod.Containers[0].Env).To(Equal([]corev1.EnvVar{
		{Name: "A", Value: "config"}, {Name: "B", Value: "csv"}, {Name: "C", Value: "config"}, {Name: "OPERATOR_CONDITION_NAME", Value: name(t, "2.0.0")},
	}))
	t.Expect([]any{pod.Containers[0].EnvFrom, pod.Containers[0].VolumeMounts, pod.Containers[0].Resources, pod.Volumes, pod.Tolerations, pod.NodeSelector}).
		To(Equal([]any{config.EnvFrom, config.VolumeMounts, *config.Resources, config.Volumes, config.Tolerations, config.NodeSelector}))
	t.Expect(pod.Affinity).To(Equal(&corev1.Affinity{PodAffinity: &corev1.PodAffinity{RequiredDuringSchedulingIgnoredDuringExecution: terms}}))
	t.Expect(pod.InitContainers[0].Env).To(BeEmpty())

	t.Edit(subscription, func() { subscription.Spec.Config.Affinity = &corev1.Affinity{} })
	t.Until(deployment, func(g Gomega) { g.Expect(deployment.Spec.Template.Spec.Affinity).To(BeNil()) })
}

func TestTheClustersProxyReachesPodsUnlessTheSubscriptionSetsOne(test *testing.T) {
	t := alone(test)
	t.Group(t.NS)
	t.Catalog(t.Bundle(t.CSV("1.0.0")))
	subscription := t.Subscribe(t.NS)
	t.Succeeds(name(t, "1.0.0"))
	proxy := t.FromYAML(`{apiVersion: config.openshift.io/v1, kind: Proxy, metadata: {name: cluster}, status: {httpProxy: "http://proxy", httpsProxy: ""}}`)
	t.Create(proxy)
	defer t.Delete(proxy)
	deployment := app(t)
	variables := func() []corev1.EnvVar { return Get(t, deployment).Spec.Template.Spec.Containers[0].Env }
	t.Eventually(variables).Should(HaveExactElements(corev1.EnvVar{Name: "HTTP_PROXY", Value: "http://proxy"}, HaveField("Name", "OPERATOR_CONDITION_NAME")))
	t.Edit(subscription, func() { subscription.Spec.Config = &olm.SubscriptionConfig{Env: []corev1.EnvVar{{Name: "NO_PROXY"}}} })
	t.Eventually(variables).Should(HaveExactElements(corev1.EnvVar{Name: "NO_PROXY"}, HaveField("Name", "OPERATOR_CONDITION_NAME")))
}
