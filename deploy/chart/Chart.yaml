apiVersion: v2
name: davit
description: Installs, upgrades and removes Kubernetes operators, on the APIs of Operator Lifecycle Manager v0
# A release sets it with "helm package".
version: 0.0.0
kubeVersion: ">=1.30.0-0"
annotations:
  # As a default value it would outlive its chart in "helm upgrade --reuse-values".
  image: davit.dev/davit:latest
