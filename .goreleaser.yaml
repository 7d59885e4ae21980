# "make release" runs this, and then pushes the image. CONTRIBUTING.md says what it needs.
version: 2
project_name: davit

env: [CGO_ENABLED=0]

before:
  hooks:
    - rm -rf build/chart
    - go run -trimpath ./cmd/davit manifests --chart build/chart --image {{ .Env.IMAGE_REPOSITORY }}:{{ .Version }}
    - helm package build/chart --destination build --version {{ .Version }} --app-version {{ .Version }}

builds:
  - id: davit
    main: ./cmd/davit
    # "davit version" prints the tag that Go finds.
    flags: [-trimpath, -buildvcs=true]
    tags: [grpcnotrace]
    ldflags: ["-s -w -X davit.dev/davit/deploy.DefaultImage={{ .Env.IMAGE_REPOSITORY }}:{{ .Version }}"]
    goos: [linux, darwin, windows]
    goarch: [amd64, arm64]
    mod_timestamp: "{{ .CommitTimestamp }}"

archives:
  - formats: [tar.gz]
    format_overrides:
      - {goos: windows, formats: [zip]}
    files: [LICENSE, README.md, CHANGELOG.md]

checksum:
  name_template: checksums.txt
  extra_files:
    - glob: build/davit-{{ .Version }}.tgz

sboms:
  - artifacts: archive

release:
  # It is published by hand, once its image is there.
  draft: true
  extra_files:
    - glob: build/davit-{{ .Version }}.tgz

krews:
  - name: davit
    short_description: Install, upgrade and remove operators
    description: Finds, installs, explains, pins, rolls back and uninstalls Kubernetes operators on a cluster that Davit manages.
    # The manifest is left in dist, to be proposed to an index.
    skip_upload: true
    repository: {owner: davit, name: krew-index}
