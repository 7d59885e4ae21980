package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
)

// awaitsConverter annotates a CRD with the version that is to become its storage version once the new release runs.
const awaitsConverter = "davit.dev/awaits-converter"

// upgrade is the change of one of the operator's own CRDs. It is worked out afresh from the live CRD on each attempt,
// so an interrupted one simply goes on. It takes the CRD through up to three forms:
//
//  1. awaitingConverter, if the new storage version needs a converter that does not run yet;
//  2. migrating, if the stored objects have to be rewritten;
//  3. final.
type upgrade struct {
	Writer
	actor      kube.Actor
	live       *liveCRD
	next       *crdcheck.CRD
	change     CRDChange
	conversion conversionPlan
	// migrates is true only if the change needs it, since a migration closes the way back.
	migrates bool
}

// storage names the next storage version.
func (u *upgrade) storage() string { return crdcheck.StorageVersion(u.next).Name }

// key identifies the change in the record of its migration.
func (u *upgrade) key() string { return naming.HashJSON(u.next.Spec.Versions) }

// isUnderWay reports whether the CRD has this change's second form. What consent allowed to be dropped is being dropped
// since.
func (u *upgrade) isUnderWay() bool {
	return migrationOf(u.live).For == u.key() && crdcheck.StorageVersion(u.live.CRD).Name == u.storage()
}

func (u *upgrade) check() crdcheck.Change {
	check := crdcheck.Change{Live: u.live.CRD, Next: u.next, Converted: u.conversion.carries, Migrates: u.migrates}
	if u.conversion.carries && !u.conversion.awaitsRelease {
		check.Convert = converterOf(u.cluster, u.live.CRD)
	}
	if u.conversion.ends {
		check.Unconverted = versionsUsed(u.change.Release, u.live.Name)
	}
	return check
}

func (u *upgrade) needsMigration(ctx context.Context) (bool, error) {
	if u.isUnderWay() || len(u.check().Stranded()) > 0 || u.conversion.ends && !storesOnly(u.live.CRD, u.storage()) {
		return true, nil
	}
	return rewriter{u.cluster, u.live.CRD, u.next}.hasManagersAtRemovedVersions(ctx)
}

func (u *upgrade) run(ctx context.Context) error {
	if err := u.keepAPIsInUse(u.live.CRD, u.next); err != nil {
		return err
	}
	u.conversion = u.planConversion(u.live.CRD, u.next, u.change.Release)
	err := u.advance(ctx)
	// The new release may be the very fix for a converter that is down, so the rest waits for its own.
	if errors.Is(err, crdcheck.ErrConverter) && u.conversion.hasWebhook() && u.change.Release != nil && !u.Runs() {
		u.conversion.awaitsRelease, u.conversion.isDown = true, true
		return u.advance(ctx)
	}
	return err
}

func (u *upgrade) advance(ctx context.Context) (err error) {
	if u.migrates, err = u.needsMigration(ctx); err != nil {
		return err
	}
	if kube.Rehearsing(ctx) {
		return u.rehearse(ctx)
	}
	if u.conversion.awaitsRelease {
		return u.prepareForConverter(ctx)
	}
	if !u.isUnderWay() {
		if err := u.judgeForGood(ctx); err != nil {
			return err
		}
	}
	if u.migrates {
		if err := u.migrate(ctx); err != nil {
			return err
		}
	}
	if err := u.write(ctx, u.final()); err != nil {
		return err
	}
	_, err = kube.Change(ctx, u.cluster, u.actor, u.live.untyped, func(edited *unstructured.Unstructured) {
		unannotate(edited, MayDrop)
	})
	return err
}

func (u *upgrade) rehearse(ctx context.Context) error {
	if u.isUnderWay() {
		return nil
	}
	// The API server refuses the final form for as long as it lacks a stored version.
	first := u.final()
	if u.migrates {
		first = u.migrating()
	}
	if err := u.write(ctx, first); err != nil {
		return err
	}
	return u.judge(ctx)
}

// judge asks whether each stored object reads the same afterwards, and can still be written.
func (u *upgrade) judge(ctx context.Context) error {
	findings, err := u.check().Check(ctx, u.cluster.Reader)
	if err != nil {
		return err
	}
	violation := findings.RuleViolation
	switch {
	case !u.conversion.hasWebhook():
		violation = cmp.Or(findings.SchemaViolation, violation)
	case findings.SchemaViolation != "" && kube.Rehearsing(ctx):
		// As under OLM, a release with a conversion webhook is trusted to put its objects right.
		const warning = "a stored object fails the new schema of %s unless conversion changes it: %s"
		u.change.Warn(fmt.Sprintf(warning, u.live.Name, findings.SchemaViolation))
	}
	if violation != "" {
		const refusal = "the CRD cannot be updated: error validating existing CRs against new CRD's schema for %q: " +
			"updated validation is too restrictive: %s"
		return plan.Lasting(fmt.Errorf(refusal, u.live.Name, violation))
	}
	return consentTo(findings.Losses, u.live.CRD)
}

// judgeForGood is judge with no room for a value to be written between the look and the change.
func (u *upgrade) judgeForGood(ctx context.Context) error {
	// A CRD from before structural schemas prunes nothing, and takes no CEL rule.
	if !u.check().MayDropValues() || u.live.Spec.PreserveUnknownFields {
		return u.judge(ctx)
	}
	paused, err := pauseWrites(ctx, u.cluster, u.actor, u.live)
	if err != nil {
		return err
	}
	// The objects are judged against the schemas without the pause, and against the consent as it stands now.
	u.live.Annotations, u.live.untyped = paused.Annotations, paused.untyped
	return u.judge(ctx)
}

func (u *upgrade) migrate(ctx context.Context) error {
	if !u.isUnderWay() {
		if err := u.write(ctx, u.migrating()); err != nil {
			return err
		}
	}
	if err := migrate(ctx, rewriter{u.cluster, u.live.CRD, u.next}, u.key()); err != nil {
		return err
	}
	return u.reread(ctx, u.live.Generation)
}

// prepareForConverter writes the first form.
func (u *upgrade) prepareForConverter(ctx context.Context) error {
	prepared := u.live.Annotations[awaitsConverter] != ""
	if prepared && u.HasMarked(u.live) {
		return nil
	}
	// The converter that runs now is the last that is sure to know the versions before the present storage version.
	storage := crdcheck.StorageVersion(u.live.CRD).Name
	olderAreStranded := slices.ContainsFunc(u.check().Stranded(), func(version string) bool {
		return version != storage
	})
	answers := crdcheck.HasWebhook(u.live.CRD) && !prepared && !u.conversion.isDown
	if answers && (olderAreStranded || u.conversion.ends) {
		if err := migrateInPlace(ctx, u.cluster, u.live.CRD, awaitsConverter); err != nil {
			return err
		}
		if err := u.reread(ctx, u.live.Generation); err != nil {
			return err
		}
	}
	return u.write(ctx, u.awaitingConverter())
}

// reread fails if the CRD's spec is no longer of that generation, since all that was decided rests on it.
func (u *upgrade) reread(ctx context.Context, generation int64) error {
	live, err := rereadCRD(ctx, u.cluster, u.live, generation)
	if err == nil {
		u.live = live
	}
	return err
}
