package api_test

import (
	"flag"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	"golang.org/x/sync/errgroup"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	. "davit.dev/davit/test/harness"
	"davit.dev/davit/test/operand"
)

var migratedCount = flag.Int("migrated", 1200, "how many objects the interrupted migration rewrites")

// awaitV1Unserved waits for the API server to act on a CRD without v1. Until then it reads by the old schemas.
func awaitV1Unserved(t *T) {
	t.Helper()
	t.Eventually(func() error {
		_, err := listWidgetSpecs(t, "v1")
		return err
	}).Should(Satisfy(apierrors.IsNotFound))
}

// expectMigratedToV2 checks every value. It names only the first few that differ, since there may be thousands.
func expectMigratedToV2(t *T, want widgetSpecs) {
	t.Helper()
	awaitV1Unserved(t)
	got := readWidgetSpecs(t, "v2")
	var wrong []string
	for _, name := range slices.Sorted(maps.Keys(want)) {
		if !maps.Equal(got[name], want[name]) {
			wrong = append(wrong, fmt.Sprintf("%s has %v, not %v", name, got[name], want[name]))
		}
	}
	t.Expect(wrong[:min(len(wrong), 3)]).To(BeEmpty(), "%d of %d Widgets lost their values", len(wrong), len(want))
	t.Expect(Get(t, t.CRD()).Status.StoredVersions).To(ConsistOf("v2"))
}

// widgetMigration is an upgrade from a release that stores spec.colour as v1 to one that stores v2.
type widgetMigration struct {
	first, next widgetRelease
	// field is what v2 calls the colour.
	field string
}

func (m widgetMigration) run(test *testing.T) {
	t := begin(test)
	t.Group()
	installFirstWidgetRelease(t, m.first.bundle(t, "1.0.0"), m.next.bundle(t, "1.1.0"))
	storeWidgetSpecs(t, "v1", t.NS, numberedWidgetSpecs(3, "colour"))
	widgetUpgradeFinishes(t, beginWidgetUpgrade(t))
	expectMigratedToV2(t, numberedWidgetSpecs(3, m.field))
}

func TestObjectsAreMigratedBeforeTheirStoredVersionBecomesAStub(test *testing.T) {
	test.Parallel()
	test.Run("no webhook", widgetMigration{
		first: plainRelease(storedWidgets("v1", "colour")),
		next:  plainRelease(stubbedV1(), storedWidgets("v2", "colour")),
		field: "colour",
	}.run)
	test.Run("a webhook that already runs", widgetMigration{
		first: convertingRelease(storedWidgets("v1", "colour"), servedWidgets("v2", "color")),
		next:  convertingRelease(stubbedV1(), storedWidgets("v2", "color")),
		field: "color",
	}.run)
	test.Run("a new webhook", widgetMigration{
		first: plainRelease(storedWidgets("v1", "colour")),
		next:  convertingRelease(stubbedV1(), storedWidgets("v2", "color")),
		field: "color",
	}.run)
}

func TestObjectsAreMigratedBeforeTheirStoredVersionIsDropped(test *testing.T) {
	test.Parallel()
	test.Run("no webhook", widgetMigration{
		first: plainRelease(storedWidgets("v1", "colour")),
		next:  plainRelease(storedWidgets("v2", "colour")),
		field: "colour",
	}.run)
	test.Run("the webhook goes too", widgetMigration{
		first: convertingRelease(storedWidgets("v1", "colour"), servedWidgets("v2", "color")),
		next:  plainRelease(storedWidgets("v2", "color")),
		field: "color",
	}.run)
}

func TestWritesThroughTheOldVersionSurviveAMigrationByANewWebhook(test *testing.T) {
	t := begin(test)
	t.Group()
	first := plainRelease(storedWidgets("v1", "colour"))
	next := convertingRelease(stubbedV1(), storedWidgets("v2", "color"))
	installFirstWidgetRelease(t, first.bundle(t, "1.0.0"), next.bundle(t, "1.1.0"))
	storeWidgetSpecs(t, "v1", t.NS, numberedWidgetSpecs(3, "colour"))

	// Each write makes a new Widget, so that no later write can hide a loss. One that is refused loses nothing.
	acknowledged, sent := numberedWidgetSpecs(3, "color"), 0
	stop := t.Stream(map[string]func() error{"create": func() error {
		sent++
		name := fmt.Sprintf("meanwhile-%05d", sent)
		err := createWidget(t, "v1", t.NS, name, map[string]any{"colour": name})
		if err == nil {
			acknowledged[name] = map[string]any{"color": name}
		}
		return err
	}})
	widgetUpgradeFinishes(t, beginWidgetUpgrade(t))
	awaitV1Unserved(t)
	stop()

	t.Expect(len(acknowledged)).To(BeNumerically(">", 3), "no write got through")
	expectMigratedToV2(t, acknowledged)
}

