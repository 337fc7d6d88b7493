"""The stand-in's OrtValue and IOBinding. What lies on a GPU, or is sparse, is left to the installed ONNX Runtime."""

from collections.abc import Callable
from typing import Any

import ferrule

from .._errors import Error, UnsupportedError
from . import forwarding, real


class _EitherPackages(type):
    def __instancecheck__(cls, instance: object) -> bool:
        if cls is not OrtValue:
            return super().__instancecheck__(instance)
        return isinstance(instance, ferrule.OrtValue | real.package.OrtValue)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(real.package.OrtValue, name)


def _maker(device_type: object) -> Any:
    is_on_gpu = device_type != "cpu" and real.package.get_device() != "CPU"
    return real.package.OrtValue if is_on_gpu else ferrule.OrtValue


class OrtValue(ferrule.OrtValue, metaclass=_EitherPackages):
    """`onnxruntime.OrtValue` where ONNX Runtime is installed. The values of both packages are its instances."""

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Any, device_type: str = "cpu", *rest: Any, **keywords: Any) -> Any:
        return _maker(device_type).ortvalue_from_numpy(numpy_obj, device_type, *rest, **keywords)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Any, element_type: Any, device_type: str = "cpu", *rest: Any, **keywords: Any
    ) -> Any:
        return _maker(device_type).ortvalue_from_shape_and_type(shape, element_type, device_type, *rest, **keywords)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Any:
        try:
            return ferrule.OrtValue.from_dlpack(data)
        except Error:
            return real.package.OrtValue.from_dlpack(data)


def _on_host(value: Any) -> Any:
    if real.package is not None and isinstance(value := real.from_real(value), real.package.OrtValue):
        raise UnsupportedError(f"a {value.data_type()} of ONNX Runtime's on {value.device_name()} cannot be bound")
    return value


def _or_on_onnxruntime(bind: Callable[..., None]) -> Callable[..., None]:
    """What Ferrule cannot bind moves the session, and this binding with it."""

    def method(self: "IOBinding", *arguments: Any, **keywords: Any) -> None:
        try:
            bind(self, *arguments, **keywords)
        except UnsupportedError as refusal:
            self._session._fall_back(refusal)
            self._for_onnxruntime()
            getattr(self, bind.__name__)(*arguments, **keywords)

    return method


class IOBinding(ferrule.IOBinding):
    """`onnxruntime.IOBinding` under `ferrule.install()`."""

    _session: Any
    _real: Any

    def __init__(self, session: Any) -> None:
        super().__init__(session)
        if getattr(session, "runtime", None) == "onnxruntime":
            self._for_onnxruntime()

    bind_input = _or_on_onnxruntime(ferrule.IOBinding.bind_input)
    bind_output = _or_on_onnxruntime(ferrule.IOBinding.bind_output)

    @_or_on_onnxruntime
    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        ferrule.IOBinding.bind_ortvalue_input(self, name, _on_host(ortvalue))

    @_or_on_onnxruntime
    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        ferrule.IOBinding.bind_ortvalue_output(self, name, _on_host(ortvalue))

    def _for_onnxruntime(self) -> Any:
        """Becomes a front for a binding of the real session, which gets what has been bound so far."""
        forwarding.forward(self, _Front, self._session._real.io_binding())
        for name, value in list(self._inputs.items()):
            _Front.bind_ortvalue_input(self, name, ferrule.OrtValue(value))
        for name, place in list(self._places.items()):
            if place:
                _Front.bind_ortvalue_output(self, name, place)
            else:
                self._real.bind_output(name)
        return self._real


@forwarding.front
class _Front(IOBinding):
    """ONNX Runtime keeps only the address of what is bound, so the values are kept alive here."""

    def bind_ortvalue_input(self: IOBinding, name: str, ortvalue: Any) -> None:
        self._inputs[name] = ortvalue
        self._real.bind_ortvalue_input(name, real.to_real(ortvalue))

    def bind_ortvalue_output(self: IOBinding, name: str, ortvalue: Any) -> None:
        self._places[name] = ortvalue
        self._real.bind_ortvalue_output(name, real.to_real(ortvalue))

    def _for_onnxruntime(self) -> Any:
        return self._real
