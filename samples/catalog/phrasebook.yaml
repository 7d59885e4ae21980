---
defaultChannel: stable
name: phrasebook
schema: olm.package
---
entries:
- name: phrasebook.v1.0.0
name: stable
package: phrasebook
schema: olm.channel
---
image: registry.example/samples/phrasebook-bundle:1.0.0
name: phrasebook.v1.0.0
package: phrasebook
properties:
- type: olm.package
  value:
    packageName: phrasebook
    version: 1.0.0
- type: olm.gvk
  value:
    group: samples.davit.dev
    kind: Phrasebook
    version: v1
- type: olm.csv.metadata
  value:
    crdDescriptions:
      owned:
      - kind: Phrasebook
        name: phrasebooks.samples.davit.dev
        version: v1
    description: Checks Phrasebooks, which say how a language greets.
    displayName: Phrasebook
    installModes:
    - supported: true
      type: OwnNamespace
    - supported: true
      type: SingleNamespace
    - supported: true
      type: MultiNamespace
    - supported: true
      type: AllNamespaces
    minKubeVersion: ""
    provider:
      name: Davit
schema: olm.bundle