// installWidgetConverter leaves a converter running, and three Widgets stored as v1. If the storage version is to be
// v2, it upgrades to that, which needs no migration. It returns the running CSV.
func installWidgetConverter(t *T, storage string) *CSV {
	t.Helper()
	t.Group()
	first := convertingRelease(storedWidgets("v1", "colour"), servedWidgets("v2", "color"))
	next := convertingRelease(servedWidgets("v1", "colour"), storedWidgets("v2", "color"))
	installFirstWidgetRelease(t, first.bundle(t, "1.0.0"), next.bundle(t, "1.1.0"))
	storeWidgetSpecs(t, "v1", t.NS, numberedWidgetSpecs(3, "colour"))
	if storage == "v1" {
		return t.Succeeds(name(t, "1.0.0"))
	}
	widgetUpgradeFinishes(t, beginWidgetUpgrade(t))
	t.Expect(Get(t, t.CRD()).Status.StoredVersions).To(ConsistOf("v1", "v2"), "a migration closes the way back")
	return t.Succeeds(name(t, "1.1.0"))
}

// reinstallWidgetConverter expects every value to be there afterwards, through both versions.
func reinstallWidgetConverter(t *T, csv *CSV) {
	t.Helper()
	t.Shows(t.Subscribe(t.NS, "davit.dev/version", csv.Spec.Version.String()), "Ready", "Running", csv.Name)
	for version, field := range map[string]string{"v1": "colour", "v2": "color"} {
		t.Eventually(widgetLister(t, version)).Should(Equal(numberedWidgetSpecs(3, field)))
	}
}

func TestUninstallingAConverterLosesNoValue(test *testing.T) {
	test.Parallel()
	fields := map[string]string{"v1": "colour", "v2": "color"}
	for storage, other := range map[string]string{"v1": "v2", "v2": "v1"} {
		test.Run("the storage version is "+storage, func(test *testing.T) {
			t := begin(test)
			csv := installWidgetConverter(t, storage)
			t.Delete(t.Subscription(t.NS), csv)
			t.Gone(csv)
			t.Expect(Get(t, t.CRD()).Spec.Conversion.Strategy).To(Equal(extensionsv1.NoneConverter))
			t.Eventually(func() bool {
				specs, err := listWidgetSpecs(t, "v2")
				_, otherErr := listWidgetSpecs(t, other)
				return apierrors.IsNotFound(otherErr) || err == nil && specs["widget-00000"]["color"] == nil
			}).Should(BeTrue(), "the API server still converts")

			// The third Widget is never written, so only a migration can have saved it.
			const label = `{"metadata": {"labels": {"touched": "true"}}}`
			t.Must(patchWidget(t, storage, "widget-00000", label))
			refusal := patchWidget(t, other, "widget-00001", label)
			t.Expect(readWidgetSpecs(t, storage)).To(Equal(numberedWidgetSpecs(3, fields[storage])))
			t.Expect(refusal).To(Satisfy(apierrors.IsNotFound), "%s cannot be served without its converter", other)
			reinstallWidgetConverter(t, csv)
		})
	}
}

func TestUninstallingAConverterThatDoesNotAnswerKeepsConversionOn(test *testing.T) {
	t := begin(test)
	csv := installWidgetConverter(t, "v2")
	t.Edit(csv, func() { csv.Spec.WebhookDefinitions[0].WebhookPath = new("/nothing-here") })
	t.Eventually(func() error {
		_, err := listWidgetSpecs(t, "v2")
		return err
	}).Should(HaveOccurred())

	t.Delete(t.Subscription(t.NS), csv)
	t.Gone(csv)
	crd := Get(t, t.CRD())
	t.Expect(crd.Spec.Conversion.Strategy).To(Equal(extensionsv1.WebhookConverter))
	t.Expect(crd.Status.StoredVersions).To(ConsistOf("v1", "v2"))
	t.Expect(crd.Annotations).To(HaveKeyWithValue("davit.dev/conversion-kept", Not(BeEmpty())))
	t.Eventually(func() []string { return t.Events(crd) }).Should(ContainElement(HavePrefix("Warning ")))
	t.Expect(ailing(t)).To(ContainElement(And(HavePrefix("stuck "), HaveSuffix(crd.Name))))

	reinstallWidgetConverter(t, csv)
	t.Until(crd, func(g Gomega) { g.Expect(crd.Annotations).NotTo(HaveKey("davit.dev/conversion-kept")) })
}

