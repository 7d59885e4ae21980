# Empty means the one that Chart.yaml names, which in a release is that release's.
image: ""
imagePullSecrets: []
replicas: 2
resources:
  requests: {cpu: 10m, memory: 100Mi}

nodeSelector: {kubernetes.io/os: linux}
tolerations: []
affinity: {}
priorityClassName: ""

# The namespace whose catalogs every namespace sees. Empty means Davit's own; any other is created.
globalCatalogNamespace: ""

# From a registry, or "*", to its mirror.
mirrors: {}
# Registries, as HOST:PORT, to speak to without TLS.
plainHTTP: []
proxy:
  https: ""
  http: ""
  # Include the address of the Kubernetes API, such as 10.96.0.1.
  exceptions: ""
# A ConfigMap in Davit's namespace whose keys are further CA certificates for registries.
caConfigMap: ""

metrics:
  # Needs the Prometheus operator's CRDs.
  podMonitor: false

# Further flags of "davit serve".
extraArgs: []
