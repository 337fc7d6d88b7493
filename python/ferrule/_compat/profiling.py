"""A session's profile, in the Chrome trace format and with the event names that ONNX Runtime's tools read."""

import contextlib
import datetime
import json
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from .. import _native
from .._errors import Error, FileError
from .providers import provider_of

MOST_EVENTS = 1_000_000  # as in ONNX Runtime; later runs are left out


class Profile:
    """It is written by `end`, or else when the session is closed or the interpreter exits."""

    def __init__(self, session: object, prefix: str, start_ns: int) -> None:
        moment = datetime.datetime.fromtimestamp(start_ns / 1e9)
        self.path = f"{os.fspath(prefix)}_{moment:%Y-%m-%d_%H-%M-%S}_{moment.microsecond // 1000:03}.json"
        self.start_ns = start_ns
        self._absolute_path = os.path.abspath(self.path)
        self._process = os.getpid()
        self._events: list[dict[str, Any]] = []
        self._step_numbers: dict[tuple[str, str], int] = {}
        self._add("Session", "session_initialization", start_ns, time.time_ns() - start_ns, threading.get_native_id())
        self.end = weakref.finalize(session, self._write)

    def _add(self, category: str, name: str, start_ns: int, duration_ns: int, thread: int, **details: str) -> None:
        # Whole microseconds, as readers expect. They divide by sums of durations, so none is zero.
        times = {"dur": max(1, round(duration_ns / 1000)), "ts": (start_ns - self.start_ns) // 1000}
        self._events.append(
            {"cat": category, "pid": self._process, "tid": thread, **times, "ph": "X", "name": name, "args": details}
        )

    def begin_run(self, request: _native.Request) -> Callable[[], None]:
        """Takes a request that is about to run, and gives the function to call when it is over."""
        request.start_tracing()
        start_ns, thread = time.time_ns(), threading.get_native_id()

        def finish() -> None:
            duration_ns = time.time_ns() - start_ns
            if len(self._events) >= MOST_EVENTS:
                return
            with contextlib.suppress(Error):  # a run that is still being cancelled has no trace
                for step in json.loads(request.trace()):
                    self._add_step(step, start_ns, thread)
            self._add("Session", "SequentialExecutor::Execute", start_ns, duration_ns, thread)
            self._add("Session", "model_run", start_ns, duration_ns, thread)

        return finish

    def _add_step(self, step: dict[str, Any], run_start_ns: int, thread: int) -> None:
        number = self._step_numbers.setdefault((step["segment"], step["name"]), len(self._step_numbers))
        self._add(
            "Node",
            f"{step['name']}_kernel_time",
            run_start_ns + int(step["start_ns"]),
            int(step["duration_ns"]),
            thread,
            op_name=step["kind"],
            provider=provider_of(step["backend"]),
            node_index=str(number),
            backend=step["backend"],
            flops=str(step["flops"]),
            bytes=str(step["bytes"]),
        )

    def _write(self) -> None:
        if os.getpid() != self._process:  # the parent of a fork writes it
            return
        try:
            with open(self._absolute_path, "w") as file:
                file.write("[\n" + ",\n".join(map(json.dumps, list(self._events))) + "\n]\n")
        except OSError as error:
            raise FileError(f"cannot write the profile {self.path!r}: {error.strerror}") from error
