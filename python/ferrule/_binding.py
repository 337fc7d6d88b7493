"""onnxruntime's OrtValue and IOBinding, over NumPy arrays. They are in the host's memory, whatever device is named."""

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from . import _native, _values
from ._compat import RunOptions
from ._errors import InvalidArgumentError, UnsupportedError
from ._values import Array

if TYPE_CHECKING:
    from ._session import InferenceSession

_ONNX_NAMES = {"float32": "float", "float64": "double"}


def _dtype(element_type: Any) -> np.dtype[Any]:
    """Takes NumPy's type, or ONNX's number for one."""
    return _values.numpy_dtype(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def _array_at(address: int, device_type: str, element_type: Any, shape: Sequence[int] | None) -> Array:
    if device_type != "cpu":
        raise UnsupportedError(
            f"an address on {device_type} cannot be bound; feed the tensor itself to `run`, and use `output_device`"
        )
    if element_type is None or shape is None or min(shape, default=0) < 0:
        raise InvalidArgumentError("binding an address needs its element type and its whole shape")
    dtype, count = _dtype(element_type), math.prod(shape)
    if count and not address:
        raise InvalidArgumentError("the address to bind is null")
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address) if count else bytearray()
    array: Array = np.frombuffer(memoryview(memory), dtype).reshape(shape)
    return array


def _overwrite(target: Array, source: Array, what: str) -> None:
    if (target.dtype, target.shape) != (source.dtype, source.shape):
        raise InvalidArgumentError(
            f"{what} is {source.dtype} {list(source.shape)}, but its place is {target.dtype} {list(target.shape)}"
        )
    np.copyto(target, source)


class OrtValue:
    """An input or an output."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0) -> Self:
        """For any device but "cpu" it is a copy, as it would be there."""
        return cls(np.asarray(numpy_obj, order="C") if device_type == "cpu" else np.array(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        return cls(np.zeros(shape, _dtype(element_type)))

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def has_value(self) -> bool:
        return self._value is not None

    def numpy(self) -> Array:
        if not isinstance(self._value, np.ndarray):
            raise InvalidArgumentError(f"the value is not a tensor, but a {type(self._value).__name__}")
        return self._value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        name = _values.dtype_name(self.numpy())
        return f"tensor({_ONNX_NAMES.get(name, name)})"

    def device_name(self) -> str:
        return "cpu"

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def update_inplace(self, data: "Array | OrtValue") -> None:
        _overwrite(self.numpy(), np.asarray(data), "the new value")

    def _to_write(self, output: str) -> _native.Value | None:
        """Its memory as the library's tensor, or None if a result must be copied there."""
        array = self.numpy()
        if not array.flags.writeable:
            raise InvalidArgumentError(f"output {output!r} is bound to an array that is read-only")
        return _values.view(array)


class IOBinding:
    """Inputs and outputs that are kept from one `run_with_iobinding` to the next.

    A run writes straight into an output's memory. An attention cache that is bound as both past and present gains only
    its new positions. Any other output may lie over an input too, at the cost of a copy.
    """

    def __init__(self, session: "InferenceSession") -> None:
        self._inputs: dict[str, Any] = {}
        self._places: dict[str, OrtValue | None] = {}  # None asks for a new array at each run
        self._outputs: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue._value

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self._inputs[name] = _array_at(buffer_ptr, device_type, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        given = buffer_ptr is not None
        self._places[name] = OrtValue(_array_at(buffer_ptr or 0, device_type, element_type, shape)) if given else None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._places[name] = ortvalue

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._places.clear()
        self._outputs = []

    def synchronize_inputs(self) -> None:
        """Not needed: a run is over when it returns."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[OrtValue]:
        """The last run's, in the order in which they were bound."""
        return list(self._outputs)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [each.numpy().copy() if each.is_tensor() else each._value for each in self._outputs]

    def _run(self, session: "InferenceSession", run_options: RunOptions | None) -> None:
        if not self._places:
            raise InvalidArgumentError("no output is bound")
        run = session._prepare_run(list(self._places), self._inputs)
        for name, place in self._places.items():
            if place and (tensor := place._to_write(name)):
                run.write_into(name, tensor)
        run.complete(run_options)
        outputs = []
        for name, place in self._places.items():
            if place and name not in run.places:
                _overwrite(place.numpy(), np.asarray(run.request.output(name)), f"output {name!r}")
            outputs.append(place or OrtValue(run.request.output(name)))
        self._outputs = outputs
