#!/usr/bin/env bash
# Installs the programs that the tests and the demo run into $DAVIT_TOOLS/bin, without root.
#
#   tools.sh kubernetes etcd kwok
set -euo pipefail

tools=${DAVIT_TOOLS:?run this through make, or name a directory in DAVIT_TOOLS}
mkdir -p "$tools/bin"
PATH=$PATH:$tools/bin
export CGO_ENABLED=0

kubernetes_version=1.34.3
# From the release's entry in Kubernetes' CHANGELOG-1.34.md.
declare -A kubernetes_sha512=(
  [linux-amd64]=6dacc62cf3def4873c680bd308fa88eb0ee857e4ca4e19723921172f7e6d4f7f774ea7742d59fa051807856896affb4fe86e55fc2612e2c3f729e5e10cde3200
  [linux-arm64]=788e89509219b22e08ec436bc4ba39ccf47237b78253bdb26b1d2287c22d2edabacb8f2102d657fd259e3c7d2d2b671ba33ca60383beabd480873bcc30773d7b
)

kubernetes() {
  local program missing=() from platform
  for program in kube-apiserver kube-controller-manager kube-scheduler kubectl; do
    command -v "$program" >/dev/null || missing+=("$program")
  done
  ((${#missing[@]})) || return 0
  echo "Installing Kubernetes $kubernetes_version into $tools" >&2
  if command -v micromamba >/dev/null; then
    micromamba create -y -q -r "$tools/mamba" -p "$tools/conda" --override-channels -c conda-forge \
      "kubernetes-server=$kubernetes_version" "kubernetes-client=$kubernetes_version"
    from=$tools/conda/bin
  else
    platform=$(go env GOOS)-$(go env GOARCH)
    [[ -v kubernetes_sha512[$platform] ]] || { echo "Kubernetes has no release for $platform; put ${missing[*]} on PATH" >&2; exit 1; }
    curl -fsSL -o "$tools/server.tar.gz" "https://dl.k8s.io/v$kubernetes_version/kubernetes-server-$platform.tar.gz"
    sha512sum --check --quiet <<<"${kubernetes_sha512[$platform]}  $tools/server.tar.gz"
    tar -C "$tools" -xzf "$tools/server.tar.gz" "${missing[@]/#/kubernetes/server/bin/}"
    rm "$tools/server.tar.gz"
    from=$tools/kubernetes/server/bin
  fi
  for program in "${missing[@]}"; do ln -sf "$from/$program" "$tools/bin/"; done
}

# Packaged versions are 3.4, on which a watch that starts from now ends in "Too large resource version".
# The name keeps one of those on PATH from being taken for this one.
etcd() {
  command -v davit-etcd >/dev/null && return
  echo "Building etcd into $tools" >&2
  mkdir -p "$tools/etcd"
  echo "module etcd" >"$tools/etcd/go.mod"
  go -C "$tools/etcd" get go.etcd.io/etcd/server/v3@v3.6.17 2>"$tools/etcd/go.log" || { cat "$tools/etcd/go.log" >&2; exit 1; }
  go -C "$tools/etcd" build -o "$tools/bin/davit-etcd" go.etcd.io/etcd/server/v3
}

kwok() {
  type -P kwok >/dev/null && return
  echo "Building kwok into $tools" >&2
  GOBIN=$tools/bin go install sigs.k8s.io/kwok/cmd/kwok@v0.8.0
}

for tool in "$@"; do "$tool"; done
