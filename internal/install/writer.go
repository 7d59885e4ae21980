package install

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/apply"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/record"
	"davit.dev/davit/internal/render"
)

// Writer changes the cluster for one operator, with the rights of its install.
type Writer struct {
	Operator
	Rights
	cluster *kube.Cluster
}

// NewWriter returns the writer of a CSV, which need not exist yet, or any more.
func NewWriter(c *kube.Cluster, csv *kube.CSV, rights Rights) Writer {
	operator := Operator{Namespace: csv.Namespace, CSV: csv.Name, Package: packageOf(csv)}
	for _, relative := range slices.Concat(c.Ancestors(csv), c.Descendants(csv)) {
		operator.Relatives = append(operator.Relatives, relative.Name)
	}
	return Writer{Operator: operator, Rights: rights, cluster: c}
}

// WriterNamed is NewWriter for a CSV of which perhaps only the name is known.
func WriterNamed(c *kube.Cluster, key kube.Key, rights Rights) Writer {
	csv := c.Original(key.Namespace, key.Name)
	if csv == nil {
		csv = &kube.CSV{ObjectMeta: metav1.ObjectMeta{Namespace: key.Namespace, Name: key.Name}}
	}
	return NewWriter(c, csv, rights)
}

// InstalledByOLM reports whether a CSV came from a bundle, and from no plan of Davit's.
func InstalledByOLM(c *kube.Cluster, csv *kube.CSV) bool {
	recorded, _ := record.Of(c, csv)
	return csv.Annotations[naming.Properties] != "" && (recorded == nil || recorded.Adopted)
}

func (w Writer) ownershipOf(object metav1.Object) Ownership {
	return OwnershipOf(object, w.Operator, func(owner naming.Owner) []*kube.CSV {
		if owner.Namespace == "" {
			return kube.WithoutCopies(w.cluster.CSVs.By(kube.ByName, owner.Name))
		}
		return kube.WithoutCopies(w.cluster.CSVs.By(kube.ByIdentity, owner.String()))
	})
}

// Ensure writes objects that Davit derives from a CSV, in order. It refuses to touch a namesake that is someone else's.
func (w Writer) Ensure(ctx context.Context, purpose Purpose, objects []client.Object, adjust ...apply.Adjust) error {
	// OLM names no owner on some of these, and a backup is restored without owner references. An extended role has
	// owner labels.
	w.FromOLM = purpose != ExtendRights
	adjust = append([]apply.Adjust{w.mayOverwrite}, adjust...)
	for _, object := range objects {
		_, err := apply.Ensure(ctx, w.cluster, w.ActorFor(purpose), object, adjust...)
		if err != nil {
			return plainly(err)
		}
	}
	return nil
}

// EnsureDeployment is Ensure for a Deployment, whose spec is replaced whole.
func (w Writer) EnsureDeployment(ctx context.Context, desired *appsv1.Deployment) error {
	return plainly(apply.Deployment(ctx, w.cluster, w.ActorFor(Install), desired, func(live *appsv1.Deployment) error {
		return w.mayOverwriteTyped(desired, live)
	}))
}

// CheckName returns the error that Ensure would, if someone else's object has the name of this one.
func (w Writer) CheckName(ctx context.Context, desired client.Object) error {
	live := w.cluster.Cached(desired)
	if live == nil {
		if !w.cluster.MayExist(desired) {
			return nil
		}
		live = kube.Empty(w.cluster.KindOf(desired))
		if err := w.cluster.Reader.Get(ctx, client.ObjectKeyFromObject(desired), live); err != nil {
			return client.IgnoreNotFound(err)
		}
	}
	return w.mayOverwriteTyped(desired, live)
}

func (w Writer) mayOverwriteTyped(desired, live client.Object) error {
	untypedDesired, desiredErr := render.Unstructured(desired.DeepCopyObject())
	untypedLive, liveErr := render.Unstructured(live)
	if err := errors.Join(desiredErr, liveErr); err != nil {
		return err
	}
	untypedLive.SetGroupVersionKind(w.cluster.KindOf(desired))
	return w.mayOverwrite(untypedDesired, untypedLive)
}

// mayOverwrite guards a derived object. Each install has its own, so not even a peer's will do.
func (w Writer) mayOverwrite(desired, live *unstructured.Unstructured) error {
	if live == nil || haveAnOwnerInCommon(desired, live) {
		return nil
	}
	// A Secret is never replaced, so a handover would not help.
	if live.GetKind() == "Secret" && live.Object["type"] != desired.Object["type"] {
		return fmt.Errorf("a Secret of another type has the name %s, which %s needs for its certificate; remove it",
			live.GetName(), w.CSV)
	}
	ownership := w.ownershipOf(live)
	if ownership.HandedOver || ownership.Own && len(ownership.Peers) == 0 {
		return nil
	}
	obstacle := w.CSV + " needs its own under that name"
	if fields := apply.Differences(live, desired); len(fields) > 0 {
		obstacle += ", which differs in " + strings.Join(fields, ", ")
	}
	return notOwned(live, w.Operator, ownership, obstacle)
}

// haveAnOwnerInCommon recognises a derived object whose owner is no CSV, but a copied one, a CRD or an
// OperatorCondition.
func haveAnOwnerInCommon(desired, live metav1.Object) bool {
	for _, wanted := range desired.GetOwnerReferences() {
		same := func(ref metav1.OwnerReference) bool {
			return ref.Name == wanted.Name && strings.EqualFold(ref.Kind, wanted.Kind)
		}
		if !isCSV(wanted) && slices.ContainsFunc(live.GetOwnerReferences(), same) {
			return true
		}
	}
	return desired.GetLabels()[naming.CopiedFrom] != "" && naming.OwnerOf(live) == naming.OwnerOf(desired)
}

// plainly returns a request for consent without what was wrapped around it, since it names its object itself.
func plainly(err error) error {
	if needed, is := errors.AsType[*ConsentNeeded](err); is {
		return needed
	}
	return err
}

// Remove deletes those of the objects that are the operator's alone. What they own stays, unless the operator goes too.
func (w Writer) Remove(ctx context.Context, objects ...client.Object) error {
	for _, object := range objects {
		ownership := w.ownershipOf(object)
		if !ownership.Removable || len(ownership.Rivals)+len(ownership.Peers) > 0 || len(claimsOf(object)) > 0 {
			continue
		}
		if err := w.delete(ctx, object); err != nil {
			return err
		}
	}
	return nil
}

func (w Writer) delete(ctx context.Context, object client.Object) error {
	actor := w.ActorFor(RemoveOwn)
	if w.goesOn() && slices.Contains(likelyOwners, w.cluster.KindOf(object).Kind) {
		return apply.DeleteAlone(ctx, w.cluster, actor, object)
	}
	return w.cluster.Delete(ctx, actor, object)
}

// likelyOwners are the kinds that operators make the owners of what they create. A Service owns only its own endpoints.
var likelyOwners = []string{"Deployment", "ConfigMap", "Secret", "ServiceAccount", "ClusterRole", "ClusterRoleBinding"}

// goesOn reports whether the operator stays installed, in this version or another.
func (w Writer) goesOn() bool {
	csv := w.cluster.Original(w.Namespace, w.CSV)
	return csv != nil && !w.cluster.Closing(w.Namespace) && (!isGoing(csv) || w.cluster.Successor(csv) != nil)
}

// ErrTerminating says that an object has to finish going before it can be made again.
var ErrTerminating = errors.New("is still being deleted")

func conflict(object client.Object, cause string) error {
	return apierrors.NewConflict(schema.GroupResource{}, object.GetName(), errors.New(cause))
}
