package install

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	k8sjson "k8s.io/apimachinery/pkg/util/json"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
)

// ConversionKept annotates a CRD whose converter has gone and whose conversion could not be switched off.
// Its value says why, and what that blocks.
const ConversionKept = "davit.dev/conversion-kept"

// converterPatience is how long an uninstall waits for a migration that makes no progress.
const converterPatience = 20 * time.Second

// Converts reports whether any of the CSVs, which may be nil, has a conversion webhook for a CRD.
func Converts(csvs []*kube.CSV, crd string) bool {
	return slices.ContainsFunc(csvs, func(csv *kube.CSV) bool {
		return csv != nil && slices.Contains(render.ConvertedCRDs(csv), crd)
	})
}

// ConversionService returns the Service that converts a CRD's objects, or nil.
func ConversionService(crd *crdcheck.CRD) *extensionsv1.ServiceReference {
	if c := crd.Spec.Conversion; c != nil && c.Webhook != nil && c.Webhook.ClientConfig != nil {
		return c.Webhook.ClientConfig.Service
	}
	return nil
}

// ConversionIsOthers reports whether someone other than Davit or OLM, such as the operator itself, chose a CRD's
// converter.
func ConversionIsOthers(crd *crdcheck.CRD) bool {
	return slices.ContainsFunc(crd.ManagedFields, func(entry metav1.ManagedFieldsEntry) bool {
		if apply.IsOwnManager(entry.Manager) || entry.FieldsV1 == nil {
			return false
		}
		var fields map[string]any
		_ = json.Unmarshal(entry.FieldsV1.GetRawBytes(), &fields) // The API server wrote it.
		target, _, _ := unstructured.NestedMap(fields, "f:spec", "f:conversion", "f:webhook", "f:clientConfig")
		return target["f:service"] != nil || target["f:url"] != nil
	})
}

// plannedConversion is the one that a release asks for. A CSV's webhook is named before it runs, and without its CA:
// until then a request that needs it is refused, where it would else be stored unconverted and lose its fields.
func plannedConversion(release *kube.CSV, crd *crdcheck.CRD) *extensionsv1.CustomResourceConversion {
	if !Converts([]*kube.CSV{release}, crd.Name) {
		return crd.Spec.Conversion
	}
	for _, webhook := range release.Spec.WebhookDefinitions {
		converts := webhook.Type == v1alpha1.ConversionWebhook && slices.Contains(webhook.ConversionCRDs, crd.Name)
		if converts && render.CheckConversion(release, webhook) == nil {
			return render.Conversion(release.Namespace, webhook, nil)
		}
	}
	return nil
}

// AwaitsCA reports whether a CRD's conversion is as a plan left it, so that no CSV has begun to serve it.
func AwaitsCA(crd *crdcheck.CRD) bool {
	return ConversionService(crd) != nil && len(crd.Spec.Conversion.Webhook.ClientConfig.CABundle) == 0
}

func setConversion(crd *unstructured.Unstructured, conversion *extensionsv1.CustomResourceConversion) error {
	if conversion == nil {
		unstructured.RemoveNestedField(crd.Object, "spec", "conversion")
		return nil
	}
	return setSpecField(crd, "conversion", conversion)
}

func setSpecField(crd *unstructured.Unstructured, field string, typed any) error {
	var value any
	if err := k8sjson.Unmarshal(naming.JSON(typed), &value); err != nil {
		return err
	}
	return unstructured.SetNestedField(crd.Object, value, "spec", field)
}

// StartConversion points a CRD's conversion at the operator's webhook. It takes none away from someone else's.
func (w Writer) StartConversion(ctx context.Context, name string, conversion *extensionsv1.CustomResourceConversion) error {
	if isOLMs(name) {
		return fmt.Errorf("CRD %s is OLM's own, so no operator may convert it", name)
	}
	defer lockCRD(name)()
	live, err := readCRD(ctx, w.cluster, name)
	if live == nil {
		return err
	}
	ownership := w.ownershipOf(live)
	if !ownership.Own {
		if inUse, err := w.isConvertedElsewhere(ctx, live.CRD); err != nil {
			return err
		} else if inUse {
			return notOwned(live.untyped, w.Operator, ownership, "another webhook converts it")
		}
	}
	_, err = kube.Change(ctx, w.cluster, w.actorForCRD(live.CRD, ownership), live.CRD, func(edited *crdcheck.CRD) {
		edited.Spec.Conversion = conversion
		unannotate(edited, ConversionKept)
	})
	return err
}

// convertsAlready reports whether a CRD's converter is one of the operator's.
func (w Writer) convertsAlready(crd *crdcheck.CRD) bool {
	service := ConversionService(crd)
	if service == nil {
		return false
	}
	live := w.cluster.Services.Get(service.Namespace, service.Name)
	return live != nil && w.ownershipOf(live).Own
}

