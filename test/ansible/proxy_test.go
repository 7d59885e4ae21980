package ansible_test

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/internal/ansible/owner"
	. "davit.dev/davit/test/harness"
)

func TestTheProxy(test *testing.T) {
	o := newOperator(test, "", "- meta: noop")
	o.start()
	address := o.logs(`"proxy":"([^"]+)"`)
	widget := o.add("w", "{}")
	user := owner.Owner{APIVersion: widget.GetAPIVersion(), Kind: "Widget", Name: "w", UID: widget.GetUID(), Namespace: o.NS}.User()
	path := "/api/v1/namespaces/" + o.NS + "/configmaps"
	anonymous, owned := "http://"+address+path, "http://"+user+":unused@"+address+path
	get := func(url string) reply { return o.call(http.MethodGet, url, "", "") }

	o.Log("It listens on loopback alone.")
	var port int
	_, err := fmt.Sscanf(address, "localhost:%d", &port)
	o.Must(err)
	o.Expect(os.ReadFile("/proc/net/tcp")).To(ContainSubstring("0100007F:%04X 00000000:0000 0A", port))

	o.Log("A sidecar needs no owner, and its reads are cached.")
	o.Expect(o.call(http.MethodPost, anonymous, "application/json", `{"metadata": {"name": "plain", "labels": {"a": "b"}}}`).Code).To(Equal(http.StatusCreated))
	o.Expect(Get(o.T, o.configMap("plain")).OwnerReferences).To(BeEmpty())
	for _, suffix := range []string{"/plain", "?labelSelector=a+in+(b)"} {
		o.Eventually(get).WithArguments(anonymous + suffix).Should(And(HaveField("Cached", true), HaveField("Body", ContainSubstring(`"plain"`))))
	}
	o.Expect(get(anonymous + "?labelSelector=a!%3Db").Body).NotTo(ContainSubstring("plain"))
	o.Expect(get(anonymous + "?limit=1").Cached).To(BeFalse())

	o.Log("A read never goes back behind a write.")
	for i := range 40 {
		o.Expect(o.call(http.MethodPost, anonymous, "application/yaml", "metadata: {name: busy}").Code).To(Equal(http.StatusCreated))
		o.Expect(get(owned).Body).To(ContainSubstring(`"busy"`))
		value := fmt.Sprintf(`"data":{"round":"%d"}`, i)
		o.Expect(o.call(http.MethodPatch, owned+"/busy", "application/merge-patch+json", "{"+value+"}").Code).To(Equal(http.StatusOK))
		o.Expect(get(owned + "/busy").Body).To(ContainSubstring(value))
		o.Expect(o.call(http.MethodDelete, owned+"/busy", "", "").Code).To(Equal(http.StatusOK))
		o.Expect(get(owned + "/busy").Code).To(Equal(http.StatusNotFound))
	}

	o.Log("A watch of one name is a stream.")
	events, err := kubernetes.NewForConfigOrDie(&rest.Config{Host: address}).CoreV1().ConfigMaps(o.NS).Watch(o.Ctx, metav1.SingleObject(Named("plain")))
	o.Must(err)
	defer events.Stop()
	o.Eventually(events.ResultChan()).Should(Receive(HaveField("Type", watch.Added)))
	o.Delete(o.configMap("plain"))
	o.Eventually(events.ResultChan()).Should(Receive(HaveField("Type", watch.Deleted)))

	o.Log("Bad requests are refused with their cause.")
	for body, want := range map[string]reply{
		`{"metadata": `: {Code: http.StatusBadRequest, Body: "cannot add the owner"},
		`{"metadata": {"ownerReferences": "me"}}`: {Code: http.StatusBadRequest, Body: "OwnerReferences"},
		strings.Repeat(" ", 3<<20+1):              {Code: http.StatusRequestEntityTooLarge, Body: "3 MiB"},
	} {
		o.Expect(o.call(http.MethodPost, owned, "application/json", body)).To(And(HaveField("Code", want.Code), HaveField("Body", ContainSubstring(want.Body))))
	}
	o.Expect(get("http://nobody:unused@" + address + path).Body).To(ContainSubstring("not an owner"))
}
