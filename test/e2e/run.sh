#!/usr/bin/env bash
# Starts a real node, runs the end-to-end tests on it with any further flags of "go test", and stops it.
# With KUBECONFIG and REGISTRY set it uses that cluster instead, and leaves it running.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [[ -z ${REGISTRY:-} ]]; then
  export CLUSTER=${CLUSTER:-7}
  AUDIT=1 test/cluster up
  trap '[[ $? == 0 ]] || test/cluster report || true; test/cluster down' EXIT
  eval "$(test/cluster env)"
fi
make deploy REGISTRY="$REGISTRY" FLAGS='--global-catalog-namespace=openshift-marketplace --mirror nodes-only.example=127.0.0.1:1'
kubectl --namespace olm set env deployment/davit KUBE_CACHE_MUTATION_DETECTOR=true
kubectl --namespace olm rollout status deployment/davit --timeout 3m
go test -vet=off -tags e2e -count 1 -timeout 30m -parallel 4 ./test/e2e "$@"
