---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ json .Namespace }}
  labels:
    pod-security.kubernetes.io/enforce: restricted
{{- if and .GlobalCatalogNamespace (ne .GlobalCatalogNamespace .Namespace) (ne .GlobalCatalogNamespace "operators") }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ json .GlobalCatalogNamespace }}
{{- end }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: operators
  labels:
    pod-security.kubernetes.io/enforce: baseline
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: davit
  namespace: {{ json .Namespace }}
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
  - {kind: ServiceAccount, name: davit, namespace: {{ json .Namespace }}}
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
  namespace: {{ json .Namespace }}
  labels:
    app.kubernetes.io/name: davit
spec:
  replicas: 2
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
      nodeSelector:
        kubernetes.io/os: linux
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
          image: {{ json .Image }}
          args: {{ json .Args }}
          ports:
            - {name: metrics, containerPort: 8080}
            - {name: packages, containerPort: 5443}
          # A pod serves on until every node has stopped sending it requests.
          lifecycle:
            preStop:
              sleep: {seconds: 3}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 600
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: packages, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 10
          resources:
            requests: {cpu: 10m, memory: 100Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: davit
  namespace: {{ json .Namespace }}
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
  namespace: {{ json .Namespace }}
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
  namespace: {{ json .Namespace }}
spec:
  selector:
    app.kubernetes.io/name: davit
  ports:
    - {name: https, port: 5443, targetPort: packages}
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
  service: {name: davit-packages, namespace: {{ json .Namespace }}, port: 5443}
---
apiVersion: operators.coreos.com/v1
kind: OLMConfig
metadata:
  name: cluster
---
apiVersion: operators.coreos.com/v1
kind: OperatorGroup
metadata:
  name: global-operators
  namespace: operators
{{- if ne .Namespace "operators" }}
---
apiVersion: operators.coreos.com/v1
kind: OperatorGroup
metadata:
  name: olm-operators
  namespace: {{ json .Namespace }}
spec:
  targetNamespaces: [{{ json .Namespace }}]
{{- end }}
