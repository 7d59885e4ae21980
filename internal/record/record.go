// Package record keeps, in Davit's own namespace and so out of tenants' reach, what each plan installed.
package record

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
)

// Format is the version of the format that this release writes.
const Format = 1

const dataKey = "record.json"

// Record is what a plan installed for one CSV.
type Record struct {
	Format int `json:"version"`
	// Namespace and UID are the CSV's.
	Namespace string    `json:"namespace"`
	UID       types.UID `json:"uid"`
	Lineage
	// Objects are those that are kept in repair.
	Objects []*kube.Metadata `json:"objects,omitempty"`
	// Claims are the objects that go when no CSV ships them any more.
	Claims []*kube.Metadata `json:"claims,omitempty"`
	// Grants are the only rights that the operator gets in its target namespaces.
	Grants []render.Grant `json:"grants,omitempty"`
	// Adopted says that OLM made the install, so that its rights in the targets follow its labelled roles, as they did.
	Adopted bool `json:"adopted,omitempty"`
	// ListsAllClaims says of an adoption that Claims has all that the bundle ships, whatever the live objects hold.
	ListsAllClaims bool `json:"listsAllClaims,omitempty"`
	// Unvouched says that no global catalog has those grants, so that they reach no further than a scoped group's account could grant.
	Unvouched bool `json:"unvouched,omitempty"`
}

// IsVouched reports whether no tenant of a scoped group chose the release's objects.
func (r *Record) IsVouched() bool { return r.Vouched || !r.Adopted && !r.Unvouched }

// NeedsAdopting reports whether the record is of an adoption that noted only the objects which were as the bundle has them.
func (r *Record) NeedsAdopting() bool { return r.Adopted && !r.ListsAllClaims }

// Claimed reports whether an object is among the Claims.
func (r *Record) Claimed(object *kube.Metadata) bool {
	return lists(r.Claims, object.Kind, object.Name)
}

// Repairs reports whether an object is among the Objects.
func (r *Record) Repairs(kind, name string) bool { return lists(r.Objects, kind, name) }

func lists(objects []*kube.Metadata, kind, name string) bool {
	return slices.ContainsFunc(objects, func(listed *kube.Metadata) bool { return listed.Kind == kind && listed.Name == name })
}

// names are the two that a CSV's record may have. They are the same for each CSV that ever has that name, so that a record
// cannot be left behind unseen. Tenants choose names, and can make the first hash collide. Nobody can do that to the second.
func names(csv kube.Key) [2]string {
	const prefix = "davit-install-"
	return [2]string{prefix + naming.FNV(csv.String()), fmt.Sprintf("%s%x", prefix, sha256.Sum256([]byte(csv.String())))}
}

// Stored returns the ConfigMap of the named CSV's record, or nil.
func Stored(c *kube.Cluster, csv kube.Key) *corev1.ConfigMap {
	usual, spare := names(csv)[0], names(csv)[1]
	if stored := c.Records.Get(c.Namespace, spare); stored != nil {
		return stored
	}
	stored := c.Records.Get(c.Namespace, usual)
	if stored == nil {
		return nil
	}
	// A damaged one is taken for the CSV's, so that the damage is reported.
	var of struct{ Namespace, Name string }
	if json.Unmarshal([]byte(stored.Data[dataKey]), &of) == nil && of.Name != "" && kube.Key(of) != csv {
		return nil
	}
	return stored
}

// Write stores a record with the objects of its release, and keeps those of the last healthy one.
func Write(ctx context.Context, c *kube.Cluster, r Record, objects []*unstructured.Unstructured) error {
	var parts map[string][]byte
	r.Content, parts = pack(objects)
	stored, err := store(ctx, c, r)
	if err != nil {
		return err
	}
	kept := r.Content
	if r.LastHealthy != nil {
		kept = slices.Concat(kept, r.LastHealthy.Content)
	}
	return keep(ctx, c, stored, kept, parts)
}

func store(ctx context.Context, c *kube.Cluster, r Record) (*corev1.ConfigMap, error) {
	r.Format = Format
	data := map[string]string{dataKey: string(naming.JSON(r))}
	csv := kube.Key{Namespace: r.Namespace, Name: r.Name}
	if stored := Stored(c, csv); stored != nil {
		return kube.Change(ctx, c, kube.Davit, stored, func(stored *corev1.ConfigMap) { stored.Data = data })
	}
	name := names(csv)[0]
	if c.Records.Get(c.Namespace, name) != nil {
		name = names(csv)[1]
	}
	stored := &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: c.Namespace, Name: name, Labels: map[string]string{kube.RecordLabel: "install"}}, Data: data,
	}
	return stored, c.Create(ctx, kube.Davit, stored)
}

// MarkHealthy notes that a CSV has run well for long enough. Its status forgets that in time.
func MarkHealthy(ctx context.Context, c *kube.Cluster, csv metav1.Object) error {
	r, err := Of(c, csv)
	if r == nil {
		return err
	}
	r.Healthy = true
	_, err = store(ctx, c, *r)
	return err
}

// Of returns a CSV's record, or nil if no plan of Davit's made it.
func Of(c *kube.Cluster, csv metav1.Object) (*Record, error) {
	stored := Stored(c, kube.Key{Namespace: csv.GetNamespace(), Name: csv.GetName()})
	if stored == nil {
		return nil, nil
	}
	r, err := Parse(stored)
	if err != nil || r.UID != csv.GetUID() {
		return nil, err
	}
	return r, nil
}

// Parse reads a record's ConfigMap.
func Parse(stored *corev1.ConfigMap) (*Record, error) {
	r := &Record{}
	if err := json.Unmarshal([]byte(stored.Data[dataKey]), r); err != nil {
		return nil, fmt.Errorf("install record %s/%s is damaged: %w", stored.Namespace, stored.Name, err)
	}
	if r.Format != Format {
		return nil, fmt.Errorf("install record %s/%s has format %d, and this release reads %d", stored.Namespace, stored.Name, r.Format, Format)
	}
	return r, nil
}

// OnChange reports each CSV whose record changes.
func OnChange(c *kube.Cluster, changed func(csv kube.Key)) {
	c.Records.OnChange(func(before, after *corev1.ConfigMap) {
		if r, err := Parse(cmp.Or(after, before)); err == nil {
			changed(kube.Key{Namespace: r.Namespace, Name: r.Name})
		}
	})
}
