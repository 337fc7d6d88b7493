"""The submodules of `onnxruntime` besides `capi`, where ONNX Runtime is not installed.

Packages such as optimum import its tools at the top of modules that only run models. So every name of a tool can be
imported, and says what is missing when it is called. The little that running a model takes from them does work.
"""

import abc
import enum
import importlib
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from .._errors import UnavailableError
from .real import numpy_type

_TOOLS = ("datasets", "quantization", "tools", "transformers")


def _refuse(name: str, reason: str = "it is one of that package's tools") -> NoReturn:
    raise UnavailableError(f"{name} needs `pip install onnxruntime`, which works beside Ferrule: {reason}")


class _Absent(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}")
        return _Tool(f"{cls.__name__}.{name}")


def absent_class(name: str, *reason: str) -> type:
    """Serves in annotations and in `isinstance`, and cannot be called."""
    return _Absent(name, (), {"__module__": "onnxruntime", "__init__": lambda *_, **__: _refuse(name, *reason)})


class _Tool(ModuleType):
    """A submodule or a function, since a name does not tell which. A name with a capital is a class."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        if name in _WORKING:
            return _WORKING[name]
        return vars(self).setdefault(
            name, absent_class(name) if name[0].isupper() else _Tool(f"{self.__name__}.{name}")
        )

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _refuse(self.__name__)


class CalibrationDataReader(abc.ABC):
    @abc.abstractmethod
    def get_next(self) -> dict[str, Any] | None:
        """The next feed, or None after the last."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.get_next, None)


class TypeHelper:
    """Converts names of types, such as "tensor(float)"."""

    @staticmethod
    def _type_of(ports: list[Any], name: str) -> str:
        types = {port.name: port.type for port in ports}
        if name not in types:
            raise ValueError(f"there is no {name!r} among {', '.join(types)}")
        return str(types[name])

    @staticmethod
    def get_input_type(ort_session: Any, name: str) -> str:
        return TypeHelper._type_of(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: Any, name: str) -> str:
        return TypeHelper._type_of(ort_session.get_outputs(), name)

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        if (found := numpy_type(ort_type)) is None:
            raise ValueError(f"NumPy has no type for {ort_type}")
        return found

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        torch = importlib.import_module("torch")
        name = ort_type.removeprefix("tensor(").removesuffix(")").replace("float8", "float8_")
        if not isinstance(found := getattr(torch, name, None), torch.dtype):
            raise ValueError(f"PyTorch has no type for {ort_type}")
        return found

    @staticmethod
    def get_io_numpy_type_map(ort_session: Any) -> dict[str, type]:
        ports = [*ort_session.get_inputs(), *ort_session.get_outputs()]
        return {port.name: TypeHelper.ort_type_to_numpy_type(port.type) for port in ports}


# Packages use these as default arguments, and keep their names in configuration files.
_ENUMS = {
    "CalibrationMethod": "MinMax Entropy Percentile Distribution",
    "QuantFormat": "QOperator QDQ",
    "QuantType": "QInt8 QUInt8 QFLOAT8E4M3FN QInt16 QUInt16 QInt4 QUInt4",
    "QuantizationMode": "IntegerOps QLinearOps",
}
_WORKING: dict[str, Any] = {
    **{name: enum.Enum(name, members, start=0, module="onnxruntime.quantization") for name, members in _ENUMS.items()},
    # The operators that can be quantised: none.
    **{name: {} for name in ("IntegerOpsRegistry", "QDQRegistry", "QLinearOpsRegistry")},
    "CalibrationDataReader": CalibrationDataReader,
    "TypeHelper": TypeHelper,
}


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        if top != "onnxruntime" or (rest != "backend" and rest.partition(".")[0] not in _TOOLS):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return None if spec.name == "onnxruntime.backend" else _Tool(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if not isinstance(module, _Tool):
            backend = importlib.import_module("ferrule.backend")
            vars(module).update({name: getattr(backend, name) for name in backend.__all__})


def add_finder() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.append(_Finder())
