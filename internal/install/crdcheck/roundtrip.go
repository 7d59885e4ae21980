package crdcheck

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/pruning"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Converter has a CRD's webhook convert objects to a version. It stores nothing, and keeps their order.
type Converter func(ctx context.Context, objects Objects, version string) (Objects, error)

// ErrConverter is the error of a check that a converter has failed.
var ErrConverter = errors.New("trying the converter")

// convertedVersions are those whose stored objects a webhook is going to carry to another version.
func (c Change) convertedVersions() []*Version {
	storage := StorageVersion(c.Next).Name
	if c.Convert == nil || !c.Migrates && storage == StorageVersion(c.Live).Name {
		return nil
	}
	var versions []*Version
	for _, name := range c.Live.Status.StoredVersions {
		if version := VersionOf(c.Live, name); version != nil && version.Served && name != storage {
			versions = append(versions, version)
		}
	}
	return versions
}

// checkRoundTrip takes each object to the next storage version and back, and adds what does not return to the losses.
// Only a converter knows where a field goes, and it may have no place for one.
func (c Change) checkRoundTrip(ctx context.Context, reader client.Reader, from *Version, losses *Losses) error {
	storage := StorageVersion(c.Next)
	stored, err := compile(storage)
	if err != nil {
		return err
	}
	before := compileLive(from)
	return eachPage(ctx, reader, c.Live, from.Name, func(objects Objects) error {
		there, err := c.Convert(ctx, objects, storage.Name)
		if err != nil {
			return fmt.Errorf("%w of %s: %w", ErrConverter, c.Live.Name, err)
		}
		for _, object := range there {
			pruning.Prune(object.Object, stored.shape, true)
		}
		back, err := c.Convert(ctx, there, from.Name)
		if err != nil {
			return fmt.Errorf("%w of %s: %w", ErrConverter, c.Live.Name, err)
		}
		for i := range objects {
			back[i].Object["metadata"] = objects[i].Object["metadata"]
			dropDefaults(objects[i].Object, before.shape)
			lost := missing(objects[i].Object, back[i].Object, before.shape, place{})
			losses.add(&objects[i], slices.DeleteFunc(lost, func(value Value) bool { return isEmpty(value.Value) }))
		}
		return nil
	})
}

// isEmpty reports whether a value is one that converters commonly leave out, since it means the same as none.
func isEmpty(value any) bool {
	switch typed := value.(type) {
	case map[string]any:
		for _, child := range typed {
			if !isEmpty(child) {
				return false
			}
		}
		return true
	case []any:
		return len(typed) == 0
	}
	return value == nil || reflect.ValueOf(value).IsZero()
}
