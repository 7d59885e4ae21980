package install

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// migrationKey annotates a CRD with how far the rewriting of its objects has got, so that another replica can go on
// from there.
const migrationKey = "davit.dev/migration"

const (
	// migrationDelay lets every API server learn of the storage version. One that had not would store objects as
	// before. Kubernetes gives a new CRD the same time to reach them all.
	migrationDelay = 5 * time.Second
	// requestTimeout bounds a request that waits for a converter.
	requestTimeout = 10 * time.Second
	maxRetryDelay  = 20 * time.Second
	// rewritesPerSecond is for all migrations together, since etcd and the converters have other work too.
	rewritesPerSecond = 200
	rewritesAtOnce    = 8
)

var rewritePace = rate.NewLimiter(rewritesPerSecond, rewritesAtOnce)

type migration struct {
	// For identifies the change that needs it.
	For string `json:"for"`
	// From is the storage version before an upgrade moved it.
	From string `json:"from,omitempty"`
	// Generation is that of the CRD. Under any other, the objects that are done may have been stored as another
	// version.
	Generation int64 `json:"generation,omitempty"`
	// Began is when the first object may be rewritten, and Advanced when the last page was.
	Began    time.Time `json:"began,omitzero"`
	Advanced time.Time `json:"advanced,omitzero"`
	Done     int64     `json:"done,omitempty"`
	Total    int64     `json:"total,omitempty"`
	// Continue is the token of the next page.
	Continue string `json:"continue,omitempty"`
}

func migrationOf(crd metav1.Object) migration {
	var state migration
	_ = json.Unmarshal([]byte(crd.GetAnnotations()[migrationKey]), &state) // Without a readable one, it begins anew.
	return state
}

// The reasons of a plan's condition while it waits with a *Migrating, without an obstacle and with one.
const (
	MigratingReason        = "Migrating"
	MigrationBlockedReason = "MigrationBlocked"
)

// Migrating is the error of a change that has to be asked for again, after Wait, since objects are left to rewrite.
type Migrating struct {
	Wait time.Duration
	// Obstacle is why the last attempt failed, if it did. Stalled is how long ago one last succeeded.
	Obstacle error
	Stalled  time.Duration

	progress string
}

func (e *Migrating) Error() string {
	if e.Obstacle != nil {
		return e.progress + "; held up by: " + e.Obstacle.Error()
	}
	return e.progress
}

func storesOnly(crd *crdcheck.CRD, version string) bool {
	return slices.Equal(crd.Status.StoredVersions, []string{version})
}

// migrateInPlace is migrate for a CRD whose storage version has not just moved, so that nobody has been asked yet.
func migrateInPlace(ctx context.Context, c *kube.Cluster, crd *crdcheck.CRD, key string) error {
	if storesOnly(crd, crdcheck.StorageVersion(crd).Name) {
		return nil
	}
	return migrate(ctx, rewriter{c, crd, crd}, key)
}

// checkOnce asks the converter, before the first page of a migration in place, whether it has a place for every value.
func (r rewriter) checkOnce(ctx context.Context, state *migration) error {
	if state.From != "" || state.Done > 0 {
		return nil
	}
	convert := converterOf(r.cluster, r.crd)
	check := crdcheck.Change{Live: r.crd, Next: r.crd, Converted: true, Migrates: true, Convert: convert}
	findings, err := check.Check(ctx, r.cluster.Reader)
	if err != nil {
		return err
	}
	return consentTo(findings.Losses, r.crd)
}

// migrate rewrites one page of a CRD's objects at its storage version, so that other work gets its turn in between.
// After the last page it trims storedVersions and returns nil. Rewriting an object twice does no harm.
func migrate(ctx context.Context, r rewriter, key string) error {
	c, crd := r.cluster, r.crd
	storage := crdcheck.StorageVersion(crd).Name
	state := migrationOf(crd)
	if state.For != key {
		state = migration{}
	}
	var obstacle error
	switch {
	case state.Generation != crd.Generation:
		state = migration{For: key, From: state.From, Generation: crd.Generation}
		state.Began, state.Advanced = time.Now().Add(migrationDelay), time.Now()
		_, obstacle = state.list(ctx, c, crd, 1)
	case time.Now().After(state.Began):
		obstacle = r.checkOnce(ctx, &state)
		if errors.As(obstacle, new(*ConsentNeeded)) {
			return obstacle
		}
		if obstacle == nil {
			obstacle = state.rewritePage(ctx, r)
		}
		if obstacle == nil && state.Continue == "" {
			return c.SetStoredVersions(ctx, crd, storage)
		}
	}
	if _, err := kube.Change(ctx, c, kube.Davit, crd, func(edited *crdcheck.CRD) {
		annotate(edited, migrationKey, string(naming.JSON(state)))
	}); err != nil {
		return err
	}
	left := &Migrating{Wait: time.Until(state.Began), Obstacle: obstacle, Stalled: time.Since(state.Advanced)}
	if obstacle != nil {
		// A converter is often back within a moment.
		left.Wait = min(max(left.Stalled/4, time.Second), maxRetryDelay)
	}
	left.progress = fmt.Sprintf("migrating %s to %s: %d of %d objects", crd.Name, storage, state.Done, state.Total)
	return left
}

// list reads the next page, and counts the objects.
func (m *migration) list(ctx context.Context, c *kube.Cluster, crd *crdcheck.CRD, limit int64) (*metav1.PartialObjectMetadataList, error) {
	version := crdcheck.ReadableVersion(crd)
	if version == nil {
		return nil, fmt.Errorf("CRD %s serves no version", crd.Name)
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	page := &metav1.PartialObjectMetadataList{}
	page.SetGroupVersionKind(crdcheck.ListKind(crd, version.Name))
	err := c.Reader.List(ctx, page, client.Limit(limit), client.Continue(m.Continue))
	if status, is := errors.AsType[*apierrors.StatusError](err); is && apierrors.IsResourceExpired(err) {
		// The API server offers a token for the rest. Whatever has changed since was stored at the storage version.
		m.Continue = status.ErrStatus.Continue
		err = c.Reader.List(ctx, page, client.Limit(limit), client.Continue(m.Continue))
	}
	if err != nil {
		return nil, fmt.Errorf("listing them: %w", err)
	}
	m.Total = m.Done + int64(len(page.Items)) + ptr.Deref(page.RemainingItemCount, 0)
	return page, nil
}

func (m *migration) rewritePage(ctx context.Context, r rewriter) error {
	page, err := m.list(ctx, r.cluster, r.crd, crdcheck.PageSize)
	if err != nil {
		return err
	}
	failures := make([]error, len(page.Items))
	rewrites, failed := errgroup.WithContext(ctx)
	rewrites.SetLimit(rewritesAtOnce)
	for i := range page.Items {
		if failed.Err() != nil {
			break
		}
		rewrites.Go(func() error {
			failures[i] = r.rewrite(ctx, &page.Items[i])
			return failures[i]
		})
	}
	_ = rewrites.Wait() // The first failure in the page's order is reported, so that the message holds still.
	if err := cmp.Or(cmp.Or(failures...), ctx.Err()); err != nil {
		return err
	}
	m.Done += int64(len(page.Items))
	m.Continue, m.Advanced = page.Continue, time.Now()
	return nil
}
