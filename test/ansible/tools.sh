#!/usr/bin/env bash
# Installs the base image's Ansible, the Kubernetes collection, or the Python linters under $DAVIT_TOOLS, without root.
#
#   tools.sh ansible linters
set -euo pipefail
cd "$(dirname "$0")/../.."

tools=${DAVIT_TOOLS:?run this through make, or name a directory in DAVIT_TOOLS}
environment=images/ansible-operator/environment.yml

create() {
  command -v micromamba >/dev/null || { echo "$0 needs micromamba" >&2; exit 1; }
  rm -rf "$1"
  micromamba create -y -q -r "$tools/mamba" --override-channels -c conda-forge -p "$@"
}

ansible() {
  cmp -s "$environment" "$tools/ansible/environment.yml" && return
  echo "Installing Ansible into $tools" >&2
  create "$tools/ansible" -f "$environment"
  # Ansible's community bundle holds the collection.
  create "$tools/community" --no-deps --no-pyc ansible=12.0.0
  rm -rf "$tools/collections"
  mkdir -p "$tools/collections/ansible_collections"
  mv "$tools/community/ansible_collections/kubernetes" "$tools/collections/ansible_collections/"
  rm -rf "$tools/community"
  cp "$environment" "$tools/ansible/"
}

linters() {
  [[ -x $tools/python-lint/bin/mypy ]] || create "$tools/python-lint" ruff=0.16.9 mypy=2.3.0
}

for tool in "$@"; do "$tool"; done
