# "goreleaser release" builds everything of a tag. It needs syft and helm, and the repository for the image in IMAGE_REPOSITORY.
version: 2
project_name: davit

before:
  hooks:
    - rm -rf build/chart
    - go run ./cmd/davit manifests --chart build/chart
    - helm package build/chart --destination build --version {{ .Version }} --app-version {{ .Version }}

builds:
  - id: davit
    main: ./cmd/davit
    env: [CGO_ENABLED=0]
    flags: [-trimpath]
    ldflags: [-s -w]
    goos: [linux, darwin, windows]
    goarch: [amd64, arm64]
    mod_timestamp: "{{ .CommitTimestamp }}"

archives:
  - formats: [tar.gz]
    format_overrides:
      - {goos: windows, formats: [zip]}
    files: [LICENSE, README.md, CHANGELOG.md]

kos:
  - build: davit
    repositories: ['{{ envOrDefault "IMAGE_REPOSITORY" "davit.dev/davit" }}']
    bare: true
    tags: ["{{ .Version }}", latest]
    platforms: [linux/amd64, linux/arm64]
    base_image: gcr.io/distroless/static:nonroot

checksum:
  name_template: checksums.txt
  extra_files:
    - glob: build/davit-{{ .Version }}.tgz

sboms:
  - artifacts: archive

release:
  extra_files:
    - glob: build/davit-{{ .Version }}.tgz

krews:
  - name: davit
    short_description: Install, upgrade and remove operators
    description: Finds, installs, explains, pins, rolls back and uninstalls Kubernetes operators on a cluster that Davit manages.
    # The manifest is left in dist, to be proposed to an index.
    skip_upload: true
    repository: {owner: davit, name: krew-index}
