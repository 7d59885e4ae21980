package api_test

import (
	"slices"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/certs"
	"davit.dev/davit/internal/naming"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/test/operand"
)

func apiService(t *T) *registrationv1.APIService {
	return &registrationv1.APIService{ObjectMeta: Named("v1." + t.APIGroup())}
}

func certificate(t *T) *corev1.Secret { return &corev1.Secret{ObjectMeta: t.Meta("app-service-cert")} }

func validating(t *T, csv *CSV) []admissionv1.ValidatingWebhookConfiguration {
	return List(t, &admissionv1.ValidatingWebhookConfigurationList{}, ownedBy(csv)).Items
}

func validates(t *T) Option {
	return Admits(olm.ValidatingAdmissionWebhook, "v.example.com", t.APIGroup(), "widgets")
}

func TestAnOwnedAPIGetsEachOfItsObjectsAndLosesThemWithItsCSV(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.Install("1.0.0", Deploys(t.NS), Serves(t.APIGroup(), "v1"), Serves(t.APIGroup(), "v1"), validates(t), func(csv *CSV) {
		csv.Spec.APIServiceDefinitions.Owned[1].Name, csv.Spec.APIServiceDefinitions.Owned[1].Kind = "gizmos", "Gizmo"
		pod := &Spec(csv).Template.Spec
		pod.Volumes = []corev1.Volume{{Name: "placeholder"}}
		pod.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "placeholder", MountPath: "/tmp/k8s-webhook-server/serving-certs"}}
	})
	stem, subjects := t.NS+"-service", []rbacv1.Subject{{Kind: "ServiceAccount", Name: "default", Namespace: t.NS}}
	service := Get(t, &corev1.Service{ObjectMeta: t.Meta(stem)})
	t.Expect(service.Spec.Selector).To(Equal(Spec(csv).Selector.MatchLabels))
	t.Expect(service.Spec.Ports).To(ConsistOf(And(HaveField("Name", "443"), HaveField("TargetPort.IntVal", int32(8443))), HaveField("Name", "8443")))

	secret := Get(t, &corev1.Secret{ObjectMeta: t.Meta(stem + "-cert")})
	ca := secret.Data["olmCAKey"]
	t.Expect(secret.Type).To(Equal(corev1.SecretTypeTLS))
	t.Expect(secret.Annotations).To(HaveKeyWithValue("olmcahash", certs.Hash(ca)))
	t.Expect(csv.Status.CertsRotateAt.Sub(csv.Status.CertsLastUpdated.Time)).To(Equal(729 * 24 * time.Hour))

	role, binding := Get(t, &rbacv1.Role{ObjectMeta: t.Meta(secret.Name)}), Get(t, &rbacv1.RoleBinding{ObjectMeta: t.Meta(secret.Name)})
	t.Expect(role.Rules).To(ConsistOf(HaveField("ResourceNames", []string{secret.Name})))
	delegator := Get(t, &rbacv1.ClusterRoleBinding{ObjectMeta: Named(stem + "-system:auth-delegator")})
	reader := Get(t, &rbacv1.RoleBinding{ObjectMeta: t.In("kube-system").Meta(stem + "-auth-reader")})
	t.Expect([][]rbacv1.Subject{binding.Subjects, delegator.Subjects, reader.Subjects}).To(HaveEach(subjects))
	t.Expect([]string{delegator.RoleRef.Name, reader.RoleRef.Name}).To(Equal([]string{"system:auth-delegator", "extension-apiserver-authentication-reader"}))

	template := List(t, &corev1.PodList{}, client.InNamespace(t.NS)).Items[0]
	t.Expect(template.Annotations).To(HaveKeyWithValue("olmcahash", certs.Hash(ca)))
	t.Expect(template.Spec.Containers[0].VolumeMounts).To(ConsistOf(
		corev1.VolumeMount{Name: "apiservice-cert", MountPath: "/apiserver.local.config/certificates"},
		corev1.VolumeMount{Name: "webhook-cert", MountPath: "/tmp/k8s-webhook-server/serving-certs"}))
	t.Expect(template.Spec.Volumes[1].Secret.Items).To(ConsistOf(HaveField("Path", "apiserver.crt"), HaveField("Path", "apiserver.key")))

	api := Get(t, apiService(t))
	t.Expect(api.Spec).To(Equal(registrationv1.APIServiceSpec{
		Group: t.APIGroup(), Version: "v1", GroupPriorityMinimum: 2000, VersionPriority: 15, CABundle: ca,
		Service: &registrationv1.ServiceReference{Namespace: t.NS, Name: stem, Port: new(int32(8443))},
	}))
	t.Expect(validating(t, csv)[0].Webhooks[0].ClientConfig.CABundle).To(Equal(ca))
	userRole := Await(t, clusterRole("gizmos-v1-view"))
	t.Expect(userRole.OwnerReferences).To(ContainElement(HaveField("UID", api.UID)))
	atRest(t)

	for _, object := range []client.Object{service, role, binding, delegator, reader, api} {
		t.Returns(object)
	}
	t.Until(csv, func(g Gomega) {
		g.Expect(History(csv)).To(ContainElements("Failed/APIServiceResourceIssue", "Pending/APIServiceResourcesNeedReinstall"))
	})
	t.Edit(api, func() {
		api.Spec.Service.Name, api.Spec.CABundle, api.Spec.VersionPriority = "wrong", []byte("wrong"), 20
	})
	t.Until(api, func(g Gomega) {
		g.Expect([]any{api.Spec.Service.Name, api.Spec.CABundle, api.Spec.VersionPriority}).To(Equal([]any{stem, ca, int32(20)}))
	})
	t.Reaches(csv, olm.CSVPhaseSucceeded)

	t.Delete(csv)
	t.Gone(csv, service, secret, role, binding, delegator, reader, api)
	t.Expect(validating(t, csv)).To(BeEmpty())
}