// isConvertedElsewhere is false for a Service that does not exist, which many published CRDs name.
func (w Writer) isConvertedElsewhere(ctx context.Context, crd *crdcheck.CRD) (bool, error) {
	service := ConversionService(crd)
	if service == nil {
		return crdcheck.HasWebhook(crd), nil
	}
	live := w.cluster.Reference(&corev1.Service{})
	if err := w.cluster.Reader.Get(ctx, kube.Key{Namespace: service.Namespace, Name: service.Name}, live); err != nil {
		return false, client.IgnoreNotFound(err)
	}
	return !w.ownershipOf(live).Own, nil
}

// StopConversion switches a CRD's webhook off, if leaving accepts the CRD, because the operator's converter is about to
// go.
//
// No stored value may depend on the converter afterwards. So the objects are migrated first, with a *Migrating error
// meanwhile, and the versions through which a write would drop fields are no longer served. If that cannot be done, the
// webhook stays, and the requests that need it fail until the operator is back.
func (w Writer) StopConversion(ctx context.Context, name string, leaving func(*crdcheck.CRD) bool) error {
	defer lockCRD(name)()
	live, err := readCRD(ctx, w.cluster, name)
	if live == nil || !leaving(live.CRD) {
		return err
	}
	storage := crdcheck.StorageVersion(live.CRD).Name
	if live.DeletionTimestamp == nil && !storesOnly(live.CRD, storage) {
		err := migrateInPlace(ctx, w.cluster, live.CRD, "the end of conversion by "+w.claimant())
		if obstacle := lastingObstacle(err); obstacle != "" {
			cause := "its objects could not be migrated to " + storage + ": " + obstacle
			return w.keepConversion(ctx, live.CRD, cause, "reading or listing them, and so the deletion of namespaces")
		}
		if err != nil {
			return err
		}
		if live, err = rereadCRD(ctx, w.cluster, live, live.Generation); err != nil {
			return err
		}
	}
	unconverted := w.withoutConversion(live.CRD)
	if inUse := w.lostAPI(live.CRD, unconverted, isGoing); inUse != nil {
		cause := fmt.Sprintf("%s uses version %s, whose fields differ from the stored ones", inUse.User, inUse.Version)
		return w.keepConversion(ctx, live.CRD, cause, "every request for a version other than "+storage)
	}
	_, err = kube.Change(ctx, w.cluster, w.ActorFor(RemoveOwn), live.CRD, func(edited *crdcheck.CRD) {
		edited.Spec = unconverted.Spec
		unannotate(edited, migrationKey)
		unannotate(edited, ConversionKept)
	})
	return client.IgnoreNotFound(err)
}

// lastingObstacle says why a migration is not worth waiting for. It is empty if it may yet finish.
func lastingObstacle(err error) string {
	if needed, is := errors.AsType[*ConsentNeeded](err); is {
		loss, _ := needed.Request.Loss() // Davit has just written it.
		const shown = 10
		return "that would drop " + strings.Join(naming.Abridge(loss.Fields.Lines(), shown, "and "), ", ")
	}
	if left, is := errors.AsType[*Migrating](err); is && left.Obstacle != nil && left.Stalled > converterPatience {
		return left.Obstacle.Error()
	}
	return ""
}

// withoutConversion keeps serving the versions that the operator's next release uses, if its plan has asked about
// those.
func (w Writer) withoutConversion(live *crdcheck.CRD) *crdcheck.CRD {
	var used []string
	for _, csv := range kube.WithoutCopies(w.cluster.CSVs.By(kube.ByCRD, live.Name)) {
		if w.includes(csv) && !isGoing(csv) && Shipped(w.cluster, csv, live.Name) {
			used = append(used, versionsUsed(csv, live.Name)...)
		}
	}
	crd := live.DeepCopy()
	crd.Spec.Conversion = &extensionsv1.CustomResourceConversion{Strategy: extensionsv1.NoneConverter}
	storage := crdcheck.StorageVersion(crd)
	for i := range crd.Spec.Versions {
		version := &crd.Spec.Versions[i]
		if !crdcheck.SameFields(version, storage) && !slices.Contains(used, version.Name) {
			version.Served = false
			storage.Served = true
		}
	}
	return crd
}

func (w Writer) keepConversion(ctx context.Context, crd *crdcheck.CRD, cause, blocked string) error {
	message := fmt.Sprintf("conversion stays on without its converter, %s, since %s. That blocks %s",
		w.claimant(), cause, blocked)
	if crd.Annotations[ConversionKept] != "" {
		return nil
	}
	w.cluster.Event(crd, corev1.EventTypeWarning, "ConversionKept", message+"; install the operator again")
	annotations := map[string]any{ConversionKept: message, migrationKey: nil}
	patch := map[string]any{"metadata": map[string]any{"annotations": annotations}}
	_, err := w.cluster.Patch(ctx, kube.Davit, crd, types.MergePatchType, naming.JSON(patch))
	return client.IgnoreNotFound(err)
}
