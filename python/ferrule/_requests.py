"""Runs that can be cancelled, and the futures of those that go on in the background."""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from . import _native
from ._errors import CancelledError

# How long exit waits for the callbacks of the runs that it cancels. One may be blocked for good, as on a full queue.
_EXIT_SECONDS = 2


class _Exiting(CancelledError):
    """A run was submitted while the interpreter exits."""


class Run:
    """A request, with the inputs whose memory it reads."""

    def __init__(self, session: _native.Session, inputs: Mapping[str, _native.Value], outputs: Sequence[str]) -> None:
        self.request = _native.Request(session)
        self._inputs = inputs
        self._outputs = outputs
        for name, value in inputs.items():
            self.request.set_input(name, value)

    def results(self) -> list[Any]:
        self.request.wait()
        return [self.request.output(name) for name in self._outputs]


class RunFuture(Future[list[Any]]):
    """It stays pending until the run is over, so that it can be cancelled all that while."""

    def __init__(self, request: _native.Request) -> None:
        super().__init__()
        self.request: _native.Request | None = request

    def cancel(self) -> bool:
        if request := self.request:
            request.cancel()
        return super().cancel()

    def running(self) -> bool:
        return not self.done()

    def add_done_callback(self, fn: Callable[[Future[list[Any]]], object]) -> None:
        def call(future: Future[list[Any]]) -> None:
            with contextlib.suppress(_Exiting):  # which is how a chain of callbacks ends
                fn(future)

        super().add_done_callback(call)


class _Completions:
    """Completes futures on a thread of Python's own. The library's threads only write to a pipe, and so never need
    the GIL, which they could not have while the interpreter shuts down."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._in_flight: dict[int, tuple[Run, RunFuture]] = {}
        self._pipe: tuple[int, int] | None = None
        self._exiting_thread: int | None = None
        self._abandoned: set[RunFuture] = set()

    def start(self, run: Run) -> RunFuture:
        future = RunFuture(run.request)
        with self._changed:  # until it has started, since only then can exit cancel it
            if self._exiting_thread not in (None, threading.get_ident()):
                raise _Exiting("the run was cancelled, because the interpreter is exiting")
            if self._pipe is None:
                pipe = os.pipe()
                threading.Thread(target=self._serve, args=(pipe[0],), name="ferrule-futures", daemon=True).start()
                self._pipe = pipe
            self._in_flight[id(run.request)] = run, future
            try:
                run.request.start(self._pipe[1])
            except Exception:
                self._forget(id(run.request))
                raise
        return future

    def _serve(self, pipe: int) -> None:
        while key := int.from_bytes(os.read(pipe, 8), sys.byteorder):
            self._complete(*self._in_flight[key])
            self._forget(key)

    def _complete(self, run: Run, future: RunFuture) -> None:
        future.request = None
        outcome: list[Any] | Exception
        try:
            outcome = run.results()
        except Exception as error:
            outcome = error.with_traceback(None)  # whose frames would keep the inputs alive
        with contextlib.suppress(SystemExit, KeyboardInterrupt):  # a callback cannot end this thread
            if future in self._abandoned:
                future.cancel()
        if not future.set_running_or_notify_cancel():
            return
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

    def _forget(self, key: int) -> None:
        with self._changed:
            finished = self._in_flight.pop(key)
            self._changed.notify_all()
        del finished  # outside the lock, since closing a session can take a while

    def shut_down(self) -> None:
        """Cancels the runs in flight. From now on only this thread, with its other exit handlers, may start one.

        A run that outlasts the wait keeps its inputs, because the interpreter frees nothing that a daemon thread holds.
        """
        with self._changed:
            self._exiting_thread = threading.get_ident()
            for run, future in list(self._in_flight.values()):
                self._abandoned.add(future)
                run.request.cancel()
            self._changed.wait_for(lambda: not self._in_flight, _EXIT_SECONDS)

    def after_fork(self) -> None:
        """The child has neither the thread nor the runs. Their requests are kept, as they can never finish."""
        _orphans.append(self._in_flight)
        for descriptor in self._pipe or ():
            os.close(descriptor)
        self._reset()


_orphans: list[object] = []
_completions = _Completions()
start = _completions.start
atexit.register(_completions.shut_down)
os.register_at_fork(after_in_child=_completions.after_fork)
