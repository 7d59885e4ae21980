// Command image builds Davit's image, pushes it to a development registry and prints its reference.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"davit.dev/davit/deploy"
	"davit.dev/davit/test/publish"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: image HOST:PORT")
	}
	reference, err := publish.Registry(os.Args[1]).Program(context.Background(), deploy.DefaultImage, "davit.dev/davit/cmd/davit")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(reference)
}
