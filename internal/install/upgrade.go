package install

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/plan"
)

// awaitsConverter annotates a CRD with the version that is to become its storage version once the new release runs.
const awaitsConverter = "davit.dev/awaits-converter"

// upgrade is the change of one of the operator's own CRDs. It is worked out afresh from the live CRD on each attempt,
// so an interrupted one simply goes on. It has up to three writes:
//
//  1. If the new storage version needs a converter that does not run yet: the new versions, with the storage version as it was.
//  2. If stored objects have to be migrated: the new storage version, with the old versions still whole. The migration follows.
//  3. The CRD as the release ships it.
type upgrade struct {
	Writer
	actor  kube.Actor
	live   *liveCRD
	next   *crdcheck.CRD
	change CRDChange

	// conversion is the one that the CRD ends with. The CSV's own controller switches a webhook off, when its server goes.
	conversion *extensionsv1.CustomResourceConversion
	// webhookEnds says that the release that is being replaced converts the CRD, and this one does not.
	webhookEnds bool
	// waits says that the storage version cannot move before the new release runs.
	waits bool
	// converted says that a webhook carries the objects to the new storage version.
	converted bool
}

func (w Writer) newUpgrade(actor kube.Actor, live *liveCRD, next *crdcheck.CRD, change CRDChange) *upgrade {
	u := &upgrade{Writer: w, actor: actor, live: live, next: next, change: change}
	u.conversion = plannedConversion(change.Release, next)
	willConvert := u.conversion != nil && u.conversion.Strategy == extensionsv1.WebhookConverter
	converts := crdcheck.HasWebhook(live.CRD)
	if converts {
		u.webhookEnds = !willConvert && change.Release != nil && Converts(w.cluster.Ancestors(change.Release), live.Name)
		if !willConvert || Converts([]*kube.CSV{change.Release}, live.Name) || ConversionIsOthers(live.CRD) {
			u.conversion = live.Spec.Conversion
		}
		willConvert = !u.webhookEnds
	}
	storage := crdcheck.StorageVersion(next).Name
	present := crdcheck.VersionOf(live.CRD, storage)
	converterKnowsIt := converts && present != nil && present.Served && live.Annotations[awaitsConverter] != storage
	moves := storage != crdcheck.StorageVersion(live.CRD).Name
	releaseIsToCome := change.Release != nil && !w.Runs()
	u.waits = moves && (converts || willConvert) && !converterKnowsIt && releaseIsToCome
	u.converted = converts && (converterKnowsIt || !moves) || willConvert && moves && (u.waits || converts)
	return u
}

func (u *upgrade) check() crdcheck.Change {
	check := crdcheck.Change{Live: u.live.CRD, Next: u.next, Converted: u.converted}
	if u.webhookEnds {
		check.Unconverted = versionsUsed(u.change.Release, u.live.Name)
	}
	return check
}

// needsMigration is true only if the change needs it, since a migration closes the way back.
func (u *upgrade) needsMigration() bool {
	storage := crdcheck.StorageVersion(u.next).Name
	return len(u.check().Stranded()) > 0 || u.webhookEnds && !storesOnly(u.live.CRD, storage)
}

// key identifies the change in the record of its migration.
func (u *upgrade) key() string { return naming.HashJSON(u.next.Spec.Versions) }

// isJudged reports whether the second write has been made. Whatever consent allowed to be dropped is being dropped since.
func (u *upgrade) isJudged() bool {
	return migrationOf(u.live).For == u.key() && crdcheck.StorageVersion(u.live.CRD).Name == crdcheck.StorageVersion(u.next).Name
}

func (u *upgrade) run(ctx context.Context) error {
	if err := u.keepAPIsInUse(u.live.CRD, u.next); err != nil {
		return err
	}
	if kube.Rehearsing(ctx) {
		return u.rehearse(ctx)
	}
	if u.waits {
		return u.prepareForConverter(ctx)
	}
	if !u.isJudged() {
		if err := u.judgeForGood(ctx); err != nil {
			return err
		}
		if u.needsMigration() {
			if err := u.write(ctx, u.withOldVersions(crdcheck.StorageVersion(u.next).Name)); err != nil {
				return err
			}
		}
	}
	if u.needsMigration() {
		if err := u.migrateAndReread(ctx, u.key()); err != nil {
			return err
		}
	}
	if err := u.write(ctx, u.final()); err != nil {
		return err
	}
	_, err := kube.Change(ctx, u.cluster, u.actor, u.live.untyped, func(edited *unstructured.Unstructured) { unannotate(edited, MayDrop) })
	return err
}

