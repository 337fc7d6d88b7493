"""Ferrule: an ONNX inference compiler and runtime.

>>> session = ferrule.InferenceSession("model.onnx", threads=2)
>>> outputs = session.run(None, {"x": x})
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import _native, host, ort
from ._binding import IOBinding, OrtValue
from ._compat import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    ModelMetadata,
    NodeArg,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from ._device import DeviceTensor
from ._errors import (
    BackendError,
    CancelledError,
    Error,
    FileError,
    InvalidArgumentError,
    InvalidModelError,
    LimitExceededError,
    OutOfMemoryError,
    UnavailableError,
    UnsupportedError,
)
from ._generator import Generator, TokenSequence
from ._operator import Operator
from ._options import device, devices, operators
from ._session import InferenceSession

if TYPE_CHECKING:
    from . import backend as backend
    from . import text as text

__version__ = _native.version()

__all__ = [
    "BackendError",
    "CancelledError",
    "DeviceTensor",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "FileError",
    "Generator",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgumentError",
    "InvalidModelError",
    "LimitExceededError",
    "ModelMetadata",
    "NodeArg",
    "Operator",
    "OrtValue",
    "OutOfMemoryError",
    "RunOptions",
    "SessionOptions",
    "TokenSequence",
    "UnavailableError",
    "UnsupportedError",
    "device",
    "devices",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "host",
    "operators",
    "ort",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        if name in ("backend", "text"):  # they need packages that nothing else does
            return importlib.import_module(f"ferrule.{name}")
        raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
