---
defaultChannel: stable
name: greeter
schema: olm.package
---
entries:
- name: greeter.v1.0.0
- name: greeter.v1.1.0
  replaces: greeter.v1.0.0
- name: greeter.v2.0.0
  replaces: greeter.v1.1.0
name: stable
package: greeter
schema: olm.channel
---
image: registry.example/samples/greeter-bundle:1.0.0
name: greeter.v1.0.0
package: greeter
properties:
- type: olm.package
  value:
    packageName: greeter
    version: 1.0.0
- type: olm.gvk
  value:
    group: samples.davit.dev
    kind: Greeting
    version: v1
- type: olm.gvk.required
  value:
    group: samples.davit.dev
    kind: Phrasebook
    version: v1
- type: olm.package.required
  value:
    packageName: phrasebook
    versionRange: '>=1.0.0 <2.0.0'
- type: olm.csv.metadata
  value:
    crdDescriptions:
      owned:
      - kind: Greeting
        name: greetings.samples.davit.dev
        version: v1
      required:
      - kind: Phrasebook
        name: phrasebooks.samples.davit.dev
        version: v1
    description: Answers each Greeting in English.
    displayName: Greeter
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
---
image: registry.example/samples/greeter-bundle:1.1.0
name: greeter.v1.1.0
package: greeter
properties:
- type: olm.package
  value:
    packageName: greeter
    version: 1.1.0
- type: olm.gvk
  value:
    group: samples.davit.dev
    kind: Greeting
    version: v1
- type: olm.gvk.required
  value:
    group: samples.davit.dev
    kind: Phrasebook
    version: v1
- type: olm.package.required
  value:
    packageName: phrasebook
    versionRange: '>=1.0.0 <2.0.0'
- type: olm.csv.metadata
  value:
    crdDescriptions:
      owned:
      - kind: Greeting
        name: greetings.samples.davit.dev
        version: v1
      required:
      - kind: Phrasebook
        name: phrasebooks.samples.davit.dev
        version: v1
    description: Answers each Greeting in the language that it names.
    displayName: Greeter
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
---
image: registry.example/samples/greeter-bundle:2.0.0
name: greeter.v2.0.0
package: greeter
properties:
- type: olm.package
  value:
    packageName: greeter
    version: 2.0.0
- type: olm.gvk
  value:
    group: samples.davit.dev
    kind: Greeting
    version: v1
- type: olm.gvk.required
  value:
    group: samples.davit.dev
    kind: Phrasebook
    version: v1
- type: olm.package.required
  value:
    packageName: phrasebook
    versionRange: '>=1.0.0 <2.0.0'
- type: olm.csv.metadata
  value:
    crdDescriptions:
      owned:
      - kind: Greeting
        name: greetings.samples.davit.dev
        version: v1
      required:
      - kind: Phrasebook
        name: phrasebooks.samples.davit.dev
        version: v1
    description: Answers each Greeting in the language that it names.
    displayName: Greeter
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
