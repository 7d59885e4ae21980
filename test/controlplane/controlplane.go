// Package controlplane starts a real etcd, API server, controller manager and registry, without root and without nodes.
package controlplane

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/registry"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"davit.dev/davit/deploy"
	"davit.dev/davit/internal/image"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/manifest"
	"davit.dev/davit/internal/serve"
	"davit.dev/davit/internal/server/packagemanifest"
	"davit.dev/davit/tools/publish"
)

// DavitUser is the service account of the manifests, whose rights Davit runs with.
const DavitUser = "system:serviceaccount:olm:davit"

// ControlPlane is a running cluster that holds everything of "davit manifests" but Davit's pod.
type ControlPlane struct {
	// Dir holds logs and kubeconfigs.
	Dir        string
	Kubeconfig string
	Config     *rest.Config
	Client     client.WithWatch
	Registry   publish.Registry
	// Davit are the settings with which a process on this machine manages the cluster.
	Davit serve.Options

	apiServer *envtest.APIServer
	stops     []func() error
}

// Start takes flags for the API server. On failure it leaves nothing behind.
func Start(ctx context.Context, flags map[string]string) (_ *ControlPlane, err error) {
	c := &ControlPlane{}
	defer func() {
		if err != nil {
			err = errors.Join(err, c.Stop())
		}
	}()
	if c.Dir, err = os.MkdirTemp("", "davit-cluster-"); err != nil {
		return nil, err
	}
	c.stops = append(c.stops, func() error { return os.RemoveAll(c.Dir) })
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	c.Registry = publish.Registry(server.Listener.Addr().String())
	c.stops = append(c.stops, func() error { server.Close(); return nil })
	if err := c.startAPIServer(flags); err != nil {
		return nil, err
	}
	err = c.Run("kube-controller-manager", "--kubeconfig", c.Kubeconfig, "--leader-elect=false", "--secure-port=0", "--kube-api-qps=500", "--kube-api-burst=500",
		"--controllers=deployment,replicaset,garbagecollector,namespace,serviceaccount,clusterrole-aggregation")
	if err != nil {
		return nil, err
	}
	return c, c.install(ctx)
}

func (c *ControlPlane) startAPIServer(flags map[string]string) (err error) {
	environment := &envtest.Environment{CRDs: deploy.CRDs(), ControlPlaneStartTimeout: 2 * time.Minute, UseExistingCluster: new(false), ControlPlane: envtest.ControlPlane{Etcd: &envtest.Etcd{}}}
	server := environment.ControlPlane.GetAPIServer()
	// With a directory that is not its own, it keeps its certificates through a restart.
	c.apiServer, server.CertDir = server, c.Dir
	var faults [3]error
	server.Path, faults[0] = find("kube-apiserver")
	environment.ControlPlane.Etcd.Path, faults[1] = find("davit-etcd")
	environment.ControlPlane.KubectlPath, faults[2] = find("kubectl")
	if err := errors.Join(faults[:]...); err != nil {
		return err
	}
	// An aggregated API learns from the API server's front-proxy certificate who is asking.
	cert, key, err := selfSigned("front-proxy")
	if err != nil {
		return err
	}
	for flag, pem := range map[string][]byte{"proxy-client-cert-file": cert, "proxy-client-key-file": key, "requestheader-client-ca-file": cert} {
		if err := os.WriteFile(filepath.Join(c.Dir, flag), pem, 0o600); err != nil {
			return err
		}
		server.Configure().Set(flag, filepath.Join(c.Dir, flag))
	}
	server.Configure().Set("requestheader-username-headers", "X-Remote-User").Set("requestheader-group-headers", "X-Remote-Group").
		Set("shutdown-watch-termination-grace-period", "1s").Set("shutdown-send-retry-after", "true").
		Set("requestheader-extra-headers-prefix", "X-Remote-Extra-").Set("service-cluster-ip-range", "10.96.0.0/16")
	for flag, value := range flags {
		server.Configure().Set(flag, value)
	}
	if server.Err, err = os.Create(filepath.Join(c.Dir, "kube-apiserver.log")); err != nil {
		return err
	}
	c.stops = append(c.stops, environment.Stop)
	if c.Config, err = environment.Start(); err != nil {
		return err
	}
	c.Kubeconfig, c.Davit.Kubeconfig = filepath.Join(c.Dir, "kubeconfig"), filepath.Join(c.Dir, "davit.kubeconfig")
	for file, user := range map[string]envtest.User{c.Kubeconfig: {Name: "admin", Groups: []string{"system:masters"}}, c.Davit.Kubeconfig: {Name: DavitUser}} {
		added, err := environment.AddUser(user, nil)
		if err != nil {
			return err
		}
		text, err := added.KubeConfig()
		if err := errors.Join(err, os.WriteFile(file, text, 0o600)); err != nil {
			return err
		}
	}
	c.Client, err = client.NewWithWatch(c.Config, client.Options{Scheme: kube.Scheme})
	return err
}

