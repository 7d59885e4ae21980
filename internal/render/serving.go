package render

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
	registrationv1 "k8s.io/kube-aggregator/pkg/apis/apiregistration/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/certs"
	"davit.dev/davit/internal/naming"
)

const defaultPort = 443

// ServiceName names the Service in front of a Deployment.
func ServiceName(deployment string) string {
	return naming.Fit(strings.ReplaceAll(deployment, ".", "-")+"-service", validation.DNS1035LabelMaxLength)
}

// SecretName names the Secret with a Deployment's serving certificate.
func SecretName(deployment string) string { return ServiceName(deployment) + "-cert" }

// Ports lists the Service ports of a Deployment. One that serves no API and no webhook has none.
func Ports(csv *v1alpha1.ClusterServiceVersion, deployment string) []corev1.ServicePort {
	var ports []corev1.ServicePort
	add := func(port int32, target *intstr.IntOrString) {
		port = cmp.Or(port, defaultPort)
		ports = append(ports, corev1.ServicePort{
			Name: strconv.Itoa(int(port)), Port: port, Protocol: corev1.ProtocolTCP, TargetPort: *cmp.Or(target, new(intstr.FromInt32(port))),
		})
	}
	for _, api := range csv.Spec.APIServiceDefinitions.Owned {
		if api.DeploymentName == deployment {
			add(api.ContainerPort, nil)
		}
	}
	for _, webhook := range csv.Spec.WebhookDefinitions {
		if webhook.DeploymentName == deployment {
			add(webhook.ContainerPort, webhook.TargetPort)
		}
	}
	return distinctPorts(ports)
}

func distinctPorts(ports []corev1.ServicePort) []corev1.ServicePort {
	slices.SortStableFunc(ports, func(a, b corev1.ServicePort) int { return cmp.Compare(a.Port, b.Port) })
	return slices.CompactFunc(ports, func(a, b corev1.ServicePort) bool { return a.Port == b.Port })
}

// Service fronts a serving Deployment. Ports that an earlier version is still called on stay open.
func Service(csv *v1alpha1.ClusterServiceVersion, entry v1alpha1.StrategyDeploymentSpec, earlier []corev1.ServicePort) *corev1.Service {
	service := &corev1.Service{ObjectMeta: owned(csv, ServiceName(entry.Name))}
	service.Spec.Ports = distinctPorts(append(Ports(csv, entry.Name), earlier...))
	if entry.Spec.Selector != nil {
		service.Spec.Selector = entry.Spec.Selector.MatchLabels
	}
	return service
}

// JoinShipped adds to a Deployment's Service the ports, labels and annotations of the one that its bundle ships under that name.
func JoinShipped(service, shipped *corev1.Service) {
	service.Labels = naming.Merge(shipped.Labels, service.Labels)
	service.Annotations = naming.Merge(shipped.Annotations, service.Annotations)
	for _, port := range shipped.Spec.Ports {
		port.Protocol, port.NodePort = cmp.Or(port.Protocol, corev1.ProtocolTCP), 0
		if port.TargetPort == (intstr.IntOrString{}) {
			port.TargetPort = intstr.FromInt32(port.Port)
		}
		at := slices.IndexFunc(service.Spec.Ports, func(own corev1.ServicePort) bool { return own.Port == port.Port && own.Protocol == port.Protocol })
		if at >= 0 {
			// A monitor finds its port by name.
			service.Spec.Ports[at].Name = cmp.Or(port.Name, service.Spec.Ports[at].Name)
			continue
		}
		port.Name = cmp.Or(port.Name, "port-"+strconv.Itoa(int(port.Port))) // Of several ports, each needs a name.
		service.Spec.Ports = append(service.Spec.Ports, port)
	}
}

// Serves reports whether a Service is the one in front of any of a CSV's Deployments.
func Serves(csv *v1alpha1.ClusterServiceVersion, service string) bool {
	return slices.ContainsFunc(csv.Spec.InstallStrategy.StrategySpec.DeploymentSpecs, func(entry v1alpha1.StrategyDeploymentSpec) bool {
		return ServiceName(entry.Name) == service && len(Ports(csv, entry.Name)) > 0
	})
}

// ServingObjects are those that a serving Deployment needs in its namespace.
// They begin with the Service, by which an earlier version sees that the others are taken too.
func ServingObjects(csv *v1alpha1.ClusterServiceVersion, entry v1alpha1.StrategyDeploymentSpec, service *corev1.Service, serving certs.Serving) []client.Object {
	return append([]client.Object{service, Secret(csv, entry.Name, serving)}, SecretAccess(csv, entry)...)
}

