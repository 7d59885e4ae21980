apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: carts.example.com}
spec:
  group: example.com
  names: {kind: Cart, plural: carts}
  scope: Everywhere # no scope
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: {description: Has no type.} # no type
---
apiVersion: batch/v1
kind: Job # not for a bundle
metadata: {name: migrate}
