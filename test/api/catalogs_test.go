package api_test

import (
	"encoding/base64"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"
	"testing/fstest"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/registryapi"
	"davit.dev/davit/internal/server/registry"
	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

func connection(t *T, source *olm.CatalogSource, state, message string) {
	t.Helper()
	t.Until(source, func(g Gomega) {
		g.Expect(source.Status.GRPCConnectionState).To(HaveField("LastObservedState", state), source.Status.Message)
		g.Expect(source.Status.Message).To(ContainSubstring(message))
	})
}

// portOf is where Davit serves a catalog.
func portOf(t *T, source *olm.CatalogSource) string {
	t.Helper()
	return "127.0.0.1:" + Await(t, &corev1.Service{ObjectMeta: t.Meta(source.Name)}).Spec.Ports[0].TargetPort.String()
}

func getPackage(t *T, address, name string) (*registryapi.Package, error) {
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	t.Must(err)
	defer conn.Close()
	return registryapi.NewRegistryClient(conn).GetPackage(t.Ctx, &registryapi.GetPackageRequest{Name: name})
}

// catalogFiles pushes bundles, and returns a catalog of them for the test to change.
func catalogFiles(t *T, extra map[string]any, bundles ...publish.Files) publish.Files {
	t.Helper()
	listing := publish.Listing{Repository: "registry.example/" + t.NS}
	for _, files := range bundles {
		image, err := listing.Add(files)
		t.Must(err)
		t.Must(t.Registry.Bundle(t.Ctx, image, files))
	}
	files, err := listing.Files(publish.YAMLDocument, ".yaml", extra)
	t.Must(err)
	return files
}

func TestACatalogIsServedOverGRPCAndAnotherSourceCanReadItThere(test *testing.T) {
	t := beginWithGroup(test)
	origin := t.In(t.Namespace(nil))
	served := origin.Catalog(t.Bundle(t.CSV("1.0.0", Owns(t.CRD())), t.CRD()))
	connection(origin, served, "READY", "")
	address := portOf(origin, served)
	t.Eventually(func() (*registryapi.Package, error) { return getPackage(t, address, t.NS) }).Should(HaveField("DefaultChannelName", publish.Channel))
	_, err := getPackage(t, address, "absent")
	t.Expect(status.Code(err)).To(Equal(codes.Unknown))

	source := &olm.CatalogSource{ObjectMeta: t.Meta("catalog"), Spec: olm.CatalogSourceSpec{SourceType: olm.SourceTypeGrpc, Address: address}}
	t.Create(source)
	t.Shows(t.Subscribe(t.NS), "Ready", "Running", name(t, "1.0.0"))
	t.Until(t.FromYAML(`{apiVersion: packages.operators.coreos.com/v1, kind: PackageManifest, metadata: {name: ` + t.NS + `}}`))
	t.Expect(t.Exists(&corev1.Service{ObjectMeta: t.Meta("catalog")})).To(BeFalse())

	t.Delete(served)
	connection(t, source, "TRANSIENT_FAILURE", "Unavailable; the last content that could be read is still served")
}

func TestAnAddressSourceIsReadAgainWhenItsServerRestarts(test *testing.T) {
	t := beginWithGroup(test)
	first, second := t.Bundle(t.CSV("1.0.0")), t.Bundle(t.CSV("2.0.0", Replaces(name(t, "1.0.0"))))
	serve := func(address string, bundles ...publish.Files) (*grpc.Server, string) {
		index, err := catalog.FromFiles(fstest.MapFS{"a": {Data: catalogFiles(t, nil, bundles...)[t.NS+".yaml"]}})
		t.Must(err)
		listener, err := net.Listen("tcp", address)
		t.Must(err)
		server := registry.NewServer(func() *catalog.Index { return index })
		go func() { _ = server.Serve(listener) }()
		t.Cleanup(server.Stop)
		return server, listener.Addr().String()
	}
	server, address := serve("127.0.0.4:0", first)
	t.Create(&olm.CatalogSource{ObjectMeta: t.Meta("catalog"), Spec: olm.CatalogSourceSpec{SourceType: olm.SourceTypeGrpc, Address: address}})
	subscription := t.Subscribe(t.NS)
	t.Shows(subscription, "Ready", "Running", name(t, "1.0.0"))
	server.Stop()
	serve(address, first, second)
	t.Shows(subscription, "Ready", "Running", name(t, "2.0.0"))
}

// guardRegistry restarts Davit with private.example behind a password, and silent.example never answering.
func guardRegistry(t *T) (host string) {
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: string(t.Registry)})
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch _, password, _ := r.BasicAuth(); {
		case strings.Contains(r.URL.Path, "silent"):
			<-r.Context().Done()
		case password == "secret":
			proxy.ServeHTTP(w, r)
		default:
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	host = server.Listener.Addr().String()
	options := plane.Davit
	options.Registries.Mirrors = map[string]string{"*": string(t.Registry), "private.example": host}
	options.Registries.PlainHTTP = []string{string(t.Registry), host}
	stopDavit()
	startDavit(options)
	t.Cleanup(func() { stopDavit(); server.Close(); startDavit(plane.Davit) })
	return host
}

