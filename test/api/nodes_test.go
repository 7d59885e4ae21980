package api_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"davit.dev/davit/internal/certs"
	"davit.dev/davit/test/operand"
)

// unready annotates a pod that is not to be ready, or a Service that the API server's proxy is not to reach.
const unready = "test.davit.dev/unready"

// podAddress is that of every pod. Nothing dials it: serveServices answers for all.
const podAddress = "192.0.2.1"

// nodes stands in for kubelets: each pod is ready unless it says otherwise, and each Service has an endpoint.
type nodes struct{ client.Client }

type endpoints nodes

func standInForNodes(ctx context.Context) error {
	manager, err := ctrl.NewManager(plane.Config, ctrl.Options{Metrics: metricsserver.Options{BindAddress: "0"}})
	if err != nil {
		return err
	}
	c := manager.GetClient()
	err = ctrl.NewControllerManagedBy(manager).For(&corev1.Pod{}).WithOptions(controller.Options{MaxConcurrentReconciles: 4}).Complete(reconcile.AsReconciler(c, nodes{c}))
	if err != nil {
		return err
	}
	go func() { _ = manager.Start(ctx) }()
	return ctrl.NewControllerManagedBy(manager).For(&corev1.Service{}).
		Watches(&corev1.Pod{}, handler.EnqueueRequestsFromMapFunc(endpoints{c}.servicesBeside)).Complete(reconcile.AsReconciler(c, endpoints{c}))
}

func (n nodes) Reconcile(ctx context.Context, pod *corev1.Pod) (ctrl.Result, error) {
	ready := corev1.ConditionTrue
	if pod.Annotations[unready] != "" {
		ready = corev1.ConditionFalse
	}
	if len(pod.Status.Conditions) > 0 && pod.Status.Conditions[0].Status == ready {
		return ctrl.Result{}, nil
	}
	pod.Status.Phase, pod.Status.PodIP = corev1.PodRunning, podAddress
	pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: ready, LastTransitionTime: metav1.Now()}}
	return ctrl.Result{}, client.IgnoreNotFound(n.Status().Update(ctx, pod))
}

func (e endpoints) Reconcile(ctx context.Context, service *corev1.Service) (ctrl.Result, error) {
	if len(service.Spec.Selector) == 0 {
		return ctrl.Result{}, nil
	}
	slice := &discoveryv1.EndpointSlice{ObjectMeta: metav1.ObjectMeta{Namespace: service.Namespace, Name: service.Name}}
	_, err := ctrl.CreateOrUpdate(ctx, e, slice, func() error {
		slice.Labels, slice.AddressType = map[string]string{discoveryv1.LabelServiceName: service.Name}, discoveryv1.AddressTypeIPv4
		slice.Endpoints, slice.Ports = []discoveryv1.Endpoint{{Addresses: []string{podAddress}}}, nil
		for _, port := range service.Spec.Ports {
			slice.Ports = append(slice.Ports, discoveryv1.EndpointPort{Name: &port.Name, Port: &port.Port})
		}
		return nil
	})
	return ctrl.Result{}, errors.Join(err, e.leadToAPod(ctx, service))
}

func (e endpoints) servicesBeside(ctx context.Context, pod client.Object) (requests []ctrl.Request) {
	var services corev1.ServiceList
	_ = e.List(ctx, &services, client.InNamespace(pod.GetNamespace())) // It reads the cache.
	for _, service := range services.Items {
		requests = append(requests, ctrl.Request{NamespacedName: client.ObjectKeyFromObject(&service)})
	}
	return requests
}

// leadToAPod writes what the API server's proxy reads, which takes only the address of an existing pod.
//
//nolint:staticcheck // The proxy still reads Endpoints.
func (e endpoints) leadToAPod(ctx context.Context, service *corev1.Service) error {
	legacy := &corev1.Endpoints{ObjectMeta: metav1.ObjectMeta{Namespace: service.Namespace, Name: service.Name}}
	var pods corev1.PodList
	if err := e.List(ctx, &pods, client.InNamespace(service.Namespace), client.MatchingLabels(service.Spec.Selector)); err != nil {
		return err
	}
	if service.Annotations[unready] != "" {
		return client.IgnoreNotFound(e.Delete(ctx, legacy))
	}
	var subset corev1.EndpointSubset
	for _, pod := range pods.Items {
		subset.Addresses = append(subset.Addresses, corev1.EndpointAddress{
			IP: podAddress, TargetRef: &corev1.ObjectReference{Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name},
		})
	}
	for _, port := range service.Spec.Ports {
		subset.Ports = append(subset.Ports, corev1.EndpointPort{Name: port.Name, Port: port.Port, Protocol: port.Protocol})
	}
	if len(subset.Addresses) == 0 {
		return nil
	}
	_, err := ctrl.CreateOrUpdate(ctx, e, legacy, func() error {
		legacy.Subsets = []corev1.EndpointSubset{subset}
		return nil
	})
	return err
}

// serveServices stands in for the pod network. The API server tunnels all its calls to Services through one socket,
// where the operand answers with the certificate that Davit issued for that Service.
func serveServices(ctx context.Context, socket string) error {
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return err
	}
	inner, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	issued, issueErr := certs.Issue([]string{"nameless"}, time.Now(), time.Now().Add(certs.Lifetime))
	nameless, err := tls.X509KeyPair(issued.Cert, issued.Key)
	if err := errors.Join(issueErr, err); err != nil {
		return err
	}
	server := &http.Server{Handler: operand.Handler(), ReadHeaderTimeout: time.Minute, ErrorLog: log.New(io.Discard, "", 0), TLSConfig: &tls.Config{
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			if hello.ServerName == "" { // The check of an APIService's availability, which verifies nothing.
				return &nameless, nil
			}
			service, rest, _ := strings.Cut(hello.ServerName, ".")
			secret := &corev1.Secret{}
			if err := plane.Client.Get(ctx, client.ObjectKey{Namespace: strings.TrimSuffix(rest, ".svc"), Name: service + "-cert"}, secret); err != nil {
				return nil, err
			}
			pair, err := tls.X509KeyPair(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey])
			return &pair, err
		},
	}}
	go func() { _ = server.ServeTLS(inner, "", "") }()
	go func() { _ = http.Serve(listener, tunnel(inner.Addr().String())) }()
	return nil
}

func egressConfig(socket string) []byte {
	return fmt.Appendf(nil, `{"apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration", "egressSelections":
		[{"name": "cluster", "connection": {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": %q}}}}]}`, socket)
}

func tunnel(operandAddress string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		target := operandAddress
		if strings.HasPrefix(r.RequestURI, "localhost:") {
			target = plane.Davit.PackagesAddress
		}
		far, err := net.Dial("tcp", target)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer far.Close()
		near, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer near.Close()
		_, _ = io.WriteString(near, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(far, near); _ = far.Close() }()
		_, _ = io.Copy(near, far)
	}
}
