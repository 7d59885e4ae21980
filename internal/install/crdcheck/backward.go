package crdcheck

import (
	"context"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/plan"
	"davit.dev/davit/internal/tenancy"
)

// Backward refuses to go back to an operator that was written for an older CRD, if it could not work with what is
// stored. The live CRD stays, but that operator would drop the fields that it does not know whenever it wrote an
// object. Converted says that a webhook will go on converting. Only the objects in its targets count, since the others
// may be those of another install, which stays.
func Backward(ctx context.Context, reader client.Reader, live, older *CRD, converted bool, targets tenancy.Targets) error {
	refuse := func(format string, args ...any) error {
		cause := fmt.Sprintf(format, args...)
		return plan.Lasting(fmt.Errorf("going back would strand data of %s: %s", live.Name, cause))
	}
	for _, stored := range live.Status.StoredVersions {
		if VersionOf(older, stored) == nil {
			return refuse("objects may be stored as version %s, which the earlier release does not know", stored)
		}
	}
	used := StorageVersion(older).Name
	if now := VersionOf(live, used); now == nil || !now.Served {
		return refuse("the earlier release uses version %s, which is no longer served", used)
	}
	// One version shows every object. Reading a second may need a conversion webhook that has failed.
	storage := StorageVersion(live)
	known := VersionOf(older, storage.Name)
	if !converted && used != storage.Name {
		// The earlier release would read and write the stored fields as if they were those of its own version.
		known = StorageVersion(older)
		if HasWebhook(live) || !keepsFields(schemaOf(known), schemaOf(storage)) {
			return refuse("objects are stored as version %s, and the earlier release uses %s and has no converter",
				storage.Name, used)
		}
	}
	earlier, err := compile(known)
	if err != nil {
		return refuse("schema of version %s: %v", storage.Name, err)
	}
	present := compileLive(storage)
	var findings Findings
	err = Each(ctx, reader, live, storage.Name, func(object *unstructured.Unstructured) {
		if namespace := object.GetNamespace(); namespace != "" && !targets.Has(namespace) {
			return
		}
		// An operator writes the status anew, and the API server puts the defaults back.
		delete(object.Object, "status")
		if findings.SchemaViolation == "" {
			findings.SchemaViolation = newFaults(object, present.schemaFaults, earlier.schemaFaults)
		}
		dropDefaults(object.Object, present.shape)
		findings.Losses.add(object, earlier.dropped(object.Object))
	})
	switch {
	case err != nil:
		return err
	case findings.Losses.Counts != nil:
		return refuse("the earlier release does not know %s; in all: %s",
			findings.Losses.Example, strings.Join(findings.Losses.Counts.Lines(), ", "))
	case findings.SchemaViolation != "":
		return refuse("the earlier release would not accept %s", findings.SchemaViolation)
	}
	return nil
}
