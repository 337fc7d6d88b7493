"""Fills the module that stands for `onnxruntime`.

Where ONNX Runtime is installed, the module is its own package, with Ferrule's classes in place of those that run
models. Its tools, its extension and its folder stay as they are. Elsewhere the module has only what Ferrule gives.
"""

import importlib
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import ferrule

from .. import _compat, _errors, _log
from .._compat.ort_value import OrtValueVector
from .._compat.providers import OPENVINO_PROVIDER
from . import real, session, tools, values

_CAPI_MODULES = ("onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection")
# What a session of Ferrule takes and gives. Any other name that both packages have stays ONNX Runtime's.
_REPLACED = (
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
)
_SETTINGS_OF_BOTH = (
    "set_seed",
    "set_default_logger_severity",
    "set_default_logger_callback",
    "set_global_thread_pool_sizes",
)
_SESSION_CLASSES = {"InferenceSession": session.InferenceSession, "IOBinding": values.IOBinding}


def take_over(module: ModuleType, *, is_real: bool) -> None:
    """`module` is sys.modules["onnxruntime"]: the real package once it has run, or else an empty module."""
    (_take_over_real if is_real else _fill_empty)(module)
    vars(module)["__ferrule_version__"] = ferrule.__version__


def take_over_imported(module: ModuleType) -> None:
    """For an `onnxruntime` that was imported before the hook was in place."""
    if module is ferrule:  # put there by hand; the next import makes the whole stand-in
        for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
            del sys.modules[name]
    elif not hasattr(module, "__ferrule_version__"):
        holders = _modules_holding(module.InferenceSession)
        take_over(module, is_real=True)
        if holders:
            _log.warn(
                f"{', '.join(holders)} imported onnxruntime's InferenceSession before ferrule.install(), and so stays "
                "on ONNX Runtime; call install() first, or use `ferrule exec`",
                RuntimeWarning,
            )


def _modules_holding(thing: object) -> list[str]:
    def holds(module: object) -> bool:
        # Not vars(), which would make a lazy module load itself.
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        return any(value is thing for value in list(names.values()))

    return [name for name, each in list(sys.modules.items()) if name.partition(".")[0] != "onnxruntime" and holds(each)]


def _with_changes(source: ModuleType, name: str, changes: Mapping[int, object]) -> ModuleType:
    """Registers a copy of a module, with other objects for those whose ids are given.

    The source is left alone, since its own functions look their classes up in it.
    """
    copy = ModuleType(name)
    vars(copy).update({key: changes.get(id(value), value) for key, value in vars(source).items()}, __name__=name)
    parent, _, last = name.rpartition(".")
    sys.modules[name] = vars(sys.modules[parent])[last] = copy
    return copy


def _available_providers() -> list[str]:
    """Without OpenVINO's, which packages such as rembg prefer if it is listed. A program may still ask for it."""
    return [name for name in ferrule.get_available_providers() if name != OPENVINO_PROVIDER]


def _fill_empty(module: ModuleType) -> None:
    own = _SESSION_CLASSES | {"get_available_providers": _available_providers}
    changes = {id(getattr(ferrule, name)): value for name, value in own.items()}
    vars(module).update({name: getattr(_compat, name) for name in _compat.__all__})
    vars(module).update(own, __version__=_compat.VERSION, package_name="", version="", cuda_version="")
    vars(module).update({name: tools.absent_class(name, reason) for name, reason in _compat.ABSENT.items()})
    _with_changes(importlib.import_module("ferrule.capi"), "onnxruntime.capi", changes)
    for name in _CAPI_MODULES:
        _with_changes(importlib.import_module(f"ferrule.capi.{name}"), f"onnxruntime.capi.{name}", changes)
    tools.add_finder()


def _calling_both(ours: Callable[..., None], theirs: Callable[..., None]) -> Callable[..., None]:
    def both(*arguments: Any, **keywords: Any) -> None:
        theirs(*arguments, **keywords)
        ours(*arguments, **keywords)

    return both


def _take_over_real(module: ModuleType) -> None:
    extension = sys.modules["onnxruntime.capi.onnxruntime_pybind11_state"]
    if module.InferenceSession is not session.InferenceSession:  # as it is when only the top module is run again
        real.package = ModuleType(module.__name__)
        vars(real.package).update(vars(module))
        _errors.also_raise_as(extension)
    theirs = vars(real.package)
    ours = {name: getattr(_compat, name) for name in _REPLACED} | _SESSION_CLASSES | real.adapters()
    ours["OrtValue"] = values.OrtValue
    ours |= {name: _calling_both(getattr(_compat, name), theirs[name]) for name in _SETTINGS_OF_BOTH if name in theirs}
    changes = {id(theirs[name]): value for name, value in ours.items() if name in theirs}
    changes[id(extension.OrtValueVector)] = OrtValueVector
    vars(module).update(ours)
    for name in _CAPI_MODULES:
        _with_changes(sys.modules[f"onnxruntime.capi.{name}"], f"onnxruntime.capi.{name}", changes)
