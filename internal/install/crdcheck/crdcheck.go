// Package crdcheck finds out what a CRD's new form would do to the objects that are stored under it. It only reads.
package crdcheck

import (
	"context"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/plan"
)

// Change is a CRD's present form and its next.
type Change struct {
	Live, Next *CRD
	// Converted says that a webhook will carry the objects to the next storage version.
	// Without one an object moves there as it is, less the fields that the version lacks.
	Converted bool
	// Convert asks that webhook. It is nil if that cannot be done yet.
	Convert Converter
	// Migrates says that every object is going to be rewritten at the next storage version.
	Migrates bool
	// Unconverted are versions that a webhook serves now, and that stay in use when it has gone.
	Unconverted []string
}

// Findings are what a change makes worse.
type Findings struct {
	Losses Losses
	// SchemaViolation and RuleViolation each name an object that could no longer be written:
	// one that fails the OpenAPI schema, and one that fails a CEL rule.
	SchemaViolation, RuleViolation string
}

// comparison holds the objects, as one live version shows them, against one of the next CRD's schemas.
type comparison struct {
	from, to *Version
	// written says that clients will write the objects through that schema.
	written bool
}

// comparisons leaves out those that no object could fail, so that most upgrades read no object at all.
func (c Change) comparisons() []comparison {
	var all []comparison
	liveStorage, nextStorage := StorageVersion(c.Live), StorageVersion(c.Next)
	for i := range c.Live.Spec.Versions {
		from := &c.Live.Spec.Versions[i]
		if !from.Served {
			continue
		}
		same := VersionOf(c.Next, from.Name)
		staysServed := same != nil && same.Served
		if staysServed || same == nextStorage {
			all = append(all, comparison{from, same, staysServed})
		}
		holdsObjects := slices.Contains(c.Live.Status.StoredVersions, from.Name)
		moves := holdsObjects && (liveStorage.Name != nextStorage.Name || c.Migrates)
		// A storage version that is not served can be seen only through the others.
		if !c.Converted && same != nextStorage && (moves || !liveStorage.Served) {
			all = append(all, comparison{from, nextStorage, !staysServed && nextStorage.Served})
		}
		for _, name := range c.Unconverted {
			if to := VersionOf(c.Next, name); to != nil && same == nextStorage && to != same {
				all = append(all, comparison{from, to, false})
			}
		}
	}
	return slices.DeleteFunc(all, func(one comparison) bool {
		before, after := schemaOf(one.from), schemaOf(one.to)
		return keepsFields(before, after) && (!one.written || accepts(before, after))
	})
}

// MayDropValues reports whether the next CRD, or its converter, may have no place for a field that an object could
// have.
func (c Change) MayDropValues() bool {
	return len(c.convertedVersions()) > 0 || slices.ContainsFunc(c.comparisons(), func(one comparison) bool {
		return !keepsFields(schemaOf(one.from), schemaOf(one.to))
	})
}

// Stranded lists the stored versions from which the next CRD could not read objects whole.
// Those objects have to be rewritten at the storage version first.
func (c Change) Stranded() []string {
	return slices.DeleteFunc(slices.Clone(c.Live.Status.StoredVersions), func(name string) bool {
		before, after := VersionOf(c.Live, name), VersionOf(c.Next, name)
		return before == nil || after != nil && (after.Storage || keepsFields(schemaOf(before), schemaOf(after)))
	})
}

// Check reads the stored objects, page by page, if the change could harm any.
func (c Change) Check(ctx context.Context, reader client.Reader) (Findings, error) {
	var findings Findings
	for _, one := range c.comparisons() {
		inspect, err := c.inspector(ctx, one, &findings)
		if err != nil {
			err = fmt.Errorf("the CRD cannot be updated: schema of version %s: %w", one.to.Name, err)
			return findings, plan.Lasting(err)
		}
		if err := Each(ctx, reader, c.Live, one.from.Name, inspect); err != nil {
			return findings, err
		}
	}
	for _, version := range c.convertedVersions() {
		if err := c.checkRoundTrip(ctx, reader, version, &findings.Losses); err != nil {
			return findings, err
		}
	}
	return findings, nil
}

func (c Change) inspector(ctx context.Context, one comparison, findings *Findings) (func(*unstructured.Unstructured), error) {
	after, err := compile(one.to)
	if err != nil {
		return nil, err
	}
	before, storage := compileLive(one.from), compileLive(StorageVersion(c.Live))
	return func(object *unstructured.Unstructured) {
		chosen := object.DeepCopy()
		dropDefaults(chosen.Object, before.shape)
		dropDefaults(chosen.Object, storage.shape)
		findings.Losses.add(chosen, after.dropped(chosen.Object))
		if !one.written {
			return
		}
		if findings.SchemaViolation == "" {
			findings.SchemaViolation = newFaults(object, before.schemaFaults, after.schemaFaults)
		}
		if findings.RuleViolation == "" {
			findings.RuleViolation = newFaults(object, before.ruleFaults(ctx), after.ruleFaults(ctx))
		}
	}, nil
}
