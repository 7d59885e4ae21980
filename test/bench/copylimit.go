package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/operator-framework/api/crds"
	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/test/bench/figures"
	"davit.dev/davit/test/harness"
)

// copyLimit writes the copies of the tenants workload as cheaply as a client can, with several numbers of writers. The best comes first.
// They are of a twin of the CSV's kind, which no manager watches.
func copyLimit(slim bool) preparation {
	return func(b *bench, ctx context.Context, count int) (measured, error) {
		if len(b.copied) > 0 {
			return nil, errors.New("the manager would write its own copies meanwhile; run this before any operator runs for all namespaces")
		}
		clients, err := kubernetes.NewForConfig(b.config)
		if err != nil {
			return nil, err
		}
		var copies []*harness.CSV
		for i := range copiedOperators {
			copies = append(copies, render.Copy(running(release{b.packageName(i), head}), "", slim))
		}
		return func() (all timings, err error) {
			for _, atOnce := range []int{4, 16, 64} {
				timing, err := b.writeTwins(ctx, clients.RESTClient(), copies, b.namespaceNames(count), atOnce)
				if err != nil {
					return nil, err
				}
				all = append(all, timing)
			}
			slices.SortFunc(all, func(a, b figures.Timing) int { return cmp.Compare(a.Seconds, b.Seconds) })
			return all, nil
		}, nil
	}
}

// running is a release's CSV with about the annotations and the status that a manager gives it.
func running(r release) *harness.CSV {
	csv, now := r.fullCSV(), metav1.Now()
	csv.Namespace = "operators"
	csv.Annotations[operatorsv1.OperatorGroupAnnotationKey], csv.Annotations[operatorsv1.OperatorGroupNamespaceAnnotationKey] = "group", csv.Namespace
	csv.Annotations["operatorframework.io/properties"] = prose(r.pkg, 200)
	csv.Status = v1alpha1.ClusterServiceVersionStatus{Phase: v1alpha1.CSVPhaseSucceeded, LastUpdateTime: &now, LastTransitionTime: &now}
	for i := range 5 {
		csv.Status.Conditions = append(csv.Status.Conditions, v1alpha1.ClusterServiceVersionCondition{
			Phase: v1alpha1.CSVPhaseInstalling, Reason: v1alpha1.CSVReasonWaiting, Message: prose(fmt.Sprint(i), 1), LastUpdateTime: &now, LastTransitionTime: &now,
		})
	}
	for _, kind := range []string{"CustomResourceDefinition", "ServiceAccount"} {
		csv.Status.RequirementStatus = append(csv.Status.RequirementStatus, v1alpha1.RequirementStatus{
			Version: "v1", Kind: kind, Name: r.pkg, Status: v1alpha1.RequirementStatusReasonPresent, Message: prose(kind, 200),
		})
	}
	return csv
}

// twinKind defines a kind with the CSV's schema in a new group, so that each round begins with no objects.
func (b *bench) twinKind(ctx context.Context, group string) (*extensionsv1.CustomResourceDefinition, error) {
	crd := crds.ClusterServiceVersion()
	crd.ObjectMeta = harness.Named(crd.Spec.Names.Plural + "." + group)
	crd.Spec.Group, crd.Spec.Names.ShortNames, crd.Spec.Names.Categories = group, nil, nil
	err := b.Create(ctx, b.deleteAtEnd(crd))
	sleep(ctx, pause)
	return crd, err
}

func (b *bench) writeTwins(ctx context.Context, server rest.Interface, copies []*harness.CSV, namespaces []string, atOnce int) (figures.Timing, error) {
	crd, err := b.twinKind(ctx, namespaces[0]+".example.com")
	if err != nil {
		return figures.Timing{}, err
	}
	kind := metav1.TypeMeta{APIVersion: crd.Spec.Group + "/" + v1alpha1.GroupVersion, Kind: crd.Spec.Names.Kind}
	// The first request for a kind makes the API server prepare its schema.
	if _, err := server.Get().AbsPath("/apis", kind.APIVersion, crd.Spec.Names.Plural).DoRaw(ctx); err != nil {
		return figures.Timing{}, err
	}
	var bodies, statuses []json.RawMessage
	for _, copied := range copies {
		copied.TypeMeta = kind
		bodies, statuses = append(bodies, naming.JSON(copied)), append(statuses, naming.JSON(copied.Status))
	}
	var made []func() error
	for _, namespace := range namespaces {
		made = append(made, sync.OnceValue(func() error { return b.createNamespace(ctx, namespace) }))
	}
	send := func(request *rest.Request, body []byte) ([]byte, error) {
		return request.SetHeader("Content-Type", asJSON).SetHeader("Accept", asJSON+";as=PartialObjectMetadata;v=v1;g=meta.k8s.io").Body(body).DoRaw(ctx)
	}
	began := time.Now()
	err = each(len(namespaces)*len(copies), atOnce, func(i int) error {
		namespace, operator := i/len(copies), i%len(copies)
		if err := made[namespace](); err != nil {
			return err
		}
		path := fmt.Sprintf("/apis/%s/namespaces/%s/%s", kind.APIVersion, namespaces[namespace], crd.Spec.Names.Plural)
		answer, err := send(server.Post().AbsPath(path), bodies[operator])
		if err != nil {
			return err
		}
		// The status subresource takes nothing else from a body, so nothing else is sent.
		var update struct {
			metav1.TypeMeta
			Metadata struct {
				Name            string `json:"name"`
				ResourceVersion string `json:"resourceVersion"`
			} `json:"metadata"`
			Status json.RawMessage `json:"status"`
		}
		if err := json.Unmarshal(answer, &update); err != nil {
			return err
		}
		update.TypeMeta, update.Status = kind, statuses[operator]
		_, err = send(server.Put().AbsPath(path, update.Metadata.Name, "status"), naming.JSON(update))
		return err
	})
	return figures.Time(fmt.Sprint(atOnce, " writers"), time.Since(began)).Of(len(namespaces)*len(copies), len(bodies[0])), err
}
