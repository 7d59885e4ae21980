"""Imports Ansible once, then forks a run for each socket that the runtime hands over.

This process never reads a job, so no run can leave anything in it for the next.
"""

import gc
import os
import signal
import socket
import sys

from davit_runner import modules, playbook, supervisor, warm

CONTROL_FD = 3


def main() -> None:
    home = sys.path.pop(0)
    control = socket.socket(fileno=CONTROL_FD)
    warm.load(callbacks=os.path.join(home, "callbacks"))
    modules.install(cache=os.path.join(home, "cache"))
    gc.freeze()  # A collection in a fork would otherwise copy every page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    control.send(b"ready")
    while True:
        _, received, _, _ = socket.recv_fds(control, 1, 1)
        if not received:
            return
        with socket.socket(fileno=received[0]) as channel:
            channel.set_inheritable(False)
            if os.fork() == 0:
                control.close()
                supervisor.finish(lambda: supervisor.supervise(channel, playbook.run))


gc.disable()
main()
