package api_test

import (
	"bytes"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	. "davit.dev/davit/test/harness"
)

// modelQuiet is how long Davit must have written nothing of a history to count as at rest. Whatever it does later
// is still found, by the checks of the next step.
const modelQuiet = 700 * time.Millisecond

// modelLeader stands between Davit and the API server. It sees each history's writes, and can cut Davit off after any.
// All histories share the one Davit, so each also suffers the others' kills, at whatever point it has reached.
type modelLeader struct {
	restart    func()
	restarting sync.Mutex

	mutex   sync.Mutex
	traffic map[*modelWorld]*modelTraffic
	dead    bool
	kills   int
}

type modelTraffic struct {
	lastWrite time.Time
	// writesLeft is how many more Davit survives. It is negative if no kill is planned.
	writesLeft int
}

func startModelLeader(t *T) *modelLeader {
	leader := &modelLeader{traffic: map[*modelWorld]*modelTraffic{}}
	options := throughGateway(t, plane.Davit, leader.admit)
	restartDavit(t, options)
	leader.restart = func() {
		stopDavit()
		leader.locked(func() { leader.dead = false })
		startDavit(options)
	}
	return leader
}

func (l *modelLeader) locked(do func()) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	do()
}

func (l *modelLeader) admit(request *http.Request, body []byte) bool {
	// A dead leader still gives up its lease, which saves waiting for that to run out.
	if request.Method == http.MethodGet || strings.Contains(request.URL.Path, "/leases") {
		return true
	}
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.dead || request.URL.Query().Has("dryRun") || strings.Contains(request.URL.Path, "/events") {
		return !l.dead
	}
	text := append([]byte(request.URL.Path), body...)
	for w, traffic := range l.traffic {
		if !slices.ContainsFunc(w.namespaces(), func(name string) bool { return bytes.Contains(text, []byte(name)) }) {
			continue
		}
		traffic.lastWrite = time.Now()
		if traffic.writesLeft == 0 {
			l.dead = true
			l.kills++
		}
		traffic.writesLeft--
	}
	return !l.dead
}

func (l *modelLeader) watch(w *modelWorld) {
	l.locked(func() { l.traffic[w] = &modelTraffic{writesLeft: -1} })
}

func (l *modelLeader) killAfter(w *modelWorld, writes int) {
	l.locked(func() { l.traffic[w].writesLeft = writes })
}

// replaceIfDead is called by every history that waits for Davit, so whichever comes first starts the next leader.
func (l *modelLeader) replaceIfDead() {
	l.restarting.Lock()
	defer l.restarting.Unlock()
	var dead bool
	l.locked(func() { dead = l.dead })
	if !dead {
		return
	}
	l.restart()
	l.locked(func() {
		for _, traffic := range l.traffic {
			traffic.lastWrite = time.Now()
		}
	})
}

func (l *modelLeader) isQuiet(w *modelWorld, since time.Time) bool {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return !l.dead && min(time.Since(since), time.Since(l.traffic[w].lastWrite)) > modelQuiet
}

// settle waits until Davit has done all that it can, and then checks the rules.
func (w *modelWorld) settle() {
	began := time.Now()
	w.Eventually(func(g Gomega) {
		w.leader.replaceIfDead()
		g.Expect(w.leader.isQuiet(w, began)).To(BeTrue(), "Davit keeps writing")
		for _, i := range w.installs() {
			w.observe(g, i)
		}
		w.expectWritableWidgets(g)
		g.Expect(w.leader.isQuiet(w, began)).To(BeTrue(), "Davit keeps writing")
	}).WithPolling(250*time.Millisecond).Should(Succeed(), "Davit does not come to rest")
	// The step may have had too few writes for the kill that was planned.
	w.leader.killAfter(w, -1)
	for _, i := range w.installs() {
		if i.subscription != nil && i.ready.Message != i.noted {
			w.note("=> the %s is %s: %.300s", i.role, i.ready.Reason, i.ready.Message)
		}
		i.noted = i.ready.Message
	}
	w.checkRules()
}

// observe reads an install's state, and fails unless it is one that lasts until a user acts.
func (w *modelWorld) observe(g Gomega, i *modelInstall) {
	i.subscription, i.ready, i.running, i.plan, i.questions = nil, olm.SubscriptionCondition{}, nil, nil, nil
	subscription := i.Subscription(i.pkg)
	if !i.Exists(subscription) {
		return
	}
	i.subscription = Get(i.T, subscription)
	i.ready = currentReadiness(g, subscription)
	story := "the " + i.role + " is " + i.ready.Reason + ": " + i.ready.Message
	for _, release := range i.releases {
		csv := &CSV{ObjectMeta: i.Meta(i.pkg + ".v" + release.version)}
		if i.Read(csv) == nil && csv.Status.Phase == olm.CSVPhaseSucceeded {
			i.running, release.hasRun = release, true
		}
	}
	if reference := subscription.Status.InstallPlanRef; reference != nil {
		i.plan = &olm.InstallPlan{ObjectMeta: i.Meta(reference.Name)}
		g.Expect(client.IgnoreNotFound(i.Read(i.plan))).To(Succeed())
	}
	switch i.ready.Reason {
	case "Running":
		pinned := subscription.Annotations["davit.dev/version"]
		g.Expect(i.running).NotTo(BeNil(), story)
		g.Expect(i.running.version).To(Equal(pinned), story)
		g.Expect(i.plan == nil || i.plan.Status.Phase != olm.InstallPlanPhaseInstalling).To(BeTrue(), story)
	case "RequiresApproval":
		g.Expect(i.plan).NotTo(BeNil(), story)
		g.Expect(i.plan.Status.Phase).To(Equal(olm.InstallPlanPhaseRequiresApproval), story)
		i.questions = consentAskedBy(i.T, i.plan)
		for _, asked := range i.questions {
			object := asked.object()
			g.Expect(i.Read(object)).To(Succeed(), story)
			g.Expect(object.GetAnnotations()).NotTo(HaveKeyWithValue(asked.Annotation, asked.Value), story)
		}
	case "InstallPlanBlocked":
		// Only the tenant lacks rights, and only its operator can be in another's way.
		inTheWay := strings.Contains(i.ready.Message, w.tenant.NS+"/") && len(originals(w.tenant.T)) > 0
		g.Expect(i == w.tenant || inTheWay).To(BeTrue(), story)
	case "InstallPlanFailed":
	default:
		g.Expect(i == w.tenant && i.ready.Reason == "OperatorNotRunning").To(BeTrue(), story)
	}
}

// expectWritableWidgets fails while Davit holds writes back, as it does around a change that drops fields.
func (w *modelWorld) expectWritableWidgets(g Gomega) {
	for key := range w.values {
		touch := client.RawPatch(types.MergePatchType, []byte(`{"metadata": {"labels": {"touched": "true"}}}`))
		err := w.Client.Patch(w.Ctx, w.widget(key.namespace, key.widget), touch, client.DryRunAll)
		g.Expect(client.IgnoreNotFound(err)).To(Succeed())
		return // They are held back all together.
	}
}
