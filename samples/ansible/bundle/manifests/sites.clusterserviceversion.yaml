apiVersion: operators.coreos.com/v1alpha1
kind: ClusterServiceVersion
metadata:
  name: sites.v1.0.0
spec:
  version: 1.0.0
  displayName: Sites
  description: Serves the page of each Site. It is written in Ansible.
  provider: {name: Davit}
  installModes:
    - {type: OwnNamespace, supported: true}
    - {type: SingleNamespace, supported: true}
    - {type: MultiNamespace, supported: true}
    - {type: AllNamespaces, supported: true}
  customresourcedefinitions:
    owned:
      - {name: sites.samples.davit.dev, version: v1, kind: Site}
  install:
    strategy: deployment
    spec:
      permissions:
        - serviceAccountName: sites
          rules:
            - {apiGroups: [samples.davit.dev], resources: [sites], verbs: [get, list, watch]}
            - {apiGroups: [samples.davit.dev], resources: [sites/status], verbs: [update]}
            - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch, create, patch]}
            - {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, patch]}
      deployments:
        - name: sites
          spec:
            strategy: {type: Recreate}
            selector:
              matchLabels: {app: sites}
            template:
              metadata:
                labels: {app: sites}
              spec:
                serviceAccountName: sites
                securityContext:
                  runAsNonRoot: true
                  seccompProfile: {type: RuntimeDefault}
                containers:
                  - name: operator
                    image: registry.example/samples/sites:1
                    env:
                      - {name: ANSIBLE_GATHERING, value: explicit}
                      - name: WATCH_NAMESPACE
                        valueFrom:
                          fieldRef: {fieldPath: "metadata.annotations['olm.targetNamespaces']"}
                    readinessProbe:
                      httpGet: {path: /readyz, port: 6789}
                      periodSeconds: 2
                    resources:
                      requests: {cpu: 10m, memory: 128Mi}
                      limits: {memory: 512Mi}
                    securityContext:
                      allowPrivilegeEscalation: false
                      capabilities: {drop: [ALL]}
