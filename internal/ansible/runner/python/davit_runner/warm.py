"""Loads what every run would load, and repairs what was read from the environment while loading."""

import contextlib
import importlib
import os
import sys
import tempfile

import ansible.cli.playbook
from ansible import constants
from ansible.plugins import loader

# An image need not have all of these. A role may replace an action, lookup, filter or test, so those are not given to a loader.
LIBRARIES = """
    kubernetes kubernetes.dynamic jsonpatch requests multiprocessing.popen_fork ansible_collections.ansible.builtin
    ansible.playbook.role_include ansible.playbook.handler_task_include ansible.playbook.included_file
    ansible.plugins.filter.core ansible.plugins.filter.encryption ansible.plugins.filter.mathstuff
    ansible.plugins.filter.urlsplit ansible.plugins.test.core ansible.plugins.test.files ansible.plugins.test.uri
"""
PLUGIN_TYPES = "become cache callback connection inventory shell strategy vars"


def load(callbacks: str) -> None:
    # From 2.15 on, the command line installs the collection loader, and warns if that has been done.
    if hasattr(loader, "init_plugin_loader"):
        loader.init_plugin_loader()
        ansible.cli.init_plugin_loader = lambda *_: None
    for name in LIBRARIES.split():
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    loader.callback_loader.add_directory(callbacks)
    for kind in PLUGIN_TYPES.split():
        list(getattr(loader, f"{kind}_loader").all(class_only=True))
    # Only a pipelined module can be forked. An operator's own setting still stands.
    constants.config.get_configuration_definitions("connection", "local")["pipelining"]["default"] = True


def update_environment(variables: dict[str, str]) -> None:
    os.environ.update(variables)
    tempfile.tempdir = None
    for name in ("kubernetes.config", "kubernetes.config.kube_config"):
        if name in sys.modules:
            vars(sys.modules[name])["KUBE_CONFIG_DEFAULT_LOCATION"] = os.environ["KUBECONFIG"]
