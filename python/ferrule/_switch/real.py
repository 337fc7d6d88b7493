"""The installed ONNX Runtime, and the translation of what passes between it and Ferrule's classes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._compat import ModelMetadata, NodeArg, OrtValue, RunOptions, SessionOptions
from .._compat.providers import AZURE_PROVIDER

# The real package's names as they were before Ferrule's took their place, or None if it is not installed.
package: Any = None


def to_real(thing: Any) -> Any:
    """An argument as ONNX Runtime takes it. An OrtValue shares its memory with the result."""
    if isinstance(thing, OrtValue | SessionOptions | RunOptions):
        return thing._for_onnxruntime(package)
    if isinstance(thing, dict):
        return {key: to_real(value) for key, value in thing.items()}
    if isinstance(thing, list) and any(isinstance(each, OrtValue) for each in thing[:1]):
        return [to_real(each) for each in thing]
    return thing


def from_real(thing: Any) -> Any:
    """A result in Ferrule's classes. A value that NumPy cannot hold, as one on a GPU, stays ONNX Runtime's."""
    if isinstance(thing, list) and thing and isinstance(thing[0], package.NodeArg | package.OrtValue):
        return [from_real(each) for each in thing]
    if isinstance(thing, dict):
        return {key: from_real(value) for key, value in thing.items()}
    if isinstance(thing, package.NodeArg):
        return NodeArg(thing.name, thing.type, thing.shape)
    if isinstance(thing, package.ModelMetadata):
        return ModelMetadata(*(getattr(thing, field.name) for field in dataclasses.fields(ModelMetadata)))
    if isinstance(thing, package.OrtValue) and _is_array(thing):
        return OrtValue(thing.numpy())
    return thing


def _is_array(value: Any) -> bool:
    if not (value.has_value() and value.is_tensor() and value.device_name() == "cpu"):
        return False
    return numpy_type(value.data_type()) is not None


def numpy_type(onnx_type: str) -> type | None:
    """NumPy's own scalar type for a name such as "tensor(float)", if it has one."""
    element = onnx_type.removeprefix("tensor(").removesuffix(")")
    found = getattr(np, {"float": "float32", "bool": "bool_"}.get(element, element), None)
    return found if isinstance(found, type) and issubclass(found, np.number | np.bool_) else None


class LinkedRunOptions:
    """Until it is closed, setting `terminate` on Ferrule's options sets it on `theirs`, the real copy."""

    def __init__(self, ours: Any) -> None:
        self._ours = ours if isinstance(ours, RunOptions) else None
        self.theirs = to_real(ours)
        if self._ours:
            self._ours._watch(self)  # type: ignore[arg-type]  # it needs only `cancel`

    def cancel(self) -> None:
        self.theirs.terminate = True

    def close(self) -> None:
        if self._ours:
            self._ours._forget(self)  # type: ignore[arg-type]


def call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Calls one of ONNX Runtime's functions with Ferrule's objects, and gives its result as Ferrule's."""
    links: list[LinkedRunOptions] = []

    def translate(argument: Any) -> Any:
        if not isinstance(argument, RunOptions):
            return to_real(argument)
        links.append(LinkedRunOptions(argument))
        return links[-1].theirs

    try:
        return from_real(function(*map(translate, arguments), **{k: translate(v) for k, v in keywords.items()}))
    finally:
        for link in links:
            link.close()


def _translating(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *arguments, **keywords: call(function, *arguments, **keywords))


def available_providers() -> list[str]:
    """Without Azure's, which a program that takes the first as the best would ask for."""
    return [name for name in package.get_available_providers() if name != AZURE_PROVIDER]


def adapters() -> dict[str, Any]:
    """Replacements for the real package's names that take sessions' options or values, and for its providers."""
    names: dict[str, Any] = {"get_available_providers": available_providers}
    if hasattr(package, "copy_tensors"):
        names["copy_tensors"] = _translating(package.copy_tensors)
    for name, methods in ("ModelCompiler", ["__init__"]), ("AdapterFormat", ["set_parameters", "get_parameters"]):
        if base := getattr(package, name, None):  # an older release lacks it
            names[name] = type(name, (base,), {each: _translating(getattr(base, each)) for each in methods})
    return names
