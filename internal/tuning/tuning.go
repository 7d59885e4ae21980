// Package tuning finds what shapes an operator's Deployments from outside its CSV.
package tuning

import (
	"slices"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/render"
	"davit.dev/davit/internal/settings"
)

// Of returns the settings of one of a CSV's Deployments, which is nil if it does not exist, without the hash of its CA.
// What the Deployment was last given stands while there is no Subscription, or a malformed one, so that neither restarts it.
func Of(c *kube.Cluster, csv *kube.CSV, live *appsv1.Deployment) render.Settings {
	found := render.Settings{Tuning: render.TuningOf(live), Proxy: proxy(c)}
	if subscription := c.SubscriptionOf(csv); subscription != nil {
		found.Config = subscription.Spec.Config
		if chosen, err := settings.Of(subscription); err == nil || live == nil {
			found.Patches = chosen.Patches
		}
	}
	return found
}

// Applied reports whether each Deployment of a CSV exists and has been given its present settings.
func Applied(c *kube.Cluster, csv *kube.CSV) bool {
	return !slices.ContainsFunc(csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs, func(entry v1alpha1.StrategyDeploymentSpec) bool {
		live := c.Deployments.Get(csv.Namespace, entry.Name)
		if live == nil {
			return true
		}
		wanted := Of(c, csv, live)
		if len(render.Ports(csv, entry.Name)) > 0 {
			wanted.CAHash = live.Spec.Template.Annotations[naming.CAHash]
		}
		return render.Deployment(csv, entry, wanted).Labels[naming.DeploymentHash] != live.Labels[naming.DeploymentHash]
	})
}

// Paused reports whether a CSV's Subscription tells Davit to keep its hands off.
func Paused(c *kube.Cluster, csv *kube.CSV) bool {
	subscription := c.SubscriptionOf(csv)
	return subscription != nil && settings.IsPaused(subscription)
}

func proxy(c *kube.Cluster) []corev1.EnvVar {
	if c.Proxies == nil {
		return nil
	}
	config := c.Proxies.Get("", "cluster")
	if config == nil {
		return nil
	}
	var variables []corev1.EnvVar
	for i, field := range []string{"httpProxy", "httpsProxy", "noProxy"} {
		if value, _, _ := unstructured.NestedString(config.Object, "status", field); value != "" {
			variables = append(variables, corev1.EnvVar{Name: render.ProxyVariables[i], Value: value})
		}
	}
	return variables
}
