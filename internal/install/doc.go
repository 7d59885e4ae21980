// Package install is the path by which Davit changes a cluster for an operator. Four rules govern it,
// and one function decides each:
//
//  1. Davit changes only what is the operator's: [OwnershipOf].
//  2. Consent is an annotation on the object at risk: [Request.IsGivenBy].
//  3. No stored value and no API in use goes unasked: [Writer.ChangeCRD], and [Writer.StopConversion] for
//     the one change that no bundle ships.
//  4. Every write has a named actor, and nobody gains rights through Davit: [Rights.ActorFor].
//
// A [Writer] applies them. Installs, upgrades, rollbacks, repairs, adoptions and uninstalls all write through one.
package install
