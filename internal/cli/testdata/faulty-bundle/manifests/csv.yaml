apiVersion: operators.coreos.com/v1alpha1
kind: ClusterServiceVersion
metadata: {name: shop.v1}
spec:
  version: 1.0.0
  replaces: shop.v1 # itself
  minKubeVersion: recent # no version
  installModes: [{type: OwnNamespace, supported: false}] # none
  customresourcedefinitions:
    owned:
      - {name: carts.example.com, version: v2, kind: Cart} # no such version
      - {name: tills.example.com, version: v1, kind: Till} # not shipped
  webhookdefinitions:
    - type: ValidatingAdmissionWebhook
      generateName: carts.example.com
      deploymentName: hooks # no such Deployment
  install:
    strategy: deployment
    spec:
      deployments:
        - name: shop
          spec:
            selector: {matchLabels: {app: shop}} # not its pods'
            template:
              spec:
                containers:
                  - name: main # no image
