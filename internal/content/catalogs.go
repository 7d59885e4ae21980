// Package content fetches what CatalogSources point at, in the background, so that a slow registry delays only its own users.
package content

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/metrics"
	"davit.dev/davit/internal/naming"
)

const (
	firstRetry = 500 * time.Millisecond
	maxRetry   = 30 * time.Second
	// minPoll keeps a tenant's polling interval from flooding a registry.
	minPoll = time.Second
)

// ErrLoading says that an answer is on its way.
var ErrLoading = errors.New("it is being read")

// Source is a CatalogSource.
type Source = v1alpha1.CatalogSource

// State is what is known of one catalog.
type State struct {
	// Index is the last content that could be read, if any.
	Index *catalog.Index
	// Err is ErrLoading, or why the last attempt failed.
	Err error
	// Current says that Index was read under the present spec.
	Current bool
	// Connected is when Index was read, and Polled when the last poll began.
	Connected, Polled time.Time
	// ConfigMap is the metadata of the ConfigMap that Index came from.
	ConfigMap *kube.Metadata
	// Server is the image that must run as a pod for the catalog to be read, if any.
	Server string
}

// Library holds the content of every catalog, and fetches bundles.
type Library struct {
	// GlobalNamespace holds the catalogs that every namespace sees.
	GlobalNamespace string

	cluster *kube.Cluster
	routes  Routes
	metrics *metrics.Metrics

	mutex     sync.Mutex
	followers map[kube.Key]*follower
	fetches   map[fetchKey]*fetch
	listeners []func(kube.Key)
}

// follower keeps one catalog current for as long as its spec stays the same.
type follower struct {
	uid   types.UID
	spec  string
	stop  context.CancelFunc
	poke  chan struct{}
	state State
}

// NewLibrary reads catalogs once the cluster's loops work, on every replica.
func NewLibrary(cluster *kube.Cluster, routes Routes, m *metrics.Metrics, globalNamespace string) *Library {
	l := &Library{GlobalNamespace: globalNamespace, cluster: cluster, routes: routes, metrics: m, followers: map[kube.Key]*follower{}, fetches: map[fetchKey]*fetch{}}
	cluster.Catalogs.Wakes(cluster.NewLoop("catalog-content", 1, nil, l.reconcile))
	for store, uses := range map[*kube.Store[*kube.Metadata]]func(*Source, string) bool{
		cluster.ConfigMaps: func(source *Source, name string) bool { return source.Spec.ConfigMap == name },
		cluster.Secrets:    func(source *Source, name string) bool { return slices.Contains(source.Spec.Secrets, name) },
	} {
		changed := func(key kube.Key) { l.poke(key, uses) }
		store.OnPassing(changed)
		store.OnEach(func(object *kube.Metadata) { changed(client.ObjectKeyFromObject(object)) })
	}
	// A catalog's own pod has become ready, or has been replaced.
	cluster.Deployments.OnEach(func(server *appsv1.Deployment) {
		l.poke(client.ObjectKeyFromObject(server), func(source *Source, _ string) bool { return naming.References(server, source.UID) })
	})
	return l
}

// OnChange reports each catalog whose state has changed. It must be called before the cluster runs.
func (l *Library) OnChange(changed func(kube.Key)) { l.listeners = append(l.listeners, changed) }

// State returns what is known of a catalog.
func (l *Library) State(source *Source) State {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	f := l.followers[client.ObjectKeyFromObject(source)]
	switch {
	case f == nil || f.uid != source.UID:
		return State{Err: ErrLoading}
	case f.spec != specOf(source):
		return State{Index: f.state.Index, Err: ErrLoading}
	}
	return f.state
}

// Visible lists a namespace's own catalogs and then the global ones, each by priority and then by name.
func (l *Library) Visible(namespace string) []*Source {
	var sources []*Source
	for _, from := range slices.Compact([]string{namespace, l.GlobalNamespace}) {
		some := l.cluster.Catalogs.In(from)
		slices.SortStableFunc(some, func(a, b *Source) int { return cmp.Compare(b.Spec.Priority, a.Spec.Priority) })
		sources = append(sources, some...)
	}
	return sources
}