func TestAnUpgradeKeepsTheConversionThatTheOperatorSetUpItself(test *testing.T) {
	test.Parallel()
	for title, shipped := range map[string]*extensionsv1.CustomResourceConversion{
		"the bundle says None":    {Strategy: extensionsv1.NoneConverter},
		"the bundle says nothing": nil,
	} {
		test.Run(title, func(test *testing.T) {
			t := beginWithGroup(test)
			url, ca := serveLocalWebhook(t, operand.Handler())
			first := defineWidgets(t, storedWidgets("v1", "colour"), servedWidgets("v2", "color"))
			next := defineWidgets(t, storedWidgets("v1", "colour", "size"), servedWidgets("v2", "color", "size"))
			first.Spec.Conversion, next.Spec.Conversion = shipped, shipped
			installFirstWidgetRelease(t, widgetBundle(t, "1.0.0", first), widgetBundle(t, "1.1.0", next))
			own := &extensionsv1.CustomResourceConversion{Strategy: extensionsv1.WebhookConverter}
			address := &extensionsv1.WebhookClientConfig{URL: new(url + "/convert"), CABundle: ca}
			own.Webhook = &extensionsv1.WebhookConversion{
				ClientConfig: address, ConversionReviewVersions: []string{"v1"},
			}
			crd := t.CRD()
			t.Edit(crd, func() { crd.Spec.Conversion = own.DeepCopy() })
			storeWidgetSpecs(t, "v1", t.NS, numberedWidgetSpecs(3, "colour"))
			t.Eventually(widgetLister(t, "v2")).Should(Equal(numberedWidgetSpecs(3, "color")))

			widgetUpgradeFinishes(t, beginWidgetUpgrade(t))
			t.Expect(Get(t, crd).Spec.Conversion).To(Equal(own))
			t.Expect(widgetFields(crd)).To(HaveKey("size"))
			t.Expect(readWidgetSpecs(t, "v2")).To(Equal(numberedWidgetSpecs(3, "color")))
		})
	}
}

// migrationWrite is a write that Davit is about to make.
type migrationWrite struct {
	// isRewrite is true for a Widget, and isTrim for the CRD's status.
	isRewrite, isTrim bool
	// rewritten counts the rewrites before this write.
	rewritten int
}

// migrationGate stands between Davit and the API server. From a chosen write on it lets none through, so that Davit
// can leave no note behind when it is then stopped, as if it had been killed.
type migrationGate struct {
	mutex sync.Mutex
	// group is the API group of the Widgets.
	group  string
	cutsAt func(migrationWrite) bool
	cut    bool
	// rewrites has the time of each, for each life of Davit's.
	rewrites  [][]time.Time
	rewritten int
}

func (m *migrationGate) admit(request *http.Request, _ []byte) bool {
	path := request.URL.Path
	if request.Method == http.MethodGet || request.URL.Query().Has("dryRun") || strings.Contains(path, "/leases") {
		return true
	}
	m.mutex.Lock()
	defer m.mutex.Unlock()
	write := migrationWrite{
		isRewrite: strings.HasPrefix(path, "/apis/"+m.group+"/"),
		isTrim:    strings.HasSuffix(path, "/widgets."+m.group+"/status"),
		rewritten: m.rewritten,
	}
	m.cut = m.cut || m.cutsAt(write)
	if write.isRewrite && !m.cut {
		life := len(m.rewrites) - 1
		m.rewrites[life] = append(m.rewrites[life], time.Now())
		m.rewritten++
	}
	return !m.cut
}

// open begins a life of Davit's, which ends at the first write that cutsAt picks.
func (m *migrationGate) open(cutsAt func(migrationWrite) bool) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.cutsAt, m.cut = cutsAt, false
	m.rewrites = append(m.rewrites, nil)
}

func (m *migrationGate) cutNow() {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.cut = true
}

func (m *migrationGate) isCut() bool {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	return m.cut
}

// expectPaced sets only an upper bound on the rate, which a slow machine keeps all the more easily.
func (m *migrationGate) expectPaced(t *T) (rewritten int) {
	t.Helper()
	const mostPerSecond, burst = 250, 200
	m.mutex.Lock()
	defer m.mutex.Unlock()
	for _, times := range m.rewrites {
		if len(times) == 0 {
			continue
		}
		took := times[len(times)-1].Sub(times[0])
		t.Logf("%d rewrites in %v", len(times), took.Round(time.Millisecond))
		t.Expect(len(times)).To(BeNumerically("<=", burst+int(mostPerSecond*took.Seconds())), "too fast")
	}
	return m.rewritten
}