func plant(t *T, age, life time.Duration) certs.Serving {
	t.Helper()
	planted, err := certs.Issue(certs.Hosts("app-service", t.NS), time.Now().Add(-age), time.Now().Add(life))
	t.Must(err)
	secret := certificate(t)
	t.Edit(secret, func() { secret.Data = planted.Secret().Data })
	return planted
}

func TestACertificateIsRotatedWhenDueAndTheOldCAStaysTrusted(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.Install("1.0.0", Serves(t.APIGroup(), "v1"), validates(t))
	secret, api, deployment := Get(t, certificate(t)), apiService(t), app(t)
	original := string(secret.Data[certs.CAKey])

	planted := plant(t, 0, certs.RenewBefore+5*time.Second)
	t.Until(csv, func(g Gomega) { g.Expect(History(csv)).To(ContainElement("Pending/NeedsCertRotation")) })
	t.Reaches(csv, olm.CSVPhaseSucceeded)
	ca := Get(t, secret).Data[certs.CAKey]
	t.Expect(ca).NotTo(Equal(planted.CA))
	t.Expect(Get(t, deployment).Spec.Template.Annotations).To(HaveKeyWithValue(naming.CAHash, certs.Hash(ca)))
	for _, trusted := range [][]byte{Get(t, api).Spec.CABundle, validating(t, csv)[0].Webhooks[0].ClientConfig.CABundle} {
		t.Expect(string(trusted)).To(And(HavePrefix(string(ca)), ContainSubstring(string(planted.CA)), ContainSubstring(original)))
	}

	// One that was issued longer ago than the overlap is trusted alone, once its pods run.
	settled := plant(t, time.Hour, certs.Lifetime)
	t.Until(api, func(g Gomega) { g.Expect(api.Spec.CABundle).To(Equal(settled.CA)) })

	expired := plant(t, time.Hour, -time.Minute)
	t.Until(secret, func(g Gomega) { g.Expect(secret.Data[certs.CAKey]).NotTo(Equal(expired.CA)) })
	t.Reaches(csv, olm.CSVPhaseSucceeded)
}

func TestAnUpgradeKeepsTheCertificateAndRollsOnce(test *testing.T) {
	t := beginWithGroup(test)
	old := t.Install("1.0.0", Serves(t.APIGroup(), "v1"), validates(t))
	before := Get(t, certificate(t))
	next := t.Install("2.0.0", Serves(t.APIGroup(), "v1"), validates(t), Replaces(old.Name))
	t.Gone(old)
	secret := certificate(t)
	t.Until(secret, func(g Gomega) { g.Expect(secret.OwnerReferences).To(ConsistOf(naming.CSVReference(next))) })
	t.Expect([]any{secret.UID, secret.Data}).To(Equal([]any{before.UID, before.Data}))
	t.Expect(Get(t, app(t)).Annotations).To(HaveKeyWithValue("deployment.kubernetes.io/revision", "2"))
	t.Expect(naming.OwnerOf(Get(t, apiService(t)))).To(Equal(naming.CSVOwner(next)))
	t.Expect([]int{len(validating(t, old)), len(validating(t, next))}).To(Equal([]int{0, 1}))
	neverFailed(t, next)
}