// install applies the manifests, with the packages Service leading to this machine instead of to a pod.
func (c *ControlPlane) install(ctx context.Context) error {
	packagesPort, packagesErr := freePort()
	metricsPort, metricsErr := freePort()
	var text bytes.Buffer
	writeErr := deploy.Write(&text, deploy.Values{Namespace: deploy.DefaultNamespace, Image: deploy.DefaultImage})
	documents, readErr := manifest.All(&text)
	if err := errors.Join(packagesErr, metricsErr, writeErr, readErr); err != nil {
		return err
	}
	c.Davit.Namespace, c.Davit.GlobalCatalogNamespace = deploy.DefaultNamespace, deploy.DefaultNamespace
	c.Davit.PackagesAddress, c.Davit.MetricsAddress = "127.0.0.1:"+strconv.Itoa(packagesPort), "127.0.0.1:"+strconv.Itoa(metricsPort)
	c.Davit.RegistryHost, c.Davit.CacheDir, c.Davit.CacheMiB = "127.0.0.1", filepath.Join(c.Dir, "layers"), 64
	c.Davit.Registries = image.Registries{Mirrors: map[string]string{"*": string(c.Registry)}, PlainHTTP: []string{string(c.Registry)}}
	for _, document := range documents {
		object := &unstructured.Unstructured{}
		err := object.UnmarshalJSON(document)
		switch kind := object.GetKind(); {
		case err != nil, kind == "Deployment", kind == kube.CRDKind.Kind:
		case kind == "Service" && object.GetName() == packagemanifest.ServiceName:
			object.Object["spec"] = map[string]any{"type": string(corev1.ServiceTypeExternalName), "externalName": "localhost"}
			err = c.Client.Create(ctx, object)
		case kind == "APIService":
			err = errors.Join(unstructured.SetNestedField(object.Object, int64(packagesPort), "spec", "service", "port"), c.Client.Create(ctx, object))
		default:
			err = c.Client.Create(ctx, object)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Run starts a program that lasts until Stop, with its output in Dir.
func (c *ControlPlane) Run(program string, args ...string) error {
	path, err := find(program)
	if err != nil {
		return err
	}
	output, err := os.Create(filepath.Join(c.Dir, filepath.Base(program)+".log"))
	if err != nil {
		return err
	}
	defer output.Close()
	command := exec.Command(path, args...)
	command.Stdout, command.Stderr = output, output
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // Ctrl-C must reach only the process that cleans up.
	if err := command.Start(); err != nil {
		return err
	}
	c.stops = append(c.stops, func() error {
		err := command.Process.Kill()
		_ = command.Wait() // It reports the signal.
		return err
	})
	return nil
}

// RestartAPIServer returns when the new one is ready.
func (c *ControlPlane) RestartAPIServer() error {
	return errors.Join(c.apiServer.Stop(), c.apiServer.Start())
}

// Stop ends every process and removes Dir.
func (c *ControlPlane) Stop() error {
	var faults []error
	for i := len(c.stops) - 1; i >= 0; i-- {
		faults = append(faults, c.stops[i]())
	}
	return errors.Join(faults...)
}

func find(program string) (string, error) {
	path, err := exec.LookPath(program)
	if err != nil {
		return "", fmt.Errorf("%w; 'make test' and 'make demo' install it and put it on PATH", err)
	}
	return path, nil
}

func selfSigned(name string) (certPEM, keyPEM []byte, err error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	cert, err := certutil.NewSelfSignedCACert(certutil.Config{CommonName: name}, key)
	if err != nil {
		return nil, nil, err
	}
	certPEM, certErr := certutil.EncodeCertificates(cert)
	keyPEM, keyErr := keyutil.MarshalPrivateKeyToPEM(key)
	return certPEM, keyPEM, errors.Join(certErr, keyErr)
}

func freePort() (int, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}
