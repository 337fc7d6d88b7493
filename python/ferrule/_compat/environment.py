"""ONNX Runtime's settings for the whole process, and what it tells of itself."""

import dataclasses
import logging
import operator
import platform
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import _log, _native
from .._errors import misuse
from .providers import get_available_providers

VERSION = "1.32.0"  # the release whose interface this follows


@dataclasses.dataclass
class _Settings:
    seed: int | None = None
    threads: int = 0  # of the sessions that do not use threads of their own
    log_handler: logging.Handler | None = None


settings = _Settings()


def set_seed(seed: int) -> None:
    """In sessions that are opened from now on, random operators with no seed of their own draw repeatable numbers."""
    settings.seed = operator.index(seed)


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """The first becomes the option `threads` of later sessions whose `use_per_session_threads` is off."""
    settings.threads = operator.index(intra_op_num_threads)


def create_and_register_allocator(mem_info: object, arena_config: object) -> None:
    """Not needed: sessions already share one allocator."""


def create_and_register_allocator_v2(
    provider_type: str, mem_info: object, provider_options: Mapping[str, str], arena_config: object
) -> None:
    """Not needed: sessions already share one allocator."""


def disable_telemetry_events() -> None:
    """Ferrule has none."""


def enable_telemetry_events() -> None:
    """Ferrule has none."""


def preload_dlls(*arguments: Any, **keywords: Any) -> None:
    """Not needed: a backend finds its libraries when it is first used."""


# ---- The log ----


def set_default_logger_verbosity(level: int) -> None:
    """Ferrule's log has severities only."""


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the logger "ferrule": 0 is verbose, 1 info, 2 warning, 3 error and 4 fatal."""
    if severity not in range(5):
        raise misuse(f"a severity is from 0 to 4, not {severity!r}")
    _log.logger.setLevel(logging.DEBUG * (severity + 1))
    _log.follow_logger_level()


class _CallbackHandler(logging.Handler):
    def __init__(self, callback: Callable[[int, str, str, str, str], object]) -> None:
        super().__init__()
        self._callback = callback

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._callback(record.levelno // logging.DEBUG - 1, record.name, "Default", "", record.getMessage())
        except Exception:
            self.handleError(record)


def set_default_logger_callback(
    callback: Callable[[int, str, str, str, str], object] | None, severity: int = 2
) -> None:
    """Calls `callback(severity, category, logid, code_location, message)` for each log line, until it is None."""
    if callback is not None and not callable(callback):
        raise misuse(f"a log callback is a function or None, not {callback!r}")
    if settings.log_handler:
        _log.logger.removeHandler(settings.log_handler)
    settings.log_handler = _CallbackHandler(callback) if callback else None
    if settings.log_handler:
        set_default_logger_severity(severity)
        _log.logger.addHandler(settings.log_handler)


# ---- The build ----


def get_version_string() -> str:
    """The release of ONNX Runtime whose interface Ferrule follows."""
    return VERSION


def get_build_info() -> str:
    return f"Ferrule {_native.version()}, with the interface of ONNX Runtime {VERSION}"


def has_collective_ops() -> bool:
    return False


def print_debug_info() -> None:
    print(get_build_info())
    print(f"{platform.platform()}, Python {platform.python_version()}, NumPy {np.__version__}")
    print("available providers:", get_available_providers())
