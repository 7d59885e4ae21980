// Command image pushes one image of a program's builds, each for a platform, and prints its reference by digest.
// It uses the logins of docker and podman.
package main

import (
	"flag"
	"fmt"
	"log"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"davit.dev/davit/test/publish"
)

func main() {
	plain := flag.Bool("plain-http", false, "allow a registry that does not speak TLS")
	log.SetFlags(0)
	if flag.Parse(); flag.NArg() < 2 {
		log.Fatal("usage: image [-plain-http] REGISTRY/REPOSITORY:TAG PROGRAM...")
	}
	// A name without its registry must not end up on Docker Hub.
	options := []name.Option{name.StrictValidation}
	if *plain {
		options = append(options, name.Insecure)
	}
	tag, err := name.NewTag(flag.Arg(0), options...)
	if err == nil {
		err = push(tag, flag.Args()[1:])
	}
	if err != nil {
		log.Fatal(err)
	}
}

func push(tag name.Tag, programs []string) error {
	index := mutate.IndexMediaType(empty.Index, types.DockerManifestList)
	for _, program := range programs {
		image, err := publish.Executable(program)
		if err != nil {
			return err
		}
		config, err := image.ConfigFile()
		if err != nil {
			return err
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: oci.Descriptor{Platform: config.Platform()}})
	}
	digest, err := index.Digest()
	if err != nil {
		return err
	}
	if err := remote.WriteIndex(tag, index, remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
		return err
	}
	fmt.Println(tag.Context().Digest(digest.String()))
	return nil
}
