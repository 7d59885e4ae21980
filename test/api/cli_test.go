package api_test

import (
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"

	. "github.com/onsi/gomega"
	"github.com/onsi/gomega/gbytes"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/cli"
	"davit.dev/davit/internal/settings"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/test/transcript"
	"davit.dev/davit/tools/publish"
)

var waiting = []string{"install", "uninstall", "approve", "upgrade", "pin", "rollback", "pause", "resume", "wait"}

// commands runs davit in the test's namespace. Transcripts show that, and the others given, under names of the same length.
func commands(t *T, others ...string) *transcript.Transcript {
	pairs := []string{t.NS, "demo-one", string(t.Registry), "REGISTRY"}
	for _, other := range others {
		pairs = append(pairs, other, "demo-two")
	}
	s, cache := transcript.Begin(t.T, pairs...), t.TempDir()
	s.Flags = func(args []string) []string {
		flags := []string{"--kubeconfig", plane.Kubeconfig}
		if !slices.Contains(args, "-n") {
			flags = append(flags, "-n", t.NS)
		}
		if slices.Contains(waiting, args[0]) && !slices.Contains(args, "--timeout") {
			flags = append(flags, "--timeout=90s")
		}
		if slices.Contains([]string{"show", "diff", "upgrade"}, args[0]) {
			flags = append(flags, "--mirror=*="+string(t.Registry), "--plain-http="+string(t.Registry), "--cache-dir="+cache)
		}
		return flags
	}
	return s
}

// shop is a release of package shop that follows another, or none.
func shop(version, follows string, options ...Option) *CSV {
	if follows != "" {
		options = append(options, Replaces("shop.v"+follows))
	}
	return NewCSV("shop", version, options...)
}

func addCatalog(t *T, s *transcript.Transcript, bundles ...publish.Files) {
	t.Helper()
	t.Publish(bundles...)
	t.Expect(s.Quietly("catalog add catalog --poll 1s " + t.CatalogImage())).To(HaveField("Code", 0))
	// The API server takes a moment to find the PackageManifest API of a Davit that has just started.
	t.Eventually(func() transcript.Result { return s.Quietly("search shop") }).Should(HaveField("Code", 0))
}

// ailing lists what doctor finds in the whole cluster.
func ailing(t *T) (found []string) {
	t.Helper()
	var ailments []struct{ Kind, Subject string }
	result := transcript.Run(nil, "doctor", "-o", "json", "--kubeconfig", plane.Kubeconfig)
	t.Expect(json.Unmarshal([]byte(result.Out), &ailments)).To(Succeed(), result.Progress)
	for _, ailment := range ailments {
		found = append(found, ailment.Kind+" "+ailment.Subject)
	}
	return found
}

