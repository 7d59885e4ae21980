// Command catalogserver stands for a catalog image that holds a server and no file-based catalog that Davit can find.
package main

import (
	"log"
	"net"
	"os"

	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/server/registry"
)

func main() {
	// The image has no /tmp.
	if err := os.Setenv("TMPDIR", "/dev/shm"); err != nil {
		log.Fatal(err)
	}
	index, err := catalog.FromFiles(os.DirFS("/database"))
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", ":50051")
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(registry.NewServer(func() *catalog.Index { return index }).Serve(listener))
}
