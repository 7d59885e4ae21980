// Command image pushes one image of a program's builds, each for a platform, and prints its reference by digest.
// It uses the logins of docker and podman.
package main

import (
	"flag"
	"fmt"
	"log"
	"net/http"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"davit.dev/davit/internal/image"
	"davit.dev/davit/tools/publish"
)

func main() {
	plain := flag.Bool("plain-http", false, "speak to the registry without TLS")
	log.SetFlags(0)
	if flag.Parse(); flag.NArg() < 2 {
		log.Fatal("usage: image [-plain-http] REGISTRY/REPOSITORY:TAG PROGRAM...")
	}
	// A name without its registry must not end up on Docker Hub. The transport decides on TLS.
	tag, err := name.NewTag(flag.Arg(0), name.StrictValidation, name.Insecure)
	if err != nil {
		log.Fatal(err)
	}
	var plainHosts []string
	if *plain {
		plainHosts = []string{tag.RegistryStr()}
	}
	if err := push(tag, flag.Args()[1:], image.NewTransport(plainHosts)); err != nil {
		log.Fatal(err)
	}
}

func push(tag name.Tag, programs []string, transport http.RoundTripper) error {
	index := mutate.IndexMediaType(empty.Index, types.DockerManifestList)
	for _, program := range programs {
		executable, err := publish.Executable(program)
		if err != nil {
			return err
		}
		config, err := executable.ConfigFile()
		if err != nil {
			return err
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: executable, Descriptor: oci.Descriptor{Platform: config.Platform()}})
	}
	digest, err := index.Digest()
	if err != nil {
		return err
	}
	if err := remote.WriteIndex(tag, index, remote.WithTransport(transport), remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
		return err
	}
	fmt.Println(tag.Context().Digest(digest.String()))
	return nil
}
