package render

import (
	"cmp"
	"strconv"
	"strings"
	"time"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"

	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/registryapi"
)

// The ports on which Davit serves catalogs. They lie below those that Linux hands out to outgoing connections.
const (
	FirstCatalogPort = 20000
	LastCatalogPort  = 29999
)

// CatalogStartup is how long a catalog's own server may take to answer.
const CatalogStartup = 150 * time.Second

type source = v1alpha1.CatalogSource

// CatalogServiceName names the Service at which a catalog answers.
func CatalogServiceName(s *source) string {
	return naming.Fit(strings.ReplaceAll(s.Name, ".", "-"), validation.DNS1035LabelMaxLength)
}

func catalogLabels(s *source) map[string]string {
	return map[string]string{naming.Managed: "true", naming.CatalogLabel: naming.LabelValue(s.Name)}
}

func ownedByCatalog(s *source, name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{
		Namespace: s.Namespace, Name: name, Labels: catalogLabels(s),
		OwnerReferences: []metav1.OwnerReference{naming.Reference(v1alpha1.CatalogSourceCRDAPIVersion, v1alpha1.CatalogSourceKind, s)},
	}
}

// CatalogService leads to Davit's port for the catalog or, with no port, to the catalog's own pod.
func CatalogService(s *source, port int32) *corev1.Service {
	service := &corev1.Service{ObjectMeta: ownedByCatalog(s, CatalogServiceName(s))}
	service.Spec.Ports = []corev1.ServicePort{{
		Name: "grpc", Port: registryapi.Port, Protocol: corev1.ProtocolTCP, TargetPort: intstr.FromInt32(cmp.Or(port, registryapi.Port)),
	}}
	if port == 0 {
		service.Spec.Selector = catalogLabels(s)
	}
	return service
}

// AssignedPort reads Davit's port for a catalog from its Service, which may be nil. It is 0 if there is none.
func AssignedPort(s *source, service *corev1.Service) int32 {
	if service == nil || !naming.References(service, s.UID) || len(service.Spec.Selector) > 0 || len(service.Spec.Ports) != 1 {
		return 0
	}
	if port := service.Spec.Ports[0].TargetPort.IntVal; port >= FirstCatalogPort && port <= LastCatalogPort {
		return port
	}
	return 0
}

// CatalogEndpoints lead a catalog's Service to Davit's pods, since a Service cannot select those of another namespace.
func CatalogEndpoints(s *source, port int32, davit *discoveryv1.EndpointSlice) *discoveryv1.EndpointSlice {
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  ownedByCatalog(s, CatalogServiceName(s)+"-davit"),
		AddressType: davit.AddressType, Endpoints: []discoveryv1.Endpoint{},
		Ports: []discoveryv1.EndpointPort{{Name: new("grpc"), Port: &port}},
	}
	slice.Labels[discoveryv1.LabelServiceName], slice.Labels[discoveryv1.LabelManagedBy] = CatalogServiceName(s), "davit.dev"
	for _, endpoint := range davit.Endpoints {
		if ready := endpoint.Conditions.Ready; ready == nil || *ready {
			slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: endpoint.Addresses})
		}
	}
	return slice
}

// CatalogPod runs an image for a catalog, with no token, where the source's grpcPodConfig says.
func CatalogPod(s *source, image string, restricted bool) *corev1.Pod {
	config := cmp.Or(s.Spec.GrpcPodConfig, &v1alpha1.GrpcPodConfig{})
	container := corev1.Container{Name: "registry-server", Image: image, ImagePullPolicy: corev1.PullAlways, Resources: corev1.ResourceRequirements{
		Requests: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("10m"), corev1.ResourceMemory: resource.MustParse("50Mi")},
	}}
	// Beside an address, the image has not been opened with the source's credentials, and the node's copy may be another tenant's.
	if strings.Contains(image, "@") && s.Spec.Address == "" {
		container.ImagePullPolicy = corev1.PullIfNotPresent
	}
	pod := &corev1.Pod{ObjectMeta: ownedByCatalog(s, ""), Spec: corev1.PodSpec{
		AutomountServiceAccountToken: new(false), NodeSelector: map[string]string{corev1.LabelOSStable: "linux"},
		Tolerations: config.Tolerations, Affinity: config.Affinity,
		PriorityClassName: cmp.Or(s.Annotations["operatorframework.io/priorityclass"], *cmp.Or(config.PriorityClassName, new(""))),
	}}
	if config.NodeSelector != nil {
		pod.Spec.NodeSelector = config.NodeSelector
	}
	for _, name := range s.Spec.Secrets {
		if name != "" {
			pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, corev1.LocalObjectReference{Name: name})
		}
	}
	if restricted {
		pod.Spec.SecurityContext = &corev1.PodSecurityContext{
			RunAsNonRoot: new(true), RunAsUser: new(int64(1001)), SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		}
		container.SecurityContext = &corev1.SecurityContext{AllowPrivilegeEscalation: new(false), Capabilities: &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}}}
	}
	pod.Spec.Containers = []corev1.Container{container}
	return pod
}