// watchMigrationProgress returns a function that lists each count which a plan's message has shown so far.
func watchMigrationProgress(t *T, total int) func() []int {
	t.Helper()
	progress := regexp.MustCompile(fmt.Sprintf(`migrating %s to v2: (\d+) of %d objects`, t.CRD().Name, total))
	watcher, err := t.Client.Watch(t.Ctx, &olm.InstallPlanList{}, client.InNamespace(t.NS))
	t.Must(err)
	t.Cleanup(watcher.Stop)
	var mutex sync.Mutex
	var counts []int
	go func() {
		for event := range watcher.ResultChan() {
			plan, isPlan := event.Object.(*olm.InstallPlan)
			if !isPlan || !progress.MatchString(plan.Status.Message) {
				continue
			}
			count, _ := strconv.Atoi(progress.FindStringSubmatch(plan.Status.Message)[1])
			mutex.Lock()
			counts = append(counts, count)
			mutex.Unlock()
		}
	}()
	return func() []int {
		mutex.Lock()
		defer mutex.Unlock()
		return slices.Clone(counts)
	}
}

func storeManyWidgets(t *T, specs widgetSpecs) {
	t.Helper()
	t.Eventually(widgetLister(t, "v1")).Should(BeEmpty())
	var writers errgroup.Group
	writers.SetLimit(8)
	for name, spec := range specs {
		writers.Go(func() error { return createWidget(t, "v1", t.NS, name, spec) })
	}
	t.Must(writers.Wait())
}

func TestALargeMigrationShowsProgressIsPacedAndSurvivesKills(test *testing.T) {
	const pageSize = 500
	t, total := alone(test), *migratedCount
	t.SetDefaultEventuallyTimeout(150*time.Second + time.Duration(total)*50*time.Millisecond)
	t.Group(t.NS)
	first, next := plainRelease(storedWidgets("v1", "colour")), plainRelease(storedWidgets("v2", "colour"))
	installFirstWidgetRelease(t, first.bundle(t, "1.0.0"), next.bundle(t, "1.1.0"))
	specs := numberedWidgetSpecs(total, "colour")
	storeManyWidgets(t, specs)
	progress := watchMigrationProgress(t, total)

	gate := &migrationGate{group: t.APIGroup()}
	gate.open(func(write migrationWrite) bool { return write.isRewrite })
	options := throughGateway(t, plane.Davit, gate.admit)
	restartDavit(t, options)
	began := time.Now()
	plan, crd := beginWidgetUpgrade(t), t.CRD()
	ended := BeElementOf(olm.InstallPlanPhaseFailed, olm.InstallPlanPhaseComplete)
	reach := func(point string, reached func() bool) {
		t.Helper()
		t.Eventually(func() bool {
			status := Get(t, plan).Status
			t.Expect(status.Phase).NotTo(ended, "the plan ended before %s: %s", point, status.Message)
			return reached()
		}).Should(BeTrue(), "the migration did not reach %s", point)
		gate.cutNow()
		t.Logf("killed at %s, after %v", point, time.Since(began).Round(time.Millisecond))
	}
	restartUntil := func(cutsAt func(migrationWrite) bool) {
		stopDavit()
		gate.open(cutsAt)
		startDavit(options)
	}

	reach("the first wait", func() bool { return widgetStorageVersion(Get(t, crd)) == "v2" })
	t.Expect(Get(t, crd).Status.StoredVersions).To(ConsistOf("v1", "v2"))

	restartUntil(func(write migrationWrite) bool { return write.rewritten >= total/2 })
	reach("the middle", gate.isCut)
	t.Expect(Get(t, crd).Status.StoredVersions).To(ConsistOf("v1", "v2"))
	t.Expect(crd.Annotations).To(HaveKey("davit.dev/migration"))

	restartUntil(func(write migrationWrite) bool { return write.isTrim })
	reach("the write that trims storedVersions", gate.isCut)
	t.Expect(Get(t, crd).Status.StoredVersions).To(ConsistOf("v1", "v2"))

	restartUntil(func(write migrationWrite) bool {
		live := t.CRD()
		return !write.isRewrite && t.Read(live) == nil && !slices.Contains(live.Status.StoredVersions, "v1")
	})
	reach("the write after that", gate.isCut)
	t.Expect(Get(t, crd).Spec.Versions).To(HaveLen(2))

	restartUntil(func(migrationWrite) bool { return false })
	widgetUpgradeFinishes(t, plan)
	t.Logf("migrated %d objects in %v, with four restarts", total, time.Since(began).Round(time.Millisecond))

	expectMigratedToV2(t, specs)
	t.Expect(Get(t, crd).Spec.Versions).To(ConsistOf(HaveField("Name", "v2")))
	t.Expect(progress()).To(ContainElement(And(BeNumerically(">", 0), BeNumerically("<", total))))
	const killsAfterTheFirstRewrite = 3
	mostRewrites := total + killsAfterTheFirstRewrite*pageSize
	t.Expect(gate.expectPaced(t)).To(BeNumerically("<=", mostRewrites), "a kill should cost one page at most")
}
