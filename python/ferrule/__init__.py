"""Ferrule: an ONNX inference compiler and runtime.

>>> session = ferrule.InferenceSession("model.onnx", threads=2)
>>> outputs = session.run(None, {"x": x})
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import _compat, _native, host, ort
from . import capi as capi
from ._compat import *  # noqa: F403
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
from ._install import install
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
    "FileError",
    "Generator",
    "InferenceSession",
    "InvalidArgumentError",
    "InvalidModelError",
    "LimitExceededError",
    "Operator",
    "OutOfMemoryError",
    "TokenSequence",
    "UnavailableError",
    "UnsupportedError",
    "device",
    "devices",
    "host",
    "install",
    "operators",
    "ort",
]
__all__ += _compat.__all__

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        if name in ("backend", "text"):  # they need packages that nothing else does
            return importlib.import_module(f"ferrule.{name}")
        reason = f": {_compat.ABSENT[name]}" if name in _compat.ABSENT else ""
        raise AttributeError(f"module 'ferrule' has no attribute {name!r}{reason}")
