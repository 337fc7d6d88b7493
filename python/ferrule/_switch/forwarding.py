"""Turns one of the stand-in's objects into a front for ONNX Runtime's, which it holds as `_real`.

The object changes its class. So it stays an instance of what the program made, and until then no call pays for it.
"""

import functools
import inspect
from typing import Any, TypeVar

from . import real

_PRIVATE_DATA = ("_model_path", "_model_bytes", "_sess_options_initial", "_enable_fallback")  # which packages read

Class = TypeVar("Class", bound=type)


def _attribute(self: Any, name: str) -> Any:
    try:
        found = getattr(vars(self)["_real"], name)
    except AttributeError:
        raise AttributeError(f"this {type(self).__name__} runs on ONNX Runtime, and has no {name!r}") from None
    return functools.partial(real.call, found) if inspect.ismethod(found) else found


class _Forwarded:
    """Hides an attribute of Ferrule's class, and gives the real object's."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _attribute(instance, self._name)


def front(cls: Class) -> Class:
    """Forwards all that the class inherits, apart from private methods, and any name that it lacks."""
    for name, value in inspect.getmembers_static(cls):
        is_data = name in _PRIVATE_DATA or isinstance(value, property | functools.cached_property)
        if name not in vars(cls) and not name.startswith("__") and (is_data or not name.startswith("_")):
            setattr(cls, name, _Forwarded(name))
    setattr(cls, "__getattr__", _attribute)  # noqa: B010
    return cls


@functools.cache
def _combined(cls: type, front: type) -> Any:
    """For a program's subclass, its own methods come first, and `super()` then reaches the front."""
    bases = (front,) if issubclass(front, cls) else (cls, front)
    return type(cls)(cls.__name__, bases, {"__module__": cls.__module__, "__slots__": ()})


def forward(instance: Any, front: type, target: object) -> None:
    for name in [name for name in vars(instance) if isinstance(getattr(front, name, None), _Forwarded)]:
        del vars(instance)[name]  # what Ferrule's class had noted of itself
    instance._real = target
    if not isinstance(instance, front):
        instance.__class__ = _combined(type(instance), front)  # type: ignore[arg-type]
