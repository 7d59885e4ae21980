apiVersion: v2
name: davit
description: Installs, upgrades and removes Kubernetes operators, on the APIs of Operator Lifecycle Manager v0
# A release sets both with "helm package".
version: 0.0.0
appVersion: latest
kubeVersion: ">=1.30.0-0"
