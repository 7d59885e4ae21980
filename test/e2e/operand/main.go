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
	handler := operand.Handler()
	server := &http.Server{Addr: ":8443", ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// The client is asked to hang up. Closing an idle connection from here would race with its next request.
		if stopping.Err() != nil {
			w.Header().Set("Connection", "close")
		}
		handler.ServeHTTP(w, r)
	})}
	go func() {
		const dir = "/tmp/k8s-webhook-server/serving-certs/"
		log.Fatal(server.ListenAndServeTLS(dir+"tls.crt", dir+"tls.key"))
	}()
	<-stopping.Done()
	time.Sleep(drain)
}