func TestAnAPIServiceOfAnotherOwnerIsLeftAloneAndAnOrphanIsDeleted(test *testing.T) {
	t := beginWithGroup(test)
	foreign := apiService(t)
	foreign.Spec = registrationv1.APIServiceSpec{Group: t.APIGroup(), Version: "v1", GroupPriorityMinimum: 1, VersionPriority: 1}
	csv := t.CSV("1.0.0", Serves(t.APIGroup(), "v1"))
	t.Create(foreign, csv)
	t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonOwnerConflict)
	t.Expect(csv.Status.Message).To(HavePrefix("unable to adopt APIService"))

	uid := foreign.UID
	t.Edit(foreign, func() {
		foreign.Labels = map[string]string{naming.OwnerKind: naming.CSVKind, naming.OwnerNamespace: "absent", naming.OwnerName: "absent"}
	})
	t.Reaches(csv, olm.CSVPhaseSucceeded)
	t.Expect(Get(t, foreign).UID).NotTo(Equal(uid))
}

func TestAnAPIThatFailsDiscoveryFailsItsCSV(test *testing.T) {
	t := alone(test) // A broken API holds up the deletion of every namespace.
	t.Group(t.NS)
	csv := t.CSV("1.0.0", Serves(t.APIGroup(), operand.BrokenVersion))
	t.Create(csv)
	t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonAPIServiceInstallFailed)
	t.Delete(csv)
	t.Gone(csv)
}

func TestObjectsUnderOldNamesGoIfTheyAreTheCSVs(test *testing.T) {
	t := beginWithGroup(test)
	csv := t.CSV("1.0.0", Serves(t.APIGroup(), "v1"))
	mine, theirs := &corev1.Secret{ObjectMeta: t.Meta(apiService(t).Name + "-cert")}, &rbacv1.Role{ObjectMeta: t.Meta(apiService(t).Name + "-cert")}
	mine.Labels = naming.CSVOwner(csv).Labels()
	delete(mine.Labels, naming.Managed)
	t.Create(mine, theirs, csv)
	t.Reaches(csv, olm.CSVPhaseSucceeded)
	t.Expect([]bool{t.Exists(mine), t.Exists(theirs)}).To(Equal([]bool{false, true}))
}

func TestEqualDeploymentNamesInTwoNamespacesKeepTheirOwnBindings(test *testing.T) {
	first := beginWithGroup(test)
	second := first.In(first.Namespace(nil))
	second.Group(second.NS)
	for _, t := range []*T{first, second} {
		t.Install("1.0.0", Deploys("dotted."+first.NS), validates(first))
	}
	for _, t := range []*T{first, second} {
		t.Expect(t.Can("default", "create", "authentication.k8s.io", "tokenreviews", "")).To(BeTrue())
		service := validating(t, t.CSV("1.0.0"))[0].Webhooks[0].ClientConfig.Service
		t.Expect(t.Exists(&corev1.Service{ObjectMeta: t.Meta(service.Name)})).To(BeTrue())
	}
}

func TestAdmissionWebhooksFollowTheirDescriptionsAndTheGroup(test *testing.T) {
	t := begin(test)
	group := t.Group(t.NS)
	t.Create(t.CRD())
	csv := t.Install("1.0.0", validates(t), Admits(olm.MutatingAdmissionWebhook, "m.example.com", t.APIGroup(), "others"))
	configuration := &validating(t, csv)[0]
	t.Expect(configuration.GenerateName).To(Equal("v.example.com-"))
	t.Expect(configuration.Labels).To(And(HaveKeyWithValue(naming.WebhookName, "v.example.com"), HaveKeyWithValue(naming.WebhookHash, naming.HashJSON(csv.Spec.WebhookDefinitions[0]))))
	t.Expect(configuration.Webhooks[0].NamespaceSelector.MatchLabels).To(Equal(map[string]string{"olm.operatorgroup.uid/" + string(group.UID): ""}))
	t.Expect(t.Names(&admissionv1.MutatingWebhookConfigurationList{}, ownedBy(csv))).To(HaveLen(1))
	t.Eventually(func() error { return t.Client.Create(t.Ctx, t.Widget("v1", "w", operand.Forbidden), client.DryRunAll) }).Should(MatchError(ContainSubstring("nothing may be")))

	selector := metav1.SetAsLabelSelector(map[string]string{corev1.LabelMetadataName: t.NS})
	t.Edit(group, func() { group.Spec.TargetNamespaces, group.Spec.Selector = nil, selector })
	t.Until(configuration, func(g Gomega) { g.Expect(configuration.Webhooks[0].NamespaceSelector).To(Equal(selector)) })
	t.Edit(group, func() { group.Spec.Selector = nil })
	t.Until(configuration, func(g Gomega) {
		g.Expect(configuration.Webhooks[0].NamespaceSelector).To(Equal(&metav1.LabelSelector{}))
	})

	t.Returns(configuration)
	t.Until(csv, func(g Gomega) { g.Expect(History(csv)).To(ContainElement("Pending/NeedsReinstall")) })
	t.Edit(csv, func() {
		csv.Spec.WebhookDefinitions[0].GenerateName, csv.Spec.WebhookDefinitions = "renamed.example.com", csv.Spec.WebhookDefinitions[:1]
	})
	t.Eventually(func() []string {
		return slices.Concat(t.Names(&admissionv1.ValidatingWebhookConfigurationList{}, ownedBy(csv)), t.Names(&admissionv1.MutatingWebhookConfigurationList{}, ownedBy(csv)))
	}).Should(ConsistOf(HavePrefix("renamed.example.com-")))

	t.Edit(csv, func() { csv.Spec.WebhookDefinitions = nil })
	t.Gone(certificate(t), &corev1.Service{ObjectMeta: t.Meta("app-service")})
	neverFailed(t, csv)
}

