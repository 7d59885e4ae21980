//go:build e2e

package e2e_test

import (
	"compress/gzip"
	"encoding/json"
	"maps"
	"os"
	"os/exec"
	"path/filepath"

	"strings"

	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	. "davit.dev/davit/test/harness"
	"davit.dev/davit/tools/publish"
)

const ansibleImageDir = "../../images/ansible-operator"

// assembleAnsible does what the Containerfile does, without a container engine. The node's busybox and this machine's C library
// stand in for the distribution, and the Python is the one that "make ansible" has made from the same environment.yml.
const assembleAnsible = `set -eu
root=$1/root python=$DAVIT_TOOLS/ansible
mkdir -p "$root"/{usr/local/bin,opt/python/bin} && chmod 755 "$root"
` + ansibleImageDir + `/setup.sh "$root"
go build -ldflags='-s -w' -o "$root/usr/local/bin/" davit.dev/davit/cmd/ansible-operator
libc=$(ldd "$python/bin/python3" | awk '$1 == "libc.so.6" {print $3}')
cp -L --parents "$(ldd "$python/bin/python3" | awk '/ld-linux/ {print $1}')" "${libc%/*}"/lib{c.so.6,m.so.6,dl.so.2,pthread.so.0,rt.so.1,util.so.1} "$root"
cp -r --parents /usr/lib/locale/C.utf8 "$root"
sed "1s|$python|/opt/python|" "$python/bin/ansible-playbook" | install /dev/stdin "$root/opt/python/bin/ansible-playbook"
tar -C "$python" -cf "$1/layer.tar" --transform 's|^|opt/python/|S' --exclude bin/ansible-playbook --exclude ansible_test --exclude '*.a' bin lib
tar -C "$root" -rf "$1/layer.tar" .`

// ansibleBase assembles the base image, with the settings that the Containerfile gives it.
func ansibleBase(t *T) oci.Image {
	t.Helper()
	dir := t.TempDir()
	if output, err := exec.Command("bash", "-c", assembleAnsible, "assemble", dir).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	layer, err := tarball.LayerFromFile(filepath.Join(dir, "layer.tar"), tarball.WithCompressionLevel(gzip.NoCompression))
	t.Must(err)
	busybox, err := t.Registry.Locate("registry.example/busybox:latest")
	t.Must(err)
	image, err := remote.Image(busybox)
	t.Must(err)
	image, err = mutate.AppendLayers(image, layer)
	t.Must(err)

	text, err := os.ReadFile(filepath.Join(ansibleImageDir, "Containerfile"))
	t.Must(err)
	var config oci.Config
	for line := range strings.Lines(string(text)) {
		switch instruction, argument, _ := strings.Cut(strings.TrimSpace(line), " "); instruction {
		case "ENV":
			config.Env = append(config.Env, strings.Fields(argument)...)
		case "WORKDIR":
			config.WorkingDir = argument
		case "USER":
			config.User = argument
		case "ENTRYPOINT":
			t.Must(json.Unmarshal([]byte(argument), &config.Entrypoint))
		}
	}
	image, err = mutate.Config(image, config)
	t.Must(err)
	return image
}

// publishAnsibleOperator pushes an image of a project's watches and roles, with the Kubernetes collection.
func publishAnsibleOperator(t *T, reference, project string) {
	t.Helper()
	collections, err := publish.ReadDir(os.DirFS(os.Getenv("DAVIT_TOOLS")), "collections")
	t.Must(err)
	roles, err := publish.ReadDir(os.DirFS(project), "roles")
	t.Must(err)
	files := collections.Under("usr/share/ansible/collections")
	maps.Copy(files, roles.Under("opt/ansible/roles"))
	files["opt/ansible/watches.yaml"], err = os.ReadFile(filepath.Join(project, "watches.yaml"))
	t.Must(err)
	_, err = t.Registry.PushOnto(t.Ctx, reference, ansibleBase(t), files)
	t.Must(err)
}
