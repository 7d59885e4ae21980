- group: samples.davit.dev
  version: v1
  kind: Site
  role: site
