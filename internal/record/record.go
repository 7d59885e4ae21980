// Package record keeps, in Davit's own namespace and so out of tenants' reach, what each plan installed.
package record

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"davit.dev/davit/internal/apply"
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
	// Unvouched says that no catalog has those grants, so that they reach no further than a scoped group's account could grant.
	Unvouched bool `json:"unvouched,omitempty"`
}

// name is the same for each CSV that ever has that name, so that a record cannot be left behind unseen.
func name(namespace, csv string) string {
	return "davit-install-" + naming.FNV(namespace+"/"+csv)
}

// Write stores a record with the objects of its release, and keeps those of the last healthy one.
func Write(ctx context.Context, c *kube.Cluster, r Record, objects []*unstructured.Unstructured) error {
	ctx = kube.As(ctx, "")
	var parts map[string][]byte
	r.Content, parts = pack(objects)
	stored, err := store(ctx, c, r)
	if err != nil {
		return err
	}
	names := r.Content
	if r.LastHealthy != nil {
		names = slices.Concat(names, r.LastHealthy.Content)
	}
	return keep(ctx, c, stored, names, parts)
}

func store(ctx context.Context, c *kube.Cluster, r Record) (*corev1.ConfigMap, error) {
	r.Format = Format
	data := map[string]string{dataKey: string(naming.JSON(r))}
	if stored := c.Records.Get(c.Namespace, name(r.Namespace, r.Name)); stored != nil {
		return kube.Change(ctx, c, stored, func(stored *corev1.ConfigMap) { stored.Data = data })
	}
	stored := &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: c.Namespace, Name: name(r.Namespace, r.Name), Labels: map[string]string{kube.RecordLabel: "install"}}, Data: data,
	}
	return stored, c.Create(ctx, stored)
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
	stored := c.Records.Get(c.Namespace, name(csv.GetNamespace(), csv.GetName()))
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

// Close releases what the named CSV claimed and deletes its record.
func Close(ctx context.Context, c *kube.Cluster, csv kube.Key) error {
	stored := c.Records.Get(c.Namespace, name(csv.Namespace, csv.Name))
	if stored == nil {
		return nil
	}
	r, err := Parse(stored)
	if err != nil {
		// Refusing would keep the CSV, and its namespace, from ever being deleted.
		c.Event(stored, corev1.EventTypeWarning, "UnreadableRecord", err.Error())
		return nil
	}
	others := sync.OnceValue(func() bool { return allRecorded(c) })
	for _, claimed := range r.Claims {
		if err := apply.Release(ctx, c, &metav1.ObjectMeta{Namespace: r.Namespace, Name: r.Name}, claimed, others); err != nil {
			return err
		}
	}
	return c.Delete(ctx, stored)
}

// allRecorded reports whether each operator that a plan installed, and that is to stay, has a record.
func allRecorded(c *kube.Cluster) bool {
	return !slices.ContainsFunc(kube.WithoutCopies(c.CSVs.All()), func(csv *kube.CSV) bool {
		recorded, _ := Of(c, csv)
		return recorded == nil && csv.Annotations[naming.Properties] != "" && csv.DeletionTimestamp == nil && c.Successor(csv) == nil
	})
}
