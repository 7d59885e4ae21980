"""Turns a fork of the warm process into one ansible-playbook."""

import gc
import os
import socket
import sys
import tempfile
from typing import Any

from ansible import constants
from ansible.cli.playbook import PlaybookCLI
from ansible.utils.unsafe_proxy import wrap_var
from ansible.vars import manager

from . import modules, warm

events: socket.socket


def run(job: dict[str, Any], channel: socket.socket) -> None:
    global events
    events = channel
    output = os.open(job["output"], os.O_RDWR | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.chdir(job["directory"])
    warm.update_environment(job["environment"])
    constants.DEFAULT_LOCAL_TMP = tempfile.mkdtemp()
    constants.DEFAULT_ROLES_PATH[:0] = job.get("rolesPath", [])
    modules.scope = job["scope"]
    if job["markUnsafe"]:
        load = manager.load_extra_vars
        manager.load_extra_vars = lambda loader: mark_keys(load(loader))
    gc.enable()
    sys.argv = job["args"]
    PlaybookCLI.cli_executor(sys.argv)


def mark_keys(value: Any) -> Any:
    """JSON can mark only values as unsafe, but a key that passes through set_fact is templated too."""
    if isinstance(value, dict):
        return {wrap_var(key) if "{" in key else key: mark_keys(item) for key, item in value.items()}
    if isinstance(value, list):
        return [mark_keys(item) for item in value]
    return value
