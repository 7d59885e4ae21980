apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: phrasebooks.samples.davit.dev
spec:
  group: samples.davit.dev
  names: {kind: Phrasebook, plural: phrasebooks}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Usable, type: boolean, jsonPath: .status.usable}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [hello]
              properties:
                hello: {type: string}
            status:
              type: object
              properties:
                usable: {type: boolean}
