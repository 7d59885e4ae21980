package installplan

import (
	"fmt"
	"sync"
	"time"

	"golang.org/x/time/rate"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"davit.dev/davit/internal/kube"
)

// A program that undoes each repair gets a few at once, and then one for each interval.
const (
	repairBurst    = 10
	repairInterval = time.Minute
)

// objectID names an object of any kind.
type objectID struct {
	kind schema.GroupKind
	kube.Key
}

func idOf(kind schema.GroupKind, object metav1.Object) objectID {
	return objectID{kind, kube.Key{Namespace: object.GetNamespace(), Name: object.GetName()}}
}

// sighting is what is known of one object of one CSV. Only the pass that has the namespace's turn uses it.
type sighting struct {
	// good is the fingerprint that the object had when it was last as it should be.
	good         string
	missingSince time.Time
	repairs      *rate.Limiter
}

// fingerprint changes with an object, but not with its status if it has a generation.
func fingerprint(object metav1.Object) string {
	if object.GetGeneration() == 0 {
		return object.GetResourceVersion()
	}
	return fmt.Sprint(object.GetUID(), object.GetGeneration(), object.GetLabels())
}

// ledger knows which CSVs ship each object, and spares repair from reading a record's content while nothing has changed.
type ledger struct {
	mutex    sync.Mutex
	byObject map[objectID]map[kube.Key]*sighting
	byCSV    map[kube.Key][]objectID
}

func newLedger() *ledger {
	return &ledger{byObject: map[objectID]map[kube.Key]*sighting{}, byCSV: map[kube.Key][]objectID{}}
}

func (l *ledger) sighting(csv kube.Key, id objectID) *sighting {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.byObject[id] == nil {
		l.byObject[id] = map[kube.Key]*sighting{}
	}
	if l.byObject[id][csv] == nil {
		l.byObject[id][csv], l.byCSV[csv] = &sighting{repairs: rate.NewLimiter(rate.Every(repairInterval), repairBurst)}, append(l.byCSV[csv], id)
	}
	return l.byObject[id][csv]
}

func (l *ledger) eachShipper(id objectID, visit func(kube.Key)) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for csv := range l.byObject[id] {
		visit(csv)
	}
}

func (l *ledger) forget(csv kube.Key) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for _, id := range l.byCSV[csv] {
		if delete(l.byObject[id], csv); len(l.byObject[id]) == 0 {
			delete(l.byObject, id)
		}
	}
	delete(l.byCSV, csv)
}
