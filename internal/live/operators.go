package live

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/explain"
	"davit.dev/davit/internal/naming"
)

// Read returns as much of a namespace, or of all, as it could even with an error.
func (c *Client) Read(namespace string) (*explain.Cluster, error) {
	var subscriptions v1alpha1.SubscriptionList
	var csvs v1alpha1.ClusterServiceVersionList
	var plans v1alpha1.InstallPlanList
	var groups operatorsv1.OperatorGroupList
	selectors := map[client.ObjectList]string{&csvs: "!" + naming.CopiedFrom}
	err := Each([]client.ObjectList{&subscriptions, &csvs, &plans, &groups}, func(_ int, list client.ObjectList) error {
		return c.List(list, namespace, selectors[list])
	})
	return &explain.Cluster{Subscriptions: subscriptions.Items, CSVs: csvs.Items, Plans: plans.Items, Groups: groups.Items}, err
}

// ReadAround reads every namespace or, for someone who may not, their own.
func (c *Client) ReadAround(own string) (*explain.Cluster, error) {
	cluster, err := c.Read(metav1.NamespaceAll)
	if apierrors.IsForbidden(err) {
		cluster, err = c.Read(own)
		cluster.Refusal = errors.New("you may not look at other namespaces' operators")
	}
	cluster.Refusal = cmp.Or(cluster.Refusal, cluster.Unreadable())
	return cluster, err
}

// Refresh reads a Subscription, and then its plan and its CSVs, which are therefore no older than it. With an error it returns o.
func (c *Client) Refresh(o *explain.Operator) (*explain.Operator, error) {
	cluster := explain.Cluster{Subscriptions: make([]v1alpha1.Subscription, 1), Plans: make([]v1alpha1.InstallPlan, 1)}
	s := &cluster.Subscriptions[0]
	if err := c.Get(o.Namespace, o.Subscription.Name, s); err != nil || s.Spec == nil {
		// Poll would wait for what is not found to appear.
		return o, cmp.Or(client.IgnoreNotFound(err), fmt.Errorf("the Subscription of %s has been deleted, or has no spec", o.Name))
	}
	if ref := s.Status.InstallPlanRef; ref != nil {
		if err := c.Get(o.Namespace, ref.Name, &cluster.Plans[0]); client.IgnoreNotFound(err) != nil {
			return o, err
		}
	}
	for names, i := []string{s.Status.CurrentCSV, s.Status.InstalledCSV}, 0; i < len(names); i++ {
		var csv explain.CSV
		if names[i] == "" || slices.Contains(names[:i], names[i]) {
			continue
		}
		if err := c.Get(o.Namespace, names[i], &csv); err == nil {
			cluster.CSVs, names = append(cluster.CSVs, csv), append(names, csv.Spec.Replaces)
		} else if client.IgnoreNotFound(err) != nil {
			return o, err
		}
	}
	operators := cluster.Operators()
	return operators[slices.IndexFunc(operators, func(o *explain.Operator) bool { return o.Subscription != nil })], nil
}

// LookAtPods fills in an operator's Workloads, down to the logs of the containers that crash.
func (c *Client) LookAtPods(o *explain.Operator) {
	if o.Workloads = nil; o.CSV == nil {
		return
	}
	for _, entry := range o.CSV.Spec.InstallStrategy.StrategySpec.DeploymentSpecs {
		w := explain.Workload{Deployment: &appsv1.Deployment{}}
		// A list of pods costs the API server the whole namespace, so none is asked for where all are ready.
		if w.Unread = c.Get(o.Namespace, entry.Name, w.Deployment); w.Unread == nil && (!RolledOut(w.Deployment) || w.Deployment.Status.UnavailableReplicas > 0) {
			w.Pods, w.Unread = c.troubledPods(w.Deployment)
		}
		if !apierrors.IsNotFound(w.Unread) { // The CSV says so, if that is a fault.
			o.Workloads = append(o.Workloads, w)
		}
	}
}

// RolledOut reports whether a Deployment has only pods of its current spec, and one of them is available.
func RolledOut(deployment *appsv1.Deployment) bool {
	status := deployment.Status
	return status.ObservedGeneration >= deployment.Generation && status.AvailableReplicas > 0 && status.Replicas == status.UpdatedReplicas
}

// maxPods bounds the pods of a Deployment whose events and logs are fetched.
const maxPods = 5

func (c *Client) troubledPods(deployment *appsv1.Deployment) (troubled []explain.Pod, _ error) {
	var pods corev1.PodList
	err := c.List(&pods, deployment.Namespace, metav1.FormatLabelSelector(deployment.Spec.Selector))
	for i := range pods.Items {
		// Operators often share a selector, such as control-plane=controller-manager.
		pod := explain.Pod{Pod: &pods.Items[i], Logs: map[string]string{}}
		owner := cmp.Or(metav1.GetControllerOf(pod), &metav1.OwnerReference{})
		if !pod.Troubled() || owner.Name != deployment.Name+"-"+pod.Labels[appsv1.DefaultDeploymentUniqueLabelKey] || len(troubled) == maxPods {
			continue
		}
		// Events only add to what the pod's status says.
		if events, err := c.Core.Events(pod.Namespace).List(c.Ctx, metav1.ListOptions{FieldSelector: "type=Warning,involvedObject.uid=" + string(pod.UID)}); err == nil {
			pod.Warnings = events.Items
		}
		for _, container := range pod.Containers() {
			if end, previous := explain.Crash(container); end != nil && end.Message == "" {
				options := &corev1.PodLogOptions{Container: container.Name, Previous: previous, TailLines: new(int64(10)), LimitBytes: new(int64(16 << 10))}
				text, err := c.Core.Pods(pod.Namespace).GetLogs(pod.Name, options).DoRaw(c.Ctx)
				if pod.Logs[container.Name] = string(text); err != nil {
					pod.Logs[container.Name] = "its log cannot be read: " + err.Error()
				}
			}
		}
		troubled = append(troubled, pod)
	}
	return troubled, err
}

// PackagesPath is where the PackageManifest API is served.
const PackagesPath = "/apis/packages.operators.coreos.com/v1"

// Offers are the PackageManifests that a namespace sees, of the package with that name or with none of all, best catalog first.
func (c *Client) Offers(namespace, name string) (offers []explain.Offer, _ error) {
	request := c.Core.RESTClient().Get().AbsPath(PackagesPath).Namespace(namespace).Resource("packagemanifests")
	if name != "" {
		request.Param("fieldSelector", fields.OneTermEqualSelector("metadata.name", name).String())
	}
	result := request.Do(c.Ctx)
	if err := result.Error(); apierrors.IsNotFound(err) || apierrors.IsServiceUnavailable(err) {
		return nil, fmt.Errorf("the cluster serves no packages, so Davit is not installed or not running: %w", err)
	} else if err != nil {
		return nil, err
	}
	body, _ := result.Raw()
	var list struct {
		Items []struct{ Status explain.Offer }
	}
	if err := json.Unmarshal(body, &list); err != nil {
		return nil, fmt.Errorf("reading PackageManifests: %w", err)
	}
	for _, item := range list.Items {
		if item.Status.Channel("") != nil {
			offers = append(offers, item.Status)
		}
	}
	return offers, nil
}

// OfferFor is empty where the operator has no Subscription, or its catalog is missing or lacks its package.
func (c *Client) OfferFor(o *explain.Operator) (explain.Offer, error) {
	if o.Subscription == nil {
		return explain.Offer{}, nil
	}
	offers, err := c.Offers(o.Namespace, o.Name)
	offer, _ := explain.Best(offers, o.Catalog())
	return offer, err
}
