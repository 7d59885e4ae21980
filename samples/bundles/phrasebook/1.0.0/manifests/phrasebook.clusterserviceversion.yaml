apiVersion: operators.coreos.com/v1alpha1
kind: ClusterServiceVersion
metadata:
  name: phrasebook.v1.0.0
spec:
  version: 1.0.0
  displayName: Phrasebook
  description: Checks Phrasebooks, which say how a language greets.
  provider: {name: Davit}
  installModes:
    - {type: OwnNamespace, supported: true}
    - {type: SingleNamespace, supported: true}
    - {type: MultiNamespace, supported: true}
    - {type: AllNamespaces, supported: true}
  customresourcedefinitions:
    owned:
      - {name: phrasebooks.samples.davit.dev, version: v1, kind: Phrasebook}
  install:
    strategy: deployment
    spec:
      # These hold in each namespace that the OperatorGroup targets.
      permissions:
        - serviceAccountName: phrasebook
          rules:
            - {apiGroups: [samples.davit.dev], resources: [phrasebooks], verbs: [get, list, watch]}
            - {apiGroups: [samples.davit.dev], resources: [phrasebooks/status], verbs: [update]}
      deployments:
        - name: phrasebook
          spec:
            selector:
              matchLabels: {app: phrasebook}
            template:
              metadata:
                labels: {app: phrasebook}
              spec:
                serviceAccountName: phrasebook
                securityContext:
                  runAsNonRoot: true
                  seccompProfile: {type: RuntimeDefault}
                containers:
                  - name: operator
                    image: registry.example/samples/operator:1
                    args: [phrasebook]
                    env:
                      - name: WATCH_NAMESPACE
                        valueFrom:
                          fieldRef: {fieldPath: "metadata.annotations['olm.targetNamespaces']"}
                    securityContext:
                      allowPrivilegeEscalation: false
                      capabilities: {drop: [ALL]}