// Secret holds a Deployment's serving certificate.
func Secret(csv *v1alpha1.ClusterServiceVersion, deployment string, serving certs.Serving) *corev1.Secret {
	secret := serving.Secret()
	annotations := secret.Annotations
	secret.ObjectMeta = owned(csv, SecretName(deployment))
	secret.Annotations = annotations
	return secret
}

// SecretAccess lets a Deployment's pods read their certificate.
func SecretAccess(csv *v1alpha1.ClusterServiceVersion, entry v1alpha1.StrategyDeploymentSpec) []client.Object {
	name := SecretName(entry.Name)
	rule := rbacv1.PolicyRule{Verbs: []string{"get"}, APIGroups: []string{""}, Resources: []string{"secrets"}, ResourceNames: []string{name}}
	return []client.Object{
		&rbacv1.Role{ObjectMeta: owned(csv, name), Rules: []rbacv1.PolicyRule{rule}},
		&rbacv1.RoleBinding{ObjectMeta: owned(csv, name), RoleRef: roleRef("Role", name), Subjects: podSubjects(csv, entry)},
	}
}

// AuthBindings let a Deployment's pods delegate authentication. Their names hold no namespace,
// so an operator that finds them taken by another namespace passes a suffix.
func AuthBindings(csv *v1alpha1.ClusterServiceVersion, entry v1alpha1.StrategyDeploymentSpec, suffix string) (*rbacv1.ClusterRoleBinding, *rbacv1.RoleBinding) {
	service, subjects := ServiceName(entry.Name), podSubjects(csv, entry)
	delegator := &rbacv1.ClusterRoleBinding{
		ObjectMeta: labelled(csv, "", service+"-system:auth-delegator"+suffix),
		RoleRef:    roleRef("ClusterRole", "system:auth-delegator"), Subjects: subjects,
	}
	reader := &rbacv1.RoleBinding{
		ObjectMeta: labelled(csv, metav1.NamespaceSystem, service+"-auth-reader"+suffix),
		RoleRef:    roleRef("Role", "extension-apiserver-authentication-reader"), Subjects: subjects,
	}
	return delegator, reader
}

// MadeWith reports whether a name is that of the Secret or of an RBAC object that goes with a Service.
func MadeWith(service, name string) bool {
	rest, ok := strings.CutPrefix(name, service)
	return ok && (rest == "-cert" || strings.HasPrefix(rest, "-system:auth-delegator") || strings.HasPrefix(rest, "-auth-reader"))
}

func podSubjects(csv *v1alpha1.ClusterServiceVersion, entry v1alpha1.StrategyDeploymentSpec) []rbacv1.Subject {
	return serviceAccountSubjects(csv.Namespace, serviceAccountOf(entry.Spec.Template.Spec))
}

// APIService registers an owned API.
func APIService(csv *v1alpha1.ClusterServiceVersion, api v1alpha1.APIServiceDescription, caBundle []byte) *registrationv1.APIService {
	return &registrationv1.APIService{
		ObjectMeta: labelled(csv, "", api.GetName()),
		Spec: registrationv1.APIServiceSpec{
			Group: api.Group, Version: api.Version, GroupPriorityMinimum: 2000, VersionPriority: 15, CABundle: caBundle,
			Service: &registrationv1.ServiceReference{
				Namespace: csv.Namespace, Name: ServiceName(api.DeploymentName), Port: new(cmp.Or(api.ContainerPort, defaultPort)),
			},
		},
	}
}

// OldNames lists, by name alone, what early OLM releases made for an owned API.
func OldNames(namespace string, api v1alpha1.APIServiceDescription) []client.Object {
	name := api.GetName()
	service := strings.ReplaceAll(name, ".", "-")
	if service == ServiceName(api.DeploymentName) {
		return nil
	}
	cert := metav1.ObjectMeta{Namespace: namespace, Name: name + "-cert"}
	return []client.Object{
		&corev1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: service}},
		&corev1.Secret{ObjectMeta: cert}, &rbacv1.Role{ObjectMeta: cert}, &rbacv1.RoleBinding{ObjectMeta: cert},
		&rbacv1.ClusterRoleBinding{ObjectMeta: metav1.ObjectMeta{Name: name + "-system:auth-delegator"}},
		&rbacv1.RoleBinding{ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceSystem, Name: name + "-auth-reader"}},
	}
}
