"""ONNX Runtime's exception classes, under its names. Each error of Ferrule's also derives from those that fit it."""

from types import ModuleType

__all__ = [
    "DeviceReset",
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelRequiresCompilation",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class _Status(Exception):
    """Python can give a class other bases only if its own are classes of Python's, like this one."""


class DeviceReset(_Status): ...


class EPFail(_Status): ...


class EngineError(_Status): ...


class Fail(_Status): ...


class InvalidArgument(_Status): ...


class InvalidGraph(_Status): ...


class InvalidProtobuf(_Status): ...


class ModelLoadCanceled(_Status): ...


class ModelLoaded(_Status): ...


class ModelRequiresCompilation(_Status): ...


class NoModel(_Status): ...


class NoSuchFile(_Status): ...


class NotFound(_Status): ...


class NotImplemented(_Status): ...


class RuntimeException(_Status): ...


for _name in __all__:
    globals()[_name].__module__ = "ferrule.capi.onnxruntime_pybind11_state"


def also_raise_as(real: ModuleType) -> None:
    """Derives each class from the one of its name in ONNX Runtime's extension, which then catches Ferrule's errors."""
    for name in __all__:
        if hasattr(real, name):
            globals()[name].__bases__ = (getattr(real, name),)