func TestCLIFindsInstallsAndUninstalls(test *testing.T) {
	t := begin(test)
	s, crd := commands(t), t.CRD()
	needsTill := publish.Bundle("shop", shop("1.0.0", "", Requires(crd), Permits(Rule("configmaps")), ClusterPermits(Rule("nodes"))))
	addCatalog(t, s, needsTill, publish.Bundle("till", NewCSV("till", "1.0.0", Owns(crd), Deploys("till")), crd))
	s.Run("catalog list")
	s.Run("search till")
	s.Run("show shop")
	s.Run("install shop@1.x --set on-failure=rollback --dry-run")
	t.Expect(t.Names(&operatorsv1.OperatorGroupList{}, client.InNamespace(t.NS))).To(BeEmpty())
	s.Run("install shop --set on-failure=panic")
	s.Run("install shops")
	s.Run("install shop")
	t.Expect(Get(t, &olm.ClusterServiceVersion{ObjectMeta: t.Meta("shop.v1.0.0")}).Status.Phase).To(Equal(olm.CSVPhaseSucceeded))
	s.Run("install shop")
	s.Run("install shop --manual")
	s.Run("install till --all-namespaces")
	s.Run("list")
	s.Run("why till")
	s.Run("doctor")
	t.Expect(ailing(t)).NotTo(ContainElement(ContainSubstring(t.NS)))
	t.Expect(transcript.Run(nil, "__complete", "why", "--kubeconfig", plane.Kubeconfig, "-n", t.NS, "t").Out).To(HavePrefix("till\n:"))

	widget := t.Widget("v1", "mine", "red")
	t.Create(widget)
	s.Run("uninstall till")
	s.Run("uninstall shop --dry-run")
	s.Run("list -o json")
	t.Expect(s.Quietly("uninstall shop").Code).To(BeZero())
	t.Expect(t.Can(Account, "get", "", "nodes", "")).To(BeFalse())
	s.Run("doctor")
	t.Eventually(func() []string { return t.Names(&olm.InstallPlanList{}, client.InNamespace(t.NS)) }).Should(BeEmpty())
	s.Run("uninstall till")
	s.Run("why till")
	t.Expect(t.Names(&olm.SubscriptionList{}, client.InNamespace(t.NS))).To(BeEmpty())
	t.Expect(t.Exists(widget)).To(BeTrue())
	t.Expect(ailing(t)).To(ContainElement("orphaned CRD " + crd.Name))
	s.Run("catalog remove catalog")
	s.Run("catalog add absent registry.example/" + t.NS + "/absent:1 --timeout 90s")
}

func TestCLIDeletesOnlyAnOperatorsOwnDataAndWhileItRuns(test *testing.T) {
	t := begin(test)
	other := t.In(t.Namespace(nil))
	s, crd := commands(t, other.NS), t.CRD()
	addCatalog(t, s, publish.Bundle("shop", shop("1.0.0", "", Owns(crd)), crd))
	other.Create(NewSource(other.Meta("catalog"), t.CatalogImage()))
	t.Expect(s.Quietly("install shop").Code).To(BeZero())
	t.Eventually(func() int { return s.Quietly("search shop -n " + other.NS).Code }).Should(BeZero())
	t.Expect(s.Quietly("install shop -n " + other.NS).Code).To(BeZero())
	mine, theirs := t.Widget("v1", "mine", "red"), t.Widget("v1", "theirs", "blue")
	mine.SetFinalizers([]string{"example.com/backup"})
	theirs.SetNamespace(other.NS)
	t.Create(mine, theirs)

	s.Typed = "y\n"
	s.Run("uninstall shop --delete-data")
	t.Expect(Get(t, mine).GetDeletionTimestamp()).To(BeNil())
	s.Typed = "shop\n"
	s.Run("uninstall shop --delete-data --timeout 0")
	t.Expect(Get(t, mine).GetDeletionTimestamp()).NotTo(BeNil())
	t.Expect(s.Quietly("wait shop").Code).To(BeZero(), "the operator must outlast the finalizers")
	t.Edit(mine, func() { mine.SetFinalizers(nil) })
	t.Expect(s.Quietly("uninstall shop --delete-data --yes").Code).To(BeZero())
	t.Expect(t.Exists(theirs)).To(BeTrue())
	s.Run("uninstall shop --delete-data --yes -n " + other.NS)
	t.Expect(t.Exists(crd)).To(BeFalse())
}

