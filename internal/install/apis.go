package install

import (
	"fmt"
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/plan"
)

// APIInUseReason is that of a plan's condition while it waits with an *APIInUse.
const APIInUseReason = "APIInUse"

// APIInUse is the error of a change that would take an API from a running operator.
type APIInUse struct {
	CRD, Version string
	User         kube.Key
}

func (e *APIInUse) Error() string {
	return fmt.Sprintf("the new form of CRD %s stops serving %s, which %s uses; upgrade or uninstall that operator, "+
		"or pin this one to a release that serves %s", e.CRD, e.Version, e.User, e.Version)
}

// keepAPIsInUse refuses a change after which another running operator would lack a version that it owns or requires.
func (w Writer) keepAPIsInUse(live, next *crdcheck.CRD) error {
	// The operator's own earlier release is about to be replaced.
	exempt := func(csv *kube.CSV) bool { return w.includes(csv) || isGoing(csv) || w.upgradesAlong(csv) }
	if inUse := w.lostAPI(live, next, exempt); inUse != nil {
		return inUse
	}
	return nil
}

func (w Writer) lostAPI(live, next *crdcheck.CRD, exempt func(*kube.CSV) bool) *APIInUse {
	for _, csv := range kube.WithoutCopies(w.cluster.CSVs.By(kube.ByCRD, live.Name)) {
		if !HasStarted(csv) || w.cluster.Successor(csv) != nil || exempt(csv) {
			continue
		}
		for _, version := range versionsUsed(csv, live.Name) {
			if apihelpers.HasServedCRDVersion(live, version) && !apihelpers.HasServedCRDVersion(next, version) {
				return &APIInUse{CRD: live.Name, Version: version, User: client.ObjectKeyFromObject(csv)}
			}
		}
	}
	return nil
}

// upgradesAlong reports whether another install is about to upgrade to the same release. Each would else wait for the
// other.
func (w Writer) upgradesAlong(csv *kube.CSV) bool {
	plans := w.cluster.Plans.By(kube.ByCSV, csv.Namespace+"/"+w.CSV)
	return w.hasPeer(csv) && slices.ContainsFunc(plans, func(theirs *v1alpha1.InstallPlan) bool {
		reason := theirs.Status.GetCondition(v1alpha1.InstallPlanInstalled).Reason
		waitsOnlyForThis := reason == APIInUseReason || reason == MigratingReason || reason == StoredValuesAtRisk
		return theirs.Spec.Approved && !plan.Finished(theirs) && waitsOnlyForThis
	})
}

// HasStarted reports whether a CSV has ever been let through to install, as far as its history goes.
func HasStarted(csv *kube.CSV) bool {
	return slices.ContainsFunc(csv.Status.Conditions, func(past v1alpha1.ClusterServiceVersionCondition) bool {
		return past.Phase == v1alpha1.CSVPhaseInstalling || past.Phase == v1alpha1.CSVPhaseSucceeded
	})
}

// versionsUsed lists the versions of a CRD that a CSV owns or requires.
func versionsUsed(csv *kube.CSV, crd string) (versions []string) {
	crds := csv.Spec.CustomResourceDefinitions
	for _, described := range slices.Concat(crds.Owned, crds.Required) {
		if described.Name == crd {
			versions = append(versions, described.Version)
		}
	}
	return versions
}
