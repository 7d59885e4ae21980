name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    # The test node needs Debian, root and namespaces of its own. Its overlay mounts cannot lie on the container's.
    container:
      image: golang:1.26-bookworm
      options: --privileged --cgroupns=host
      volumes: [/var/tmp]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # test/api builds earlier releases from the history.
      - run: apt-get update -qq && apt-get install -y -qq bzip2 procps
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --global --add safe.directory "$PWD" && .ci/run
