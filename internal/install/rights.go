package install

import (
	"slices"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// Rights are those that an install has to work with.
type Rights struct {
	// Installer is the service account of a scoped group, or else Davit.
	Installer kube.Actor
	// Vouched says that the object at hand is as a global catalog offers it, so that no tenant chose its content.
	Vouched bool
}

// RightsUnder returns the rights of an install in a namespace with these groups. Of several, a scoped one counts.
func RightsUnder(groups ...*operatorsv1.OperatorGroup) Rights {
	for _, group := range groups {
		if group.Spec.ServiceAccountName != "" {
			return Rights{Installer: kube.Account(group.Namespace, group.Spec.ServiceAccountName)}
		}
	}
	return Rights{Installer: kube.Davit}
}

// Scoped reports whether a service account bounds the install.
func (r Rights) Scoped() bool { return r.Installer != kube.Davit }

// Purpose is what a write is for.
type Purpose int

const (
	// Install is writing what a plan or a CSV asks for.
	Install Purpose = iota
	// ExtendRights is giving an operator its rights in its target namespaces.
	ExtendRights
	// Adopt is marking an object that OLM made as an operator's.
	Adopt
	// WriteOwnCRD is writing a CRD that is new, or that this install brought.
	WriteOwnCRD
	// WriteOtherCRD is writing any other CRD.
	WriteOtherCRD
	// RemoveOwn is removing what the install provably made.
	RemoveOwn
	// RemoveOther is removing anything else.
	RemoveOther
	// Publish is writing the roles that Davit itself defines: for an operator's condition, and for the users of its
	// APIs.
	Publish
)

// ActorFor decides whose rights a write is made with. This is rule 4.
func (r Rights) ActorFor(purpose Purpose) kube.Actor {
	switch purpose {
	case WriteOwnCRD, RemoveOwn, Publish:
		return kube.Davit
	case ExtendRights, Adopt, WriteOtherCRD:
		if r.Vouched {
			return kube.Davit
		}
	}
	return r.Installer
}

// MayPublish reports whether people get rights on a CRD because a CSV lists it as owned.
func (r Rights) MayPublish(c *kube.Cluster, csv *kube.CSV, crd string) bool {
	return !isOLMs(crd) && (!r.Scoped() || Shipped(c, csv, crd))
}

// Shipped reports whether a plan installed a CRD with a CSV. The proof is on the CRD, out of a tenant's reach.
func Shipped(c *kube.Cluster, csv *kube.CSV, name string) bool {
	crd := c.CRDs.Get("", name)
	return crd != nil && naming.Contains(crd.Annotations, naming.Alongside(csv.Namespace, csv.Name))
}

var olmResources = []string{
	"catalogsources", "clusterserviceversions", "installplans", "olmconfigs",
	"operatorconditions", "operatorgroups", "operators", "subscriptions",
}

// isOLMs reports whether a CRD is one of those by which Davit is told what to do.
func isOLMs(crd string) bool {
	return slices.ContainsFunc(olmResources, func(resource string) bool {
		return crd == resource+"."+v1alpha1.GroupName
	})
}
