apiVersion: operators.coreos.com/v1alpha1
kind: ClusterServiceVersion
metadata:
  name: greeter.v2.0.0
spec:
  version: 2.0.0
  replaces: greeter.v1.1.0
  displayName: Greeter
  description: Answers each Greeting in the language that it names.
  provider: {name: Davit}
  installModes:
    - {type: OwnNamespace, supported: true}
    - {type: SingleNamespace, supported: true}
    - {type: MultiNamespace, supported: true}
    - {type: AllNamespaces, supported: true}
  customresourcedefinitions:
    owned:
      - {name: greetings.samples.davit.dev, version: v1, kind: Greeting}
    required:
      - {name: phrasebooks.samples.davit.dev, version: v1, kind: Phrasebook}
  install:
    strategy: deployment
    spec:
      # These hold in each namespace that the OperatorGroup targets.
      permissions:
        - serviceAccountName: greeter
          rules:
            - {apiGroups: [samples.davit.dev], resources: [greetings, phrasebooks], verbs: [get, list, watch]}
            - {apiGroups: [samples.davit.dev], resources: [greetings/status], verbs: [update]}
      deployments:
        - name: greeter
          spec:
            selector:
              matchLabels: {app: greeter}
            template:
              metadata:
                labels: {app: greeter}
              spec:
                serviceAccountName: greeter
                securityContext:
                  runAsNonRoot: true
                  seccompProfile: {type: RuntimeDefault}
                containers:
                  - name: operator
                    image: registry.example/samples/operator:1
                    args: [greeter]
                    env:
                      - name: WATCH_NAMESPACE
                        valueFrom:
                          fieldRef: {fieldPath: "metadata.annotations['olm.targetNamespaces']"}
                    securityContext:
                      allowPrivilegeEscalation: false
                      capabilities: {drop: [ALL]}
