package settings_test

import (
	"strings"
	"testing"
	"time"

	"github.com/blang/semver/v4"
	. "github.com/onsi/gomega"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/internal/settings"
)

func annotated(pairs ...string) *metav1.ObjectMeta {
	meta := &metav1.ObjectMeta{Generation: 3, Annotations: map[string]string{"example.com/other": "x"}}
	for i := 0; i < len(pairs); i += 2 {
		meta.Annotations[settings.Prefix+pairs[i]] = pairs[i+1]
	}
	return meta
}

func TestSettingsAreReadAndStampedInOneOrder(t *testing.T) {
	g := NewWithT(t)
	meta := annotated("paused", "true", "min-healthy", "10m\n", "on-failure", "rollback", "hold", "false", "downgrade", "allow", "on-delete", "uninstall")
	g.Expect(settings.Of(meta)).To(Equal(settings.Settings{Paused: true, RollBack: true, Downgrade: true, Uninstall: true, MinHealthy: 10 * time.Minute}))
	g.Expect(settings.Stamp(meta)).To(Equal(" (generation 3, downgrade=allow, on-failure=rollback, on-delete=uninstall, hold=false, paused=true, min-healthy=10m\n)"))
	g.Expect(settings.Stamp(annotated())).To(Equal(" (generation 3)"))
}

func TestAMalformedSettingIsNamedAndTheOthersAreRead(t *testing.T) {
	for _, row := range [][3]string{
		{"version", "latest", "is not a version or a range"},
		{"version", "", "is not a version or a range"},
		{"version", strings.Repeat(">1 ", 200), "over the limit"},
		{"pin", "1.0.0", "no such setting"},
		{"hold", "yes", `neither "true" nor "false"`},
		{"min-healthy", "-1s", "not a duration"},
		{"patches", "deployment: app", "not a list"},
		{"patches", "[{deployment: app, image: x}]", `unknown field "image"`},
		{"patches", "[{replicas: 1}]", "names no deployment"},
		{"patches", "[{deployment: app, replicas: -1}]", "negative replicas"},
		{"patches", "[{deployment: app, containers: [{args: []}]}]", "without a name"},
		{"patches", "[{deployment: a, deployment: b}]", "given twice"},
	} {
		read, err := settings.Of(annotated("paused", "true", row[0], row[1]))
		g := NewWithT(t)
		g.Expect(err).To(MatchError(And(ContainSubstring("annotation davit.dev/"+row[0]), ContainSubstring(row[2]))))
		g.Expect(read).To(Equal(settings.Settings{Paused: true}))
	}
}

func TestRanges(t *testing.T) {
	for text, versions := range map[string][2]string{
		"1.2.3":          {"1.2.3 1.2.3+7", "1.2.4 1.2.3-rc.1"},
		"v1.2.3":         {"1.2.3", "1.2.4"},
		"1.2":            {"1.2.0 1.2.9 1.2.1-202401", "1.3.0 1.1.9 1.3.0-202401"},
		"1.2.x":          {"1.2.0 1.2.9", "1.3.0 1.3.0-rc.1"},
		"^1.2":           {"1.2.0 1.9.0", "2.0.0 2.0.0-rc.1 1.1.0"},
		">=1.2.0 <2.0.0": {"1.2.0 1.9.9", "2.0.0 1.1.9"},
		"4.15.0-202401":  {"4.15.0-202401", "4.15.0 4.15.0-202402"},
	} {
		g := NewWithT(t)
		parsed, err := settings.ParseRange(text)
		g.Expect(err).NotTo(HaveOccurred())
		for i, inside := range []bool{true, false} {
			for version := range strings.FieldsSeq(versions[i]) {
				g.Expect(parsed.Has(semver.MustParse(version))).To(Equal(inside), "%s in %s", version, text)
			}
		}
	}
}

func TestPatchesAsPeopleSaveThemChangeWhatTheyName(t *testing.T) {
	g := NewWithT(t)
	text := "\ufeff# more\r\n- deployment: app\r\n  replicas: 2\r\n---\r\n---\r\n- deployment: app\r\n  containers:\r\n" +
		"  - {name: main, extraArgs: [-v]}\r\n  - {name: setup, args: [b], resources: {limits: {memory: 1Gi}}}\r\n  - {name: gone}\r\n"
	read, err := settings.Of(annotated("patches", text))
	g.Expect(err).NotTo(HaveOccurred())
	var spec appsv1.DeploymentSpec
	pod := &spec.Template.Spec
	pod.Containers, pod.InitContainers = []corev1.Container{{Name: "main", Args: []string{"a"}}}, []corev1.Container{{Name: "setup", Args: []string{"a"}}}
	g.Expect(read.Patches[0].ApplyTo(&spec)).To(BeEmpty())
	g.Expect(read.Patches[1].ApplyTo(&spec)).To(ConsistOf("gone"))
	g.Expect(*spec.Replicas).To(BeEquivalentTo(2))
	g.Expect(pod.Containers[0].Args).To(Equal([]string{"a", "-v"}))
	g.Expect(pod.InitContainers[0].Args).To(Equal([]string{"b"}))
	g.Expect(pod.InitContainers[0].Resources.Limits.Memory().String()).To(Equal("1Gi"))
}

func FuzzOf(f *testing.F) {
	f.Add(">=1.2 <2 || ~3.1-a", "- {deployment: a, replicas: 2, containers: [{name: a, args: [1], resources: {limits: {cpu: '1e-3'}}}]}")
	f.Fuzz(func(t *testing.T, version, patches string) {
		found, err := settings.Of(annotated("version", version, "patches", patches))
		if err == nil && found.Range == nil {
			t.Fatalf("the pin %q was passed over", version)
		}
		found.Range.Has(semver.MustParse("1.2.3-a+b"))
		for _, patch := range found.Patches {
			patch.ApplyTo(&appsv1.DeploymentSpec{Template: corev1.PodTemplateSpec{Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "a"}}}}})
		}
	})
}