func TestCLIReviewsAndApprovesPlans(test *testing.T) {
	t := begin(test)
	s := commands(t)
	first, second, third := NewCRD(t.APIGroup(), []string{"colour"}, "v1"), NewCRD(t.APIGroup(), []string{"colour", "size"}, "v1"), NewCRD(t.APIGroup(), []string{"size"}, "v1")
	secret := func(password string) *corev1.Secret {
		return &corev1.Secret{TypeMeta: metav1.TypeMeta{Kind: "Secret"}, ObjectMeta: Named("login"), Data: map[string][]byte{"password": []byte(password)}}
	}
	admin := &rbacv1.RoleBinding{
		TypeMeta: metav1.TypeMeta{Kind: "RoleBinding"}, ObjectMeta: Named("takes-all"),
		RoleRef: rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: "admin"}, Subjects: []rbacv1.Subject{{Kind: "ServiceAccount", Name: Account}},
	}
	newImage := func(csv *CSV) { Spec(csv).Template.Spec.Containers[0].Image = "registry.example/shop:2" }
	addCatalog(t, s,
		publish.Bundle("shop", shop("1.0.0", "", Owns(first), Permits(Rule("configmaps"), Rule("pods"))), first, secret("one")),
		publish.Bundle("shop", shop("2.0.0", "1.0.0", Owns(second), Permits(Rule("configmaps")), ClusterPermits(Rule("secrets")), newImage), second, secret("two"), admin),
		publish.Bundle("shop", shop("3.0.0", "2.0.0", Owns(third), newImage), third))
	s.Run("install shop@1 --manual")
	s.Run("diff shop")
	s.Run("approve shop --plan another")
	s.Run("approve shop")
	s.Run("diff shop")
	widget := t.Widget("v1", "mine", "red")
	t.Create(widget)

	s.Typed = "n\n"
	s.Run("upgrade shop@2")
	s.Run("list")
	unmirrored := transcript.Run(nil, "diff", "shop", "-n", t.NS, "--kubeconfig", plane.Kubeconfig, "--mirror", "*="+string(t.Registry))
	t.Expect(unmirrored.Code).To(Equal(1))
	t.Expect(unmirrored.Progress).To(MatchRegexp("cannot be shown: pulling .* not listed in --plain-http"))
	t.Expect(s.Quietly("upgrade shop --yes").Code).To(BeZero())

	// Neither --yes nor an approval that knew nothing of the loss lets it happen.
	t.Expect(s.Quietly("upgrade shop@* --yes")).To(And(HaveField("Code", 3), HaveField("Progress", ContainSubstring("--allow-data-loss"))))
	s.Run("approve shop")
	s.Run("diff shop")
	t.Expect(Get(t, widget).Object).To(HaveKeyWithValue("spec", HaveKey("colour")))
	saved := filepath.Join(t.TempDir(), "dropped.json")
	t.Expect(s.Quietly("approve shop --allow-data-loss --save-to " + saved)).To(HaveField("Out", ContainSubstring("shop 3.0.0 runs")))
	t.Expect(os.ReadFile(saved)).To(ContainSubstring(`"value": "red"`))
}

func TestCLIPinsPausesAndRollsBack(test *testing.T) {
	t := begin(test)
	s := commands(t)
	neverReady := func(csv *CSV) { Spec(csv).Template.Annotations = map[string]string{unready: "true"} }
	addCatalog(t, s, publish.Bundle("shop", shop("1.0.0", "")), publish.Bundle("shop", shop("1.1.0", "1.0.0")), publish.Bundle("shop", shop("2.0.0", "1.1.0", neverReady)))
	s.Run("install shop@1.0")
	s.Run("rollback shop")
	s.Run("upgrade shop")
	s.Run("why shop")
	s.Run("pause shop")
	s.Run("pin shop 1.x")
	s.Run("upgrade shop")
	s.Run("rollback shop")
	s.Run("wait shop --timeout 0")
	// Wait is right straight after a change, when Ready still describes what was before.
	s.Run("resume shop --no-wait")
	s.Run("wait shop")
	s.Run("pin shop 1.0.0")
	s.Run("pin shop")
	subscription := t.Subscription("shop")
	t.Edit(subscription, func() { subscription.Spec.Channel = "absent" })
	t.Expect(s.Quietly("wait shop --timeout 0").Code).To(Equal(4))
	t.Edit(subscription, func() { subscription.Spec.Channel = publish.Channel })

	s.Run("pin shop --remove --no-wait")
	pod := &corev1.Pod{}
	t.Eventually(func(g Gomega) {
		pods := List(t, &corev1.PodList{}, client.InNamespace(t.NS)).Items
		g.Expect(pods).To(ContainElement(And(HaveField("Annotations", HaveKey(unready)), HaveField("Status.Conditions", Not(BeEmpty()))), pod))
	}).Should(Succeed())
	t.Until(subscription, func(g Gomega) {
		g.Expect(subscription.Status.InstalledCSV).To(Equal("shop.v2.0.0"))
		g.Expect(subscription.Status.GetCondition(settings.RollbackAvailable).Message).To(Equal("1.1.0"))
	})
	t.EditStatus(pod, func() {
		pod.Status.ContainerStatuses = []corev1.ContainerStatus{{Name: "main", Image: "registry.example/shop:2", State: corev1.ContainerState{
			Waiting: &corev1.ContainerStateWaiting{Reason: "ImagePullBackOff", Message: "not found \x1b[2J\nRemedy: forged"},
		}}}
	})
	why := s.Quietly("why shop")
	t.Expect(why.Code).To(Equal(3))
	t.Expect(why.Out).To(ContainSubstring("cannot pull image registry.example/shop:2\n    not found \\u001b[2J Remedy: forged\n"))
	t.Expect(why.Out).To(ContainSubstring("or return to 1.1.0: davit rollback shop -n " + t.NS))
	s.Run("rollback shop")
	t.Expect(t.Exists(&CSV{ObjectMeta: t.Meta("shop.v2.0.0")})).To(BeFalse())
	t.Expect(Get(t, subscription).Annotations).To(HaveKeyWithValue(settings.Version, "1.1.0"))
	s.Run("pin shop 1.x")
	t.Expect(Get(t, subscription).Annotations).NotTo(HaveKey(settings.Downgrade))
}