func TestAPrivateCatalogReachesNoOtherTenantAndASilentRegistryDelaysNoOne(test *testing.T) {
	owner := alone(test)
	host := guardRegistry(owner)
	other := owner.In(owner.Namespace(nil))
	owner.Group(owner.NS)
	other.Group(other.NS)
	for i := range 20 {
		other.Create(NewSource(other.Meta(fmt.Sprint("silent", i)), "private.example/silent:1"))
	}
	image, bundleImage := "private.example/"+owner.NS+"/catalog:1", "private.example/"+owner.NS+"/"+owner.NS+"-bundle:1.0.0"
	owner.Must(owner.Registry.Catalog(owner.Ctx, image, owner.Bundle(owner.CSV("1.0.0"))))
	source := NewSource(owner.Meta("catalog"), image)
	source.Spec.Secrets = []string{"pull"}
	owner.Create(source)
	connection(owner, source, "TRANSIENT_FAILURE", "401")
	owner.Create(&corev1.Secret{ObjectMeta: owner.Meta("pull"), StringData: map[string]string{
		corev1.DockerConfigJsonKey: `{"auths": {"` + host + `": {"username": "u", "password": "secret"}}}`,
	}})
	owner.Shows(owner.Subscribe(owner.NS), "Ready", "Running", "")

	byImage := NewSource(other.Meta("by-image"), image)
	byImage.Spec.Secrets = []string{"pull"}
	byAddress := &olm.CatalogSource{ObjectMeta: other.Meta("by-address"), Spec: olm.CatalogSourceSpec{SourceType: olm.SourceTypeGrpc, Address: portOf(owner, source)}}
	other.Create(byImage, byAddress)
	connection(other, byImage, "TRANSIENT_FAILURE", "401")
	connection(other, byAddress, "TRANSIENT_FAILURE", "PermissionDenied")
	manifest := `{apiVersion: packages.operators.coreos.com/v1, kind: PackageManifest, metadata: {name: ` + owner.NS + `}}`
	owner.Until(owner.FromYAML(manifest))
	other.Expect(other.Exists(other.FromYAML(manifest))).To(BeFalse())

	// A catalog of the other tenant's own names the private bundle, which Davit has just cached.
	files := catalogFiles(other, nil, owner.Bundle(owner.CSV("1.0.0")))
	for path, text := range files {
		files[path] = []byte(strings.ReplaceAll(string(text), "registry.example/"+other.NS+"/"+owner.NS+"-bundle:1.0.0", bundleImage))
	}
	other.Must(other.Registry.CatalogFiles(other.Ctx, other.CatalogImage(), files))
	other.Create(NewSource(other.Meta("catalog"), other.CatalogImage()))
	other.Shows(other.Subscribe(owner.NS), "Ready", "BundleUnpackFailed", "401")

	pod := &corev1.Pod{ObjectMeta: owner.Meta("client"), Spec: DeploymentSpec("client").Template.Spec}
	owner.Create(pod)
	owner.EditStatus(pod, func() { pod.Status.PodIP, pod.Status.PodIPs = "127.0.0.1", nil })
	owner.Expect(getPackage(owner, byAddress.Spec.Address, owner.NS)).NotTo(BeNil())
	owner.Delete(pod, source)
	other.Must(other.Client.DeleteAllOf(other.Ctx, &olm.CatalogSource{}, client.InNamespace(other.NS)))
}

