"""RunOptions, by which one thread stops the runs of another."""

import threading
from typing import Any

from .. import _native
from .._errors import CancelledError, UnsupportedError, misuse

_FIELDS = ("log_severity_level", "log_verbosity_level", "logid", "only_execute_path_to_fetches", "terminate")


class RunOptions:
    """Setting `terminate`, from any thread, stops the runs that were given these options and refuses new ones."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}
        self._adapters: list[Any] = []
        self._terminate = False
        self._refuses_runs = False  # the extension reads this one flag in place of the two above
        self._lock = threading.RLock()
        self._requests: set[_native.Request] = set()

    @property
    def terminate(self) -> bool:
        return self._terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        with self._lock:
            self._terminate = bool(value)
            self._refuses_runs = bool(value or self._adapters)
            for request in list(self._requests) if value else ():
                request.cancel()

    def add_run_config_entry(self, key: str, value: str) -> None:
        """These tune ONNX Runtime, and change nothing here."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise misuse(f"the run options have no entry {key!r}")
        return self._entries[key]

    def add_active_adapter(self, adapter: Any) -> None:
        """Only ONNX Runtime can apply it, so Ferrule refuses runs with these options."""
        self._adapters.append(adapter)
        self._refuses_runs = True

    def _needs_onnxruntime(self) -> str | None:
        """Why Ferrule cannot honour them, if it cannot."""
        return "LoRA adapters need ONNX Runtime itself; feed their weights as inputs" if self._adapters else None

    def _for_onnxruntime(self, real: Any) -> Any:
        """A copy as the class of `real`, which is the onnxruntime package."""
        theirs = real.RunOptions()
        for name in _FIELDS:
            setattr(theirs, name, getattr(self, name))
        for key, value in self._entries.items():
            theirs.add_run_config_entry(key, value)
        for adapter in self._adapters:
            theirs.add_active_adapter(adapter)
        return theirs

    def _watch(self, request: _native.Request) -> None:
        """Takes a request that has been started, or is about to be run."""
        with self._lock:
            self._requests.add(request)
            if self._terminate:
                request.cancel()

    def _forget(self, request: _native.Request) -> None:
        with self._lock:
            self._requests.discard(request)


def checked_run_options(given: object) -> RunOptions:
    """Raises unless they let a run start."""
    if not isinstance(given, RunOptions):
        raise misuse(f"run_options takes ferrule.RunOptions or None, not {type(given).__name__}", TypeError)
    if given._terminate:
        raise CancelledError("the run was cancelled, because its RunOptions have `terminate` set")
    if reason := given._needs_onnxruntime():
        raise UnsupportedError(reason)
    return given