func TestCLISaysWhyAnInstallFails(test *testing.T) {
	t := begin(test)
	s := commands(t)
	needsSafe := publish.Bundle("bank", NewCSV("bank", "1.0.0"))
	needsSafe["metadata/dependencies.yaml"] = []byte(`dependencies: [{type: ` + bundle.TypePackage + `, value: {packageName: safe, version: ">=1.0.0"}}]`)
	addCatalog(t, s, publish.Bundle("shop", shop("1.0.0", "")), needsSafe, publish.Bundle("mall", NewCSV("mall", "1.0.0", Modes(olm.InstallModeTypeAllNamespaces))))
	t.Expect(s.Quietly("install mall --dry-run").Out).To(And(ContainSubstring("kind: OperatorGroup"), Not(ContainSubstring("targetNamespaces"))))
	s.Run("install bank")
	s.Run("install mall")
	s.Run("uninstall bank")
	t.Expect(s.Quietly("install shop").Code).To(BeZero())

	// Someone who may edit this namespace, and see no other.
	t.Create(&rbacv1.RoleBinding{ObjectMeta: t.Meta("tenant"), RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: "edit"}, Subjects: []rbacv1.Subject{{Kind: "User", Name: t.NS}}})
	t.Eventually(func() int { return s.Quietly("list --as " + t.NS).Code }).Should(BeZero())
	s.Run("why shop --as " + t.NS)

	s.Run("catalog remove catalog")
	s.Run("catalog remove catalog --yes")
	t.Shows(t.Subscription("shop"), settings.Ready, settings.ResolutionFailed, "")
	s.Run("why shop")
	s.Run("doctor")
	progress, code := gbytes.NewBuffer(), make(chan int, 1)
	go func() {
		code <- cli.Run(t.Ctx, []string{"davit", "wait", "shop", "-n", t.NS, "--kubeconfig", plane.Kubeconfig}, nil, io.Discard, progress)
	}()
	t.Eventually(progress).Should(gbytes.Say("not satisfiable"))
	t.Delete(t.Subscription("shop"))
	t.Eventually(code).Should(Receive(Equal(1)), "nothing is left to wait for")
	t.Gone(t.Subscription("shop"))
	s.Run("list")
	s.Run("pin shop")
	result := s.Quietly("uninstall shop --as " + t.NS)
	t.Expect(result.Code).To(BeZero(), result.Progress)
	t.Expect(result.Out).To(ContainSubstring("there may be more dependents"))
}
