# The Ansible of the base image, and of the tests.
channels: [conda-forge]
dependencies:
  - python=3.12
  - ansible-core=2.17.6
  - python-kubernetes=35.0.0
  - jsonpatch
  - pip
  - tini