func (u *upgrade) rehearse(ctx context.Context) error {
	if u.isJudged() {
		return nil
	}
	// The API server refuses the final form for as long as it lacks a stored version.
	first := u.final()
	if u.needsMigration() {
		first = u.withOldVersions(crdcheck.StorageVersion(u.next).Name)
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
	// As under OLM, a release with a conversion webhook is trusted to put its objects right.
	hasWebhook := u.conversion != nil && u.conversion.Strategy == extensionsv1.WebhookConverter && !u.webhookEnds
	if !hasWebhook {
		violation = cmp.Or(findings.SchemaViolation, violation)
	} else if findings.SchemaViolation != "" && kube.Rehearsing(ctx) {
		u.change.Warn(fmt.Sprintf("a stored object fails the new schema of %s unless conversion changes it: %s", u.live.Name, findings.SchemaViolation))
	}
	if violation != "" {
		return plan.Lasting(fmt.Errorf("the CRD cannot be updated: error validating existing CRs against new CRD's schema for %q: "+
			"updated validation is too restrictive: %s", u.live.Name, violation))
	}
	return consentTo(findings.Losses, u.live.CRD)
}

// judgeForGood is judge with no room for a value to be written between the look and the change.
func (u *upgrade) judgeForGood(ctx context.Context) (err error) {
	// A CRD from before structural schemas prunes nothing, and takes no CEL rule.
	if !u.check().MayDropValues() || u.live.Spec.PreserveUnknownFields {
		return u.judge(ctx)
	}
	paused, err := pauseWrites(ctx, u.cluster, u.actor, u.live)
	if err != nil {
		return err
	}
	u.live.Annotations = paused.Annotations // Consent may have been withdrawn meanwhile.
	u.live.untyped = paused.untyped
	return u.judge(ctx)
}

// prepareForConverter makes the first write. The converter that runs now is the last that is sure to know the older versions.
func (u *upgrade) prepareForConverter(ctx context.Context) error {
	storage := crdcheck.StorageVersion(u.live.CRD).Name
	staged := u.live.Annotations[awaitsConverter] != ""
	olderAreStranded := slices.ContainsFunc(u.check().Stranded(), func(version string) bool { return version != storage })
	if crdcheck.HasWebhook(u.live.CRD) && !staged && !storesOnly(u.live.CRD, storage) && (olderAreStranded || u.webhookEnds) {
		if err := u.migrateAndReread(ctx, awaitsConverter); err != nil {
			return err
		}
	}
	if staged && u.HasMarked(u.live) {
		return nil
	}
	return u.write(ctx, u.withOldVersions(storage))
}

func (u *upgrade) migrateAndReread(ctx context.Context, key string) error {
	if err := migrate(ctx, u.cluster, u.live.CRD, key); err != nil {
		return err
	}
	return u.reread(ctx, u.live.Generation)
}

// reread fails if the CRD's spec is no longer of that generation, since all that was decided rests on it.
func (u *upgrade) reread(ctx context.Context, generation int64) error {
	live, err := rereadCRD(ctx, u.cluster, u.live, generation)
	if err == nil {
		u.live = live
	}
	return err
}

// form is one of the states that an upgrade takes a CRD through.
type form struct {
	versions    []crdcheck.Version
	conversion  *extensionsv1.CustomResourceConversion
	annotations map[string]string
}

func (u *upgrade) final() form { return form{conversion: u.conversion} }

// withOldVersions is the next CRD with this storage version, and with the live definition of each other version that may
// hold objects.
func (u *upgrade) withOldVersions(storage string) form {
	next := u.next.DeepCopy()
	for _, name := range u.live.Status.StoredVersions {
		old := crdcheck.VersionOf(u.live.CRD, name)
		switch same := crdcheck.VersionOf(next, name); {
		case old == nil, same != nil && same.Storage && name == storage:
		case same == nil:
			next.Spec.Versions = append(next.Spec.Versions, *old)
		default:
			// The new release may need the version served before it can run.
			served := same.Served || old.Served
			*same = *old
			same.Served = served
		}
	}
	for i := range next.Spec.Versions {
		next.Spec.Versions[i].Storage = next.Spec.Versions[i].Name == storage
	}
	if wanted := crdcheck.StorageVersion(u.next).Name; wanted != storage {
		return form{next.Spec.Versions, u.conversion, map[string]string{awaitsConverter: wanted}}
	}
	return form{next.Spec.Versions, u.live.Spec.Conversion, map[string]string{migrationKey: string(naming.JSON(migration{For: u.key()}))}}
}

func (u *upgrade) write(ctx context.Context, to form) error {
	desired := u.change.Object.DeepCopy()
	desired.SetAnnotations(naming.Merge(desired.GetAnnotations(), u.marks(u.live), to.annotations))
	desired.SetLabels(naming.Merge(desired.GetLabels(), map[string]string{madeIn: homeOf(u.live)}))
	if to.versions != nil {
		if err := setSpecField(desired, "versions", to.versions); err != nil {
			return err
		}
	}
	if err := setConversion(desired, to.conversion); err != nil {
		return err
	}
	written, err := apply.Onto(ctx, u.cluster, u.actor, desired, u.live.untyped)
	if err != nil || kube.Rehearsing(ctx) || to.annotations == nil && u.live.Annotations[MayDrop] == "" {
		return err
	}
	return u.reread(ctx, written.GetGeneration())
}
