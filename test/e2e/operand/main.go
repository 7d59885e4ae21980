// Command operand runs in the pods of the test operators. With the argument "idle" it only waits.
package main

import (
	"log"
	"net/http"
	"os"
	"slices"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/manager/signals"

	"davit.dev/davit/test/operand"
)

// drain keeps answering after the signal to stop, while the node's proxy forgets this pod.
const drain = 3 * time.Second

func main() {
	stopping := signals.SetupSignalHandler()
	if slices.Contains(os.Args, "idle") {
		<-stopping.Done()
		return
	}
	server := &http.Server{Addr: ":8443", Handler: operand.Handler(), ReadHeaderTimeout: time.Minute}
	go func() {
		const dir = "/tmp/k8s-webhook-server/serving-certs/"
		log.Fatal(server.ListenAndServeTLS(dir+"tls.crt", dir+"tls.key"))
	}()
	<-stopping.Done()
	// Without this, a client would keep its connection to a pod that is about to go.
	server.SetKeepAlivesEnabled(false)
	time.Sleep(drain)
}
