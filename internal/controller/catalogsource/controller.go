// Package catalogsource reports on each CatalogSource what became of its content.
package catalogsource

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/content"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/registryapi"
	"davit.dev/davit/internal/render"
)

type controller struct {
	*kube.Cluster
	library          *content.Library
	loop, configMaps *kube.Loop
	// lateOwners maps a ConfigMap to the UID of its deleted catalog.
	lateOwners sync.Map
	// assigning keeps two catalogs from taking one port.
	assigning sync.Mutex
}

// Register adds the controller's loops and handlers to a cluster.
func Register(cluster *kube.Cluster, library *content.Library) {
	c := &controller{Cluster: cluster, library: library}
	c.loop, c.configMaps = c.Manage("catalogsource", 2, c.reconcile), c.Manage("catalog-configmaps", 1, c.collectConfigMap)
	c.Catalogs.Wakes(c.loop)
	library.OnChange(c.loop.Wake)
	c.watchServing()
	c.watchConfigMapOwners()
}

func (c *controller) reconcile(ctx context.Context, key kube.Key) error {
	source := c.Catalogs.Get(key.Namespace, key.Name)
	if source == nil {
		return nil
	}
	source, conditions, err := c.fillTemplate(ctx, source)
	if err != nil {
		return err
	}
	state := c.library.State(source)
	unserved := c.serve(ctx, source, state)
	if kube.Passing(unserved) {
		return unserved
	}
	if errors.Is(state.Err, content.ErrLoading) && state.Index == nil && source.Status.GRPCConnectionState != nil {
		return nil // Davit has restarted, and what it last reported is still the best guess.
	}
	if held := state.ConfigMap; held != nil && state.Err == nil && !naming.References(held, source.UID) {
		return c.ownConfigMap(ctx, source, held)
	}
	status := report(source, state, time.Now())
	if status.Conditions = conditions; unserved != nil && status.Message == "" {
		status.Reason, status.Message = v1alpha1.CatalogSourceRegistryServerError, unserved.Error()
	}
	if !kube.Same(status, source.Status) {
		_, err = c.SetStatus(ctx, source, status)
	}
	return cmp.Or(err, unserved)
}

func report(source *content.Source, state content.State, now time.Time) *v1alpha1.CatalogSourceStatus {
	status := source.Status.DeepCopy()
	status.Reason, status.Message = problem(source, state)
	if status.Reason == v1alpha1.CatalogSourceSpecInvalidError {
		status.RegistryServiceStatus, status.GRPCConnectionState = nil, nil
		return status
	}
	if status.RegistryServiceStatus == nil {
		status.RegistryServiceStatus = &v1alpha1.RegistryServiceStatus{Protocol: "grpc", CreatedAt: metav1.NewTime(now)}
	}
	service := status.RegistryServiceStatus
	service.ServiceName, service.ServiceNamespace, service.Port = render.CatalogServiceName(source), source.Namespace, strconv.Itoa(registryapi.Port)
	if source.Spec.Address != "" && source.Spec.Image == "" {
		service.ServiceName, service.ServiceNamespace, service.Port = "", "", ""
	}
	if status.GRPCConnectionState == nil {
		status.GRPCConnectionState = &v1alpha1.GRPCConnectionState{}
	}
	connection := status.GRPCConnectionState
	connection.Address = cmp.Or(source.Spec.Address, content.ServiceAddress(source))
	switch {
	case state.Current:
		connection.LastObservedState, connection.LastConnectTime = "READY", metav1.NewTime(state.Connected)
	case errors.Is(state.Err, content.ErrLoading):
		connection.LastObservedState = "CONNECTING"
	default:
		connection.LastObservedState = "TRANSIENT_FAILURE"
	}
	if !state.Polled.IsZero() {
		status.LatestImageRegistryPoll = new(metav1.NewTime(state.Polled))
	}
	if held := state.ConfigMap; held != nil {
		// Clients see that an edit has been taken in by these times moving on, and they are stored in whole seconds.
		updated := state.Connected
		if old := status.ConfigMapResource; old != nil && old.ResourceVersion == held.ResourceVersion {
			updated = old.LastUpdateTime.Time
		} else if old != nil {
			updated = secondAfter(old.LastUpdateTime.Time, updated)
		}
		status.ConfigMapResource = &v1alpha1.ConfigMapResourceReference{
			Name: held.Name, Namespace: held.Namespace, UID: held.UID, ResourceVersion: held.ResourceVersion, LastUpdateTime: metav1.NewTime(updated),
		}
		connection.LastConnectTime = metav1.NewTime(secondAfter(updated, state.Connected))
	}
	return status
}

// secondAfter is actual, unless that is less than a second after earlier.
func secondAfter(earlier, actual time.Time) time.Time {
	return slices.MaxFunc([]time.Time{earlier.Add(time.Second), actual}, time.Time.Compare)
}

func problem(source *content.Source, state content.State) (v1alpha1.ConditionReason, string) {
	if err := content.Invalid(source); err != nil {
		return v1alpha1.CatalogSourceSpecInvalidError, err.Error()
	}
	if source.Poll() && source.Spec.UpdateStrategy.ParsingError != "" {
		return v1alpha1.CatalogSourceIntervalInvalidError, source.Spec.UpdateStrategy.ParsingError
	}
	if state.Err != nil && !errors.Is(state.Err, content.ErrLoading) {
		message := state.Err.Error()
		if state.Index != nil {
			message += "; the last content that could be read is still served"
		}
		if content.FromConfigMap(source) {
			return v1alpha1.CatalogSourceConfigMapError, message
		}
		return "", message
	}
	return "", invalidPackages(state.Index, source.Spec.Address == "")
}

// invalidPackages names them only if their names did not come from an address that a tenant gave.
func invalidPackages(index *catalog.Index, named bool) string {
	if index == nil {
		return ""
	}
	var faults []string
	for _, pkg := range index.Packages {
		if pkg.Err != nil {
			faults = append(faults, fmt.Sprintf("package %q is invalid: %v", pkg.Name, pkg.Err))
		}
	}
	if !named && len(faults) > 0 {
		return fmt.Sprintf("%d packages are invalid", len(faults))
	}
	const shown = 5
	return strings.Join(naming.Abridge(faults, shown, "and "), "; ")
}
