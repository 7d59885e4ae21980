dependencies:
  - {type: olm.package, value: {packageName: till, version: ">=1.0.0"}}
  - {type: olm.package, value: {packageName: safe, version: newest}} # no range