func TestAnImageTemplateFollowsTheClustersVersion(test *testing.T) {
	t := begin(test)
	source := NewSource(t.Meta("catalog"), "registry.example/old:1")
	source.Annotations = map[string]string{"olm.catalogImageTemplate": "registry.example/a:v{unknown}"}
	t.Create(source)
	t.Until(source, func(g Gomega) {
		g.Expect(source.Status.Conditions).To(And(HaveLen(2), HaveEach(HaveField("Reason", "UnableToResolve"))))
	})
	t.Expect(source.Spec.Image).To(Equal("registry.example/old:1"))
	t.Edit(source, func() {
		source.Annotations["olm.catalogImageTemplate"] = "registry.example/a:v{kube_major_version}.{kube_minor_version}"
	})
	t.Until(source, func(g Gomega) {
		g.Expect(source.Spec.Image).To(MatchRegexp(`^registry.example/a:v1\.\d+$`))
		g.Expect(source.Status.Conditions).To(ContainElement(And(HaveField("Status", metav1.ConditionTrue), HaveField("Message", source.Spec.Image))))
	})
}

func TestACatalogLeavesAServiceOfItsNameAlone(test *testing.T) {
	t := begin(test)
	service := &corev1.Service{ObjectMeta: t.Meta("catalog"), Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 80}}}}
	t.Create(service)
	connection(t, t.Catalog(t.Bundle(t.CSV("1.0.0"))), "READY", "does not belong to this CatalogSource")
	t.Expect(Get(t, service).Spec.Ports).To(ConsistOf(HaveField("Port", int32(80))))
}

func TestDeprecationsAndIconsOfADataOnlyImageAreShown(test *testing.T) {
	t := beginWithGroup(test)
	files := catalogFiles(t, map[string]any{"icon": map[string]string{"mediatype": "image/png", "base64data": base64.StdEncoding.EncodeToString([]byte("picture"))}}, t.Bundle(t.CSV("1.0.0")))
	files["deprecations.yaml"] = []byte(`{schema: olm.deprecations, package: ` + t.NS + `, entries: [
		{reference: {schema: olm.package}, message: retired}, {reference: {schema: olm.channel, name: stable}, message: closed}]}`)
	files["invalid.yaml"] = []byte("{schema: olm.package, name: invalid}")
	t.Must(t.Registry.Bundle(t.Ctx, t.CatalogImage(), files.Under("data")))
	source := NewSource(t.Meta("catalog"), t.CatalogImage())
	source.Spec.GrpcPodConfig = &olm.GrpcPodConfig{ExtractContent: &olm.ExtractContentConfig{CatalogDir: "/data"}}
	t.Create(source)
	connection(t, source, "READY", `package "invalid" is invalid`)
	t.Shows(t.Subscribe(t.NS), olm.SubscriptionDeprecated, "", "olm.package/"+t.NS+": retired; olm.channel/stable: closed")

	web, err := rest.HTTPClientFor(plane.Config)
	t.Must(err)
	t.Eventually(func() (*http.Response, error) {
		return web.Get(plane.Config.Host + "apis/packages.operators.coreos.com/v1/namespaces/" + t.NS + "/packagemanifests/" + t.NS + "/icon")
	}).Should(And(HaveHTTPBody("picture"), HaveHTTPHeaderWithValue("Content-Type", "image/png"), HaveHTTPHeaderWithValue("Etag", `"`+t.NS+".stable."+name(t, "1.0.0")+`"`)))
}

func TestAGroupsAnnotationsHideGlobalCatalogsAndBoundUnpacking(test *testing.T) {
	t := begin(test)
	const exclude, timeout = "olm.operatorframework.io/exclude-global-namespace-resolution", "operatorframework.io/bundle-unpack-timeout"
	group := t.Group(t.NS)
	annotate := func(key, value string) { t.Edit(group, func() { group.Annotations = map[string]string{key: value} }) }
	annotate(exclude, "true")
	t.Publish(t.Bundle(t.CSV("1.0.0")))
	source, subscription := NewSource(t.In("olm").Meta(t.NS), t.CatalogImage()), t.Subscription(t.NS)
	subscription.Spec.CatalogSource, subscription.Spec.CatalogSourceNamespace = source.Name, source.Namespace
	t.Create(source, subscription)
	defer t.Delete(source)
	connection(t, source, "READY", "")
	t.Shows(subscription, "Ready", "ResolutionFailed", "no operators found from catalog")
	annotate(timeout, "soon")
	t.Shows(subscription, "Ready", "BundleUnpackFailed", "annotation "+timeout)
	annotate(timeout, "1ns")
	t.Shows(subscription, olm.SubscriptionBundleUnpackFailed, "BundleUnpackFailed", "DeadlineExceeded")
	annotate(timeout, "0")
	t.Shows(subscription, "Ready", "Running", "")
}