// Find returns the named catalog if the namespace sees it, else nil.
func (l *Library) Find(namespace string, name kube.Key) *Source {
	if name.Namespace != namespace && name.Namespace != l.GlobalNamespace {
		return nil
	}
	return l.cluster.Catalogs.Get(name.Namespace, name.Name)
}

// specOf is the part of a source that decides its content.
func specOf(source *Source) string {
	spec := source.Spec
	return string(naming.JSON([]any{spec.SourceType, spec.Image, spec.Address, spec.ConfigMap, spec.Secrets, configsDir(source), pollInterval(source)}))
}

func configsDir(source *Source) string {
	if config := source.Spec.GrpcPodConfig; config != nil && config.ExtractContent != nil {
		return config.ExtractContent.CatalogDir
	}
	return ""
}

func pollInterval(source *Source) time.Duration {
	if !source.Poll() {
		return 0
	}
	return max(source.Spec.UpdateStrategy.Interval.Duration, minPoll)
}

func (l *Library) reconcile(ctx context.Context, key kube.Key) error {
	source := l.cluster.Catalogs.Get(key.Namespace, key.Name)
	l.mutex.Lock()
	defer l.mutex.Unlock()
	old := l.followers[key]
	if old != nil {
		if source != nil && old.uid == source.UID && old.spec == specOf(source) {
			return nil
		}
		old.stop()
		delete(l.followers, key)
	}
	if source == nil {
		return nil
	}
	f := &follower{uid: source.UID, spec: specOf(source), poke: make(chan struct{}, 1), state: State{Err: ErrLoading}}
	if old != nil && old.uid == source.UID {
		f.state.Index = old.state.Index
	}
	ctx, f.stop = context.WithCancel(ctx)
	l.followers[key] = f
	go l.follow(ctx, source, f, f.state)
	return nil
}

func (l *Library) poke(changed kube.Key, uses func(*Source, string) bool) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for _, source := range l.cluster.Catalogs.In(changed.Namespace) {
		if f := l.followers[client.ObjectKeyFromObject(source)]; f != nil && uses(source, changed.Name) {
			select {
			case f.poke <- struct{}{}:
			default:
			}
		}
	}
}

func (l *Library) follow(ctx context.Context, source *Source, f *follower, state State) {
	r := &reader{Library: l, source: source, state: state}
	defer r.disconnect()
	for retry := firstRetry; ; {
		r.state.Err = r.read(ctx)
		if ctx.Err() != nil {
			return
		}
		l.mutex.Lock()
		f.state = r.state
		l.mutex.Unlock()
		for _, changed := range l.listeners {
			changed(client.ObjectKeyFromObject(source))
		}
		var poll, again <-chan time.Time
		if interval := pollInterval(source); interval > 0 {
			poll = time.After(interval)
		}
		var stale <-chan struct{}
		if r.server != nil && r.state.Err == nil {
			stale = r.server.stale
		}
		if r.state.Err == nil {
			retry = firstRetry
		} else if Invalid(source) == nil {
			again, retry = time.After(retry), min(2*retry, maxRetry)
		}
		select {
		case <-ctx.Done():
			return
		case r.state.Polled = <-poll:
		case <-stale:
		case <-again:
		case <-f.poke:
		}
	}
}

// Invalid says what is wrong with a source's spec.
func Invalid(source *Source) error {
	switch spec := source.Spec; {
	case source.Annotations[naming.Unreadable] != "":
		return errors.New(source.Annotations[naming.Unreadable])
	case FromConfigMap(source) && spec.ConfigMap == "":
		return fmt.Errorf("configmap name unset: must be set for sourcetype: %s", spec.SourceType)
	case FromConfigMap(source):
		return nil
	case spec.SourceType != v1alpha1.SourceTypeGrpc:
		return fmt.Errorf("unknown sourcetype: %s", spec.SourceType)
	case spec.Image == "" && spec.Address == "":
		return fmt.Errorf("image and address unset: at least one must be set for sourcetype: %s", spec.SourceType)
	}
	return nil
}

// FromConfigMap reports whether a source's content is in a ConfigMap.
func FromConfigMap(source *Source) bool {
	return source.Spec.SourceType == v1alpha1.SourceTypeConfigmap || source.Spec.SourceType == v1alpha1.SourceTypeInternal
}
