package install

import (
	"context"
	"slices"

	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// form is one of the states that an upgrade takes a CRD through.
type form struct {
	// versions is nil for those that the release ships.
	versions    []crdcheck.Version
	conversion  *extensionsv1.CustomResourceConversion
	annotations map[string]string
}

// awaitingConverter is the first form: the new versions, with the storage version as it was.
func (u *upgrade) awaitingConverter() form {
	versions := u.withOldVersions(crdcheck.StorageVersion(u.live.CRD).Name)
	return form{versions, u.conversion.wanted, map[string]string{awaitsConverter: u.storage()}}
}

// migrating is the second form: the new storage version, with the old versions still whole. Those that are going refuse
// writes. A value written through one might be dropped, and would name it in the managed fields.
func (u *upgrade) migrating() form {
	versions := u.withOldVersions(u.storage())
	for i := range versions {
		if next := crdcheck.VersionOf(u.next, versions[i].Name); versions[i].Served && (next == nil || !next.Served) {
			refuseWrites(&versions[i])
		}
	}
	state := migration{For: u.key(), From: crdcheck.StorageVersion(u.live.CRD).Name}
	return form{versions, u.live.Spec.Conversion, map[string]string{migrationKey: string(naming.JSON(state))}}
}

// final is the third form: the CRD as the release ships it.
func (u *upgrade) final() form { return form{conversion: u.conversion.wanted} }

// withOldVersions lists the next CRD's versions, with this storage version. Each other version that may hold objects
// has its live definition, and so has each that is going.
func (u *upgrade) withOldVersions(storage string) []crdcheck.Version {
	next := u.next.DeepCopy()
	for _, old := range u.live.DeepCopy().Spec.Versions {
		same := crdcheck.VersionOf(next, old.Name)
		switch {
		case same == nil:
			next.Spec.Versions = append(next.Spec.Versions, old)
		case slices.Contains(u.live.Status.StoredVersions, old.Name) && (!same.Storage || old.Name != storage):
			old.Served = old.Served || same.Served // The new release may need it before it can run.
			*same = old
		}
	}
	for i := range next.Spec.Versions {
		next.Spec.Versions[i].Storage = next.Spec.Versions[i].Name == storage
	}
	return next.Spec.Versions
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
	if err != nil || kube.Rehearsing(ctx) {
		return err
	}
	if to.versions == nil && u.live.Annotations[MayDrop] == "" {
		return nil // Nothing more is done to it.
	}
	return u.reread(ctx, written.GetGeneration())
}

// IsMigrating reports whether a CRD has the second form.
func IsMigrating(crd *kube.Metadata) bool { return migrationOf(crd).From != "" }

// CancelMigration gives a CRD its earlier storage version back, and takes writes through all versions again.
// It is for a migration whose plan has gone, so that the release which still runs keeps its API.
func CancelMigration(ctx context.Context, c *kube.Cluster, name string, isWanted func() bool) error {
	defer lockCRD(name)()
	live, err := readCRD(ctx, c, name)
	if live == nil || isWanted() {
		return err
	}
	from := migrationOf(live).From
	if crdcheck.VersionOf(live.CRD, from) == nil {
		return nil
	}
	_, err = kube.Change(ctx, c, kube.Davit, live.CRD, func(edited *crdcheck.CRD) {
		unannotate(edited, migrationKey)
		for i := range edited.Spec.Versions {
			version := &edited.Spec.Versions[i]
			version.Storage = version.Name == from
			acceptWrites(version)
		}
	})
	return err
}
