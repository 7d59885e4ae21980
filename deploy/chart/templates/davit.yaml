{{- /* "davit manifests" renders this too, so it uses no function of Helm's but toJson. Whatever operators depend on is kept. */ -}}
{{- $namespace := toJson .Release.Namespace -}}
{{- $image := or .Values.image .Chart.Annotations.image -}}
{{- $global := or .Values.globalCatalogNamespace .Release.Namespace -}}
{{- if ne .Release.Service "Helm" -}}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace }}
  labels:
    pod-security.kubernetes.io/enforce: restricted
{{- end }}
{{- if and (ne $global .Release.Namespace) (ne $global "operators") }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ toJson $global }}
  annotations: {helm.sh/resource-policy: keep}
{{- end }}
{{- if ne .Release.Namespace "operators" }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: operators
  annotations: {helm.sh/resource-policy: keep}
  labels:
    pod-security.kubernetes.io/enforce: baseline
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: davit
  namespace: {{ $namespace }}
---
# Davit grants operators whatever their approved plans ask for, and RBAC lets nobody grant what they do not hold.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: davit
rules:
  - {apiGroups: ["*"], resources: ["*"], verbs: ["*"]}
  - {nonResourceURLs: ["*"], verbs: ["*"]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: davit
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: davit}
subjects:
  - {kind: ServiceAccount, name: davit, namespace: {{ $namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aggregate-olm-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [operators.coreos.com]
    resources: [subscriptions]
    verbs: [create, update, patch, delete]
  - apiGroups: [operators.coreos.com]
    resources: [clusterserviceversions, catalogsources, installplans]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aggregate-olm-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [operators.coreos.com]
    resources: [clusterserviceversions, catalogsources, installplans, subscriptions, operatorgroups]
    verbs: [get, list, watch]
  - apiGroups: [packages.operators.coreos.com]
    resources: [packagemanifests, packagemanifests/icon]
    verbs: [get, list, watch]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: davit
  namespace: {{ $namespace }}
  labels:
    app.kubernetes.io/name: davit
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: davit
  template:
    metadata:
      labels:
        app.kubernetes.io/name: davit
    spec:
      serviceAccountName: davit
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      priorityClassName: {{ toJson .Values.priorityClassName }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: davit
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: davit
          image: {{ toJson $image }}
          args:
            - serve
            - {{ printf "--namespace=%s" .Release.Namespace | toJson }}
            - {{ printf "--image=%s" $image | toJson }}
            - {{ printf "--global-catalog-namespace=%s" $global | toJson }}
            {{- range $registry, $mirror := .Values.mirrors }}
            - {{ printf "--mirror=%s=%s" $registry $mirror | toJson }}
            {{- end }}
            {{- range .Values.plainHTTP }}
            - {{ printf "--plain-http=%s" . | toJson }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ toJson . }}
            {{- end }}
          {{- if or .Values.proxy.https .Values.proxy.http .Values.caConfigMap }}
          env:
            - {name: HTTPS_PROXY, value: {{ toJson .Values.proxy.https }}}
            - {name: HTTP_PROXY, value: {{ toJson .Values.proxy.http }}}
            - {name: NO_PROXY, value: {{ toJson .Values.proxy.exceptions }}}
            - {name: SSL_CERT_DIR, value: "/etc/ssl/certs:/etc/davit/ca"}
          {{- end }}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: packages, containerPort: 5443}
          # A pod serves on until every node has stopped sending it requests.
          lifecycle:
            preStop:
              sleep: {seconds: 3}
          # A replica that has read its catalogs stays ready, so there is no readiness probe to pay for at rest.
          startupProbe:
            httpGet: {path: /readyz, port: packages, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 600
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /tmp}
            {{- if .Values.caConfigMap }}
            - {name: ca, mountPath: /etc/davit/ca, readOnly: true}
            {{- end }}
      volumes:
        - {name: cache, emptyDir: {}}
        {{- if .Values.caConfigMap }}
        - {name: ca, configMap: {name: {{ toJson .Values.caConfigMap }}}}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: davit
  namespace: {{ $namespace }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: davit
---
# OLM's policy denies all traffic in its namespace. Registries and the API server can be anywhere.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: davit
  namespace: {{ $namespace }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: davit
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: metrics}, {port: packages}, {port: 20000, endPort: 29999}]
  egress: [{}]
---
apiVersion: v1
kind: Service
metadata:
  name: davit-packages
  namespace: {{ $namespace }}
spec:
  selector:
    app.kubernetes.io/name: davit
  ports:
    - {name: https, port: 5443, targetPort: packages}
{{- if .Values.metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: davit
  namespace: {{ $namespace }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: davit
  podMetricsEndpoints:
    - {port: metrics, honorLabels: true}
{{- end }}
---
# Davit fills in the CA.
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1.packages.operators.coreos.com
spec:
  group: packages.operators.coreos.com
  version: v1
  groupPriorityMinimum: 2000
  versionPriority: 15
  service: {name: davit-packages, namespace: {{ $namespace }}, port: 5443}
---
apiVersion: operators.coreos.com/v1
kind: OLMConfig
metadata:
  name: cluster
  annotations: {helm.sh/resource-policy: keep}
---
apiVersion: operators.coreos.com/v1
kind: OperatorGroup
metadata:
  name: global-operators
  annotations: {helm.sh/resource-policy: keep}
  namespace: operators
{{- if ne .Release.Namespace "operators" }}
---
apiVersion: operators.coreos.com/v1
kind: OperatorGroup
metadata:
  name: olm-operators
  annotations: {helm.sh/resource-policy: keep}
  namespace: {{ $namespace }}
spec:
  targetNamespaces: [{{ $namespace }}]
{{- end }}
