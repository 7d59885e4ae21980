"""Sends each of a playbook's events to the runtime, with the text that Ansible has printed for it."""

import json
import multiprocessing
import os
import sys
import threading
from collections.abc import Mapping
from typing import Any

from ansible.plugins.callback import CallbackBase
from davit_runner import playbook


class CallbackModule(CallbackBase):  # type: ignore[misc]
    CALLBACK_VERSION = 2.0
    CALLBACK_TYPE = "aggregate"
    CALLBACK_NAME = "davit_events"

    def __init__(self) -> None:
        super().__init__()
        self._printed = 0
        self._lock = threading.Lock()

    def _send(self, event: str, **data: Any) -> None:
        with self._lock:
            sys.stdout.flush()
            text = os.pread(1, os.fstat(1).st_size - self._printed, self._printed)
            self._printed += len(text)
            message = {"event": event, "stdout": text.decode(errors="replace").strip("\n"), "event_data": data}
            playbook.events.sendall(json.dumps(message).encode() + b"\n")

    def _send_result(self, event: str, result: Any, **data: Any) -> None:
        task, outcome = result._task, result._result
        # Passing it through text gives plain values, and keeps a NaN from spoiling the line.
        plain = json.loads(json.dumps(outcome, default=simplify, skipkeys=True), parse_constant=str)
        self._send(event, task=task.get_name(), task_action=task.action, host=result._host.get_name(), res=plain, **data)

    def v2_playbook_on_play_start(self, play: Any) -> None:
        self._send("playbook_on_play_start", play=play.get_name())

    def v2_playbook_on_task_start(self, task: Any, is_conditional: bool = False) -> None:
        self._send("playbook_on_task_start", task=task.get_name(), task_action=task.action)

    def v2_playbook_on_handler_task_start(self, task: Any) -> None:
        self.v2_playbook_on_task_start(task)

    def v2_runner_on_ok(self, result: Any) -> None:
        self._send_result("runner_on_ok", result)
        if result._task.action in ("requeue_after", "operator_sdk.util.requeue_after") and "period" in result._result:
            # Only an exit from here comes before the next task for certain.
            self._send("requeue_after", period=str(result._result["period"]))
            for worker in multiprocessing.active_children():
                worker.kill()
            os._exit(0)

    def v2_runner_on_failed(self, result: Any, ignore_errors: bool = False) -> None:
        self._send_result("runner_on_failed", result, ignore_errors=bool(ignore_errors))

    def v2_runner_on_unreachable(self, result: Any) -> None:
        self._send_result("runner_on_unreachable", result, ignore_errors=bool(result._task.ignore_unreachable))

    def v2_runner_on_skipped(self, result: Any) -> None:
        self._send_result("runner_on_skipped", result)

    def v2_runner_retry(self, result: Any) -> None:
        self._send_result("runner_retry", result)

    def v2_runner_item_on_ok(self, result: Any) -> None:
        self._send_result("runner_item_on_ok", result)

    def v2_runner_item_on_failed(self, result: Any) -> None:
        self._send_result("runner_item_on_failed", result)

    def v2_runner_item_on_skipped(self, result: Any) -> None:
        self._send_result("runner_item_on_skipped", result)

    def v2_playbook_on_stats(self, stats: Any) -> None:
        self._send("playbook_on_stats", ok=stats.ok, changed=stats.changed, skipped=stats.skipped, failures=stats.failures)


def simplify(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else str(value)