// CatalogServer runs a catalog image that holds a server of its own. An old pod serves until a new one does.
func CatalogServer(s *source, image string, namespace *corev1.Namespace) *appsv1.Deployment {
	config := cmp.Or(s.Spec.GrpcPodConfig, &v1alpha1.GrpcPodConfig{})
	enforced := config.SecurityContextConfig == "" && namespace != nil && namespace.Labels["pod-security.kubernetes.io/enforce"] == "restricted"
	pod := CatalogPod(s, image, enforced || config.SecurityContextConfig == v1alpha1.Restricted)
	container := &pod.Spec.Containers[0]
	probe := corev1.ProbeHandler{GRPC: &corev1.GRPCAction{Port: registryapi.Port}}
	container.Ports = []corev1.ContainerPort{{Name: "grpc", ContainerPort: registryapi.Port}}
	container.StartupProbe = &corev1.Probe{ProbeHandler: probe, PeriodSeconds: 1, FailureThreshold: int32(CatalogStartup.Seconds())}
	container.ReadinessProbe = &corev1.Probe{ProbeHandler: probe, TimeoutSeconds: 5}
	container.LivenessProbe = container.ReadinessProbe
	if target := config.MemoryTarget; target != nil {
		container.Resources.Requests[corev1.ResourceMemory] = *target
		container.Env = []corev1.EnvVar{{Name: "GOMEMLIMIT", Value: strconv.FormatInt(target.Value(), 10) + "B"}}
	}
	annotations := naming.Merge(s.Annotations, map[string]string{"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"})
	delete(annotations, corev1.LastAppliedConfigAnnotation)
	deployment := &appsv1.Deployment{ObjectMeta: ownedByCatalog(s, CatalogServiceName(s)+"-catalog"), Spec: appsv1.DeploymentSpec{
		Selector: &metav1.LabelSelector{MatchLabels: catalogLabels(s)}, RevisionHistoryLimit: new(int32(1)),
		Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: catalogLabels(s), Annotations: annotations}, Spec: pod.Spec},
	}}
	deployment.Labels[naming.DeploymentHash] = naming.HashJSON(deployment.Spec)
	return deployment
}

// CatalogFence admits everyone to a catalog's pod or, if it is private, only its own namespace and Davit's.
func CatalogFence(s *source, private bool, davitNamespace string) *networkingv1.NetworkPolicy {
	admitted := networkingv1.NetworkPolicyIngressRule{Ports: []networkingv1.NetworkPolicyPort{{Port: new(intstr.FromInt32(registryapi.Port))}}}
	if private {
		admitted.From = []networkingv1.NetworkPolicyPeer{{NamespaceSelector: &metav1.LabelSelector{
			MatchExpressions: []metav1.LabelSelectorRequirement{{Key: corev1.LabelMetadataName, Operator: metav1.LabelSelectorOpIn, Values: []string{s.Namespace, davitNamespace}}},
		}}}
	}
	return &networkingv1.NetworkPolicy{ObjectMeta: ownedByCatalog(s, CatalogServiceName(s)+"-grpc-server"), Spec: networkingv1.NetworkPolicySpec{
		PodSelector: metav1.LabelSelector{MatchLabels: catalogLabels(s)}, PolicyTypes: []networkingv1.PolicyType{networkingv1.PolicyTypeIngress},
		Ingress: []networkingv1.NetworkPolicyIngressRule{admitted},
	}}
}