func TestConversionFollowsTheCSVThroughUpgradesAndDeletion(test *testing.T) {
	t := begin(test)
	t.Group()
	crd := t.CRD("v1", "v2")
	t.Create(crd)
	strategy := func() extensionsv1.ConversionStrategyType { return Get(t, crd).Spec.Conversion.Strategy }
	first := t.CSV("1.0.0", Owns(crd), Converts(crd), Modes(olm.InstallModeTypeAllNamespaces, olm.InstallModeTypeOwnNamespace))
	t.Create(first)
	t.Reaches(first, olm.CSVPhaseFailed, olm.CSVReasonComponentFailed)
	t.Edit(first, func() { Modes(olm.InstallModeTypeAllNamespaces)(first) })
	t.Reaches(first, olm.CSVPhaseSucceeded)
	t.Expect(Get(t, crd).Spec.Conversion.Webhook.ClientConfig.CABundle).To(Equal(Get(t, certificate(t)).Data[certs.CAKey]))
	t.Create(t.Widget("v1", "w", "red"))
	t.Eventually(func() any { return Get(t, t.Widget("v2", "w", "")).Object["spec"] }).Should(HaveKeyWithValue("color", "red"))

	second := t.Install("2.0.0", Deploys("moved"), Owns(crd), Converts(crd), Replaces(first.Name))
	t.Gone(first)
	t.Expect(Get(t, crd).Spec.Conversion.Webhook.ClientConfig.Service.Name).To(Equal("moved-service"))

	third := t.Install("3.0.0", Owns(crd), Replaces(second.Name))
	t.Gone(second)
	t.Expect(strategy()).To(Equal(extensionsv1.NoneConverter))

	t.Edit(third, func() { Converts(crd)(third) })
	t.Eventually(strategy).Should(Equal(extensionsv1.WebhookConverter))
	t.Delete(third)
	t.Gone(third)
	t.Expect(strategy()).To(Equal(extensionsv1.NoneConverter))
}

func TestAFailedCSVIsStillRepairedAndItsCertificateRotated(test *testing.T) {
	t := beginWithGroup(test)
	t.Catalog(t.Bundle(t.CSV("1.0.0", validates(t), neverReady, func(csv *CSV) { Spec(csv).ProgressDeadlineSeconds = new(int32(1)) })))
	t.Subscribe(t.NS)
	csv := t.CSV("1.0.0")
	for reason, spoil := range map[string]func(){
		"Pending/NeedsCertRotation": func() { plant(t, time.Hour, -time.Minute) },
		"Pending/NeedsReinstall":    func() { t.Returns(app(t)) },
	} {
		t.Reaches(csv, olm.CSVPhaseFailed, olm.CSVReasonInstallCheckFailed)
		spoil()
		t.Until(csv, func(g Gomega) { g.Expect(History(csv)).To(ContainElement(reason)) })
	}
}

func TestAnAPIServiceGetsItsSubscriptionsAnnotationsAndAMountKeepsItsPath(test *testing.T) {
	t := beginWithGroup(test)
	mount := corev1.VolumeMount{Name: "webhook-cert", MountPath: "/own"}
	t.Catalog(t.Bundle(t.CSV("1.0.0", Serves(t.APIGroup(), "v1"), func(csv *CSV) {
		pod := &Spec(csv).Template.Spec
		pod.Volumes, pod.Containers[0].VolumeMounts = []corev1.Volume{{Name: mount.Name}}, []corev1.VolumeMount{mount}
	})))
	subscription := t.Subscription(t.NS)
	subscription.Spec.Config = &olm.SubscriptionConfig{Annotations: map[string]string{"added": "config"}}
	t.Create(subscription)
	t.Succeeds(name(t, "1.0.0"))
	t.Expect(Get(t, apiService(t)).Annotations).To(HaveKeyWithValue("added", "config"))
	pod := Get(t, app(t)).Spec.Template.Spec
	t.Expect(pod.Containers[0].VolumeMounts).To(HaveExactElements(mount, HaveField("Name", "apiservice-cert")))
	t.Expect(pod.Volumes).To(HaveEach(HaveField("Secret.SecretName", "app-service-cert")))
}
