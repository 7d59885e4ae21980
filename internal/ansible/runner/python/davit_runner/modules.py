"""Runs a local module's own payload in a fork that has the libraries loaded, instead of in a new interpreter."""

import fcntl
import functools
import gc
import hashlib
import inspect
import marshal
import os
import re
import shlex
import signal
import sys
import tempfile
import types
import zipimport
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ansible import constants
from ansible.executor import module_common
from ansible.plugins.connection.local import Connection
from ansible.utils.collection_loader import _collection_finder

from . import supervisor, warm

# Variables that only a new process would heed.
READ_AT_START = re.compile(r"PYTHON|LD_|LC_|LANG|TZ$|OPENSSL_")

# The playbook or role of this run. Two roles can hold different module_utils of one name.
scope = ""


def install(cache: str) -> None:
    os.makedirs(cache, exist_ok=True)
    Connection.exec_command = forking(Connection.exec_command)
    module_common._find_module_utils = sharing_payloads(module_common._find_module_utils, cache)
    # Neither of these loaders keeps bytecode, so each task would compile all that it imports.
    for importer in (zipimport, _collection_finder):
        vars(importer)["compile"] = functools.partial(compile_once, cache)


def forking(exec_command: Callable[..., Any]) -> Callable[..., Any]:
    def run(connection: Any, cmd: str, in_data: bytes | None = None, sudoable: bool = True) -> Any:
        environment = plain_python(cmd) if in_data and b"_ANSIBALLZ_WRAPPER" in in_data else None
        if in_data is None or environment is None:
            return exec_command(connection, cmd, in_data=in_data, sudoable=sudoable)
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            pid = os.fork()
            if pid == 0:
                supervisor.finish(lambda: execute(in_data, environment, connection.cwd, out.fileno(), err.fileno()))
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            out.seek(0)
            err.seek(0)
            return code, out.read(), err.read()

    return run


def plain_python(command: str) -> dict[str, str] | None:
    """Returns the variables that a command sets, if all else that it does is to start this Python."""
    match shlex.split(command):
        case [_, "-c", script]:
            words = shlex.split(script)
        case _:
            return None
    match words:
        case [*assignments, python, "&&", "sleep", "0"] if is_this_python(python):
            pairs = [word.partition("=") for word in assignments]
            if all(equals and name.isidentifier() and not READ_AT_START.match(name) for name, equals, _ in pairs):
                return {name: value for name, _, value in pairs}
    return None


def is_this_python(path: str) -> bool:
    # A virtual environment's Python is a link to another, and differs only in its directory.
    theirs, ours = Path(path), Path(sys.executable)
    return theirs.parent == ours.parent and theirs.resolve() == ours.resolve()


def execute(payload: bytes, environment: dict[str, str], directory: bytes | None, out: int, err: int) -> None:
    gc.freeze()  # The worker's files must not be collected, and close descriptors that the module has opened since.
    os.dup2(out, 1)
    os.dup2(err, 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    worker = (sys.stdin, sys.stdout, sys.stderr, dict(sys.modules))  # noqa: F841 - Held for the same reason.
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", closefd=False, errors="backslashreplace")  # noqa: SIM115
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    if directory:
        os.chdir(directory)
    warm.update_environment(environment)
    forget_ansible()
    sys.argv = [""]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    exec(compile(payload, "<stdin>", "exec", dont_inherit=True), vars(main))


def forget_ansible() -> None:
    """A payload brings its own copy of Ansible's module code, which behaves differently beside the controller's."""

    def is_ansible(name: str) -> bool:
        return name.partition(".")[0] in ("ansible", "ansible_collections")

    for name in list(filter(is_ansible, sys.modules)):
        del sys.modules[name]
    for hooks in (sys.meta_path, sys.path_hooks):
        hooks[:] = [hook for hook in hooks if not is_ansible(hook.__module__)]  # type: ignore[misc]
    sys.path_importer_cache.clear()
    if client := sys.modules.get("kubernetes.client"):
        client.Configuration.set_default(None)  # A lookup in the task's arguments may have set it.


def sharing_payloads(build: Callable[..., Any], cache: str) -> Callable[..., Any]:
    """Keeps Ansible's archive of each module's code, which holds no arguments, from one run to the next."""
    signature = inspect.signature(build)

    def shared(*args: Any, **kwargs: Any) -> Any:
        path = signature.bind(*args, **kwargs).arguments["module_path"]
        directory = Path(cache, digest(f"{scope}\0{path}\0{os.stat(path).st_mtime_ns}".encode()))
        directory.mkdir(exist_ok=True)
        private, constants.DEFAULT_LOCAL_TMP = constants.DEFAULT_LOCAL_TMP, str(directory)
        try:
            with open(directory / "lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                return build(*args, **kwargs)
        finally:
            constants.DEFAULT_LOCAL_TMP = private

    return shared


def compile_once(cache: str, source: bytes | str, filename: str, *args: Any, **kwargs: Any) -> types.CodeType:
    # A payload's directory has a new name each time. The import system would put the right one into tracebacks.
    filename = filename.rpartition("_payload.zip/")[2]
    stored = Path(cache, digest(filename.encode() + (source.encode() if isinstance(source, str) else source)))
    code: types.CodeType
    try:
        code = marshal.loads(stored.read_bytes())
    except FileNotFoundError:
        code = compile(source, filename, *args, **kwargs)
        part = stored.with_suffix(f".{os.getpid()}")
        part.write_bytes(marshal.dumps(code))
        part.replace(stored)
    return code


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
