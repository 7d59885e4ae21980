# Each line that ends in a remark has a fault.
schema: olm.package
name: shop
defaultChannel: beta # no such channel
---
schema: olm.channel
package: shop
name: stable
entries: # two heads
  - name: shop.v1
  - name: shop.v2
    replaces: shop.v1
    skipRange: older # no range
  - name: shop.v3 # no such bundle
---
schema: olm.bundle
package: shop
name: shop.v1
image: registry.example/shop:1
properties: # no range
  - {type: olm.package, value: {packageName: shop, version: 1.0.0}}
  - {type: olm.package.required, value: {packageName: till, versionRange: any}}
---
schema: olm.bundle
name: shop.v0
name: shop.v9 # given twice
---
schema: olm.bundle
package: shop
name: shop.v2 # no version
image: registry.example/shop:2
properties: [{type: olm.package, value: {packageName: shop, version: two}}]
---
schema: olm.deprecations
package: shop
entries:
  - {reference: {schema: olm.package}, message: closed}
  - {reference: {schema: olm.channel, name: fast}, message: closed} # no such channel
