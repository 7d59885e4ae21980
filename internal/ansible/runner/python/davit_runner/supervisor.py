"""Owns the processes of one run: reports the playbook's end, reaps orphans, and kills all when the runtime hangs up."""

import atexit
import contextlib
import ctypes
import json
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

PR_SET_CHILD_SUBREAPER = 36
libc = ctypes.CDLL(None)


def finish(main: Callable[[], object]) -> NoReturn:
    """Ends a fork as the interpreter ends a program, but without the slow teardown of its modules."""
    code = 1
    try:
        atexit._clear()
        try:
            main()
            code = 0
        except SystemExit as stop:
            if isinstance(stop.code, int | None):
                code = int(stop.code or 0)
            else:
                print(stop.code, file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def supervise(channel: socket.socket, run: Callable[[dict[str, Any], socket.socket], None]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    # Ansible's workers and async tasks leave the session. As orphans they come to this process.
    libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    job = json.loads(channel.makefile("rb").readline())
    playbook = os.fork()
    if playbook == 0:
        finish(lambda: run(job, channel))

    cancelled = threading.Event()

    def cancel_on_hangup() -> None:
        with contextlib.suppress(OSError):
            channel.recv(1)
        cancelled.set()
        kill_children()

    threading.Thread(target=cancel_on_hangup, daemon=True).start()
    # Tasks that were started with "poll: 0" may outlast a playbook that ends by itself.
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.wait()
            if pid == playbook:
                code = os.waitstatus_to_exitcode(status)
                if code < 0:
                    cancelled.set()
                # The first newline ends a line that a killed playbook had begun.
                with contextlib.suppress(OSError):
                    channel.sendall(b'\n{"exit": %d}\n' % code)
            if cancelled.is_set():
                kill_children()


def kill_children() -> None:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # It has ended meanwhile.
            _state, parent, *_ = stat.read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                os.kill(int(stat.parent.name), signal.SIGKILL)
