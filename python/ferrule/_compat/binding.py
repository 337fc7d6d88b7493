"""IOBinding: inputs and outputs that are kept from one run to the next."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .. import _native
from .._errors import Error, misuse
from .._values import Array
from .memory import get_ort_device_type
from .ort_value import OrtValue, OrtValueVector
from .run_options import RunOptions

if TYPE_CHECKING:
    from .session import CompatibleSession


def _device_name(device: Any) -> str:
    return "gpu" if device.device_type() else "cpu"


class IOBinding:
    """Inputs and outputs that are kept from one `run_with_iobinding` to the next.

    A run writes straight into an output's memory. An attention cache that is bound as both past and present gains only
    its new positions. Any other output may lie over an input too, at the cost of a copy.
    """

    def __init__(self, session: "CompatibleSession") -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._places: dict[str, OrtValue | None] = {}  # None asks for a new array at each run
        self._tensors: dict[str, _native.Value | None] = {}  # the places that a run can write into
        self._results: dict[str, Any] = {}  # of the last run, for the outputs that have no place

    def _bind_input(self, name: str, value: Any) -> None:
        if name not in self._session._input_types:
            raise misuse(f"the model has no input {name!r}; its inputs are {list(self._session._input_types)}")
        self._inputs[name] = value

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._bind_input(name, arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_input(name, ortvalue if ortvalue._code else ortvalue._value)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_ortvalue_input(name, OrtValue._at(buffer_ptr, device_type, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is not None:
            self.bind_ortvalue_output(name, OrtValue._at(buffer_ptr, device_type, element_type, shape))
            return
        get_ort_device_type(device_type)
        self._places[name] = self._tensors[name] = self._results[name] = None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        if ortvalue.is_tensor():
            self._tensors[name], self._places[name] = ortvalue._to_write(name), ortvalue
        else:
            self.bind_output(name)

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._places.clear()
        self._tensors.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Not needed: a run is over when it returns."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[OrtValue]:
        """The last run's, in the order in which they were bound. Until then, one that has no place has no value."""
        return [place or OrtValue(self._results[name]) for name, place in self._places.items()]

    def get_outputs_as_ortvaluevector(self) -> OrtValueVector:
        return OrtValueVector(self.get_outputs())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [each.numpy().copy() if each.is_tensor() else each._value for each in self.get_outputs()]

    @property
    def _iobinding(self) -> "SessionIOBinding":
        return SessionIOBinding._of(self)

    def _run(self, session: "CompatibleSession", run_options: RunOptions | None) -> None:
        if not self._places:
            raise misuse("no output is bound")
        try:
            results = session._run_into(list(self._tensors), self._inputs, run_options, tuple(self._tensors.values()))
        except Error as error:
            raise error._also(RuntimeError) from error.__cause__  # which is all that ONNX Runtime raises here
        for index, (name, place) in enumerate(self._places.items()):
            if not place:
                self._results[name] = results[index]
            elif results[index] is not None:
                _copy_into(place, np.asarray(results[index]), name)


def _copy_into(place: OrtValue, result: Array, name: str) -> None:
    target = place.numpy()
    if (target.dtype, target.shape) != (result.dtype, result.shape):
        raise misuse(
            f"output {name!r} is {result.dtype} {list(result.shape)}, "
            f"but its place is {target.dtype} {list(target.shape)}"
        )
    place._store(result)


class SessionIOBinding:
    """The binding of ONNX Runtime's extension, which takes an OrtDevice in place of a device's name and number."""

    def __init__(self, session: "CompatibleSession") -> None:
        self._binding = IOBinding(session)

    @classmethod
    def _of(cls, binding: IOBinding) -> Self:
        wrapper = cls.__new__(cls)
        wrapper._binding = binding
        return wrapper

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_binding"), name)

    def bind_input(self, name: str, array_or_device: Any, *type_shape_and_address: Any) -> None:
        if type_shape_and_address:
            self._binding.bind_input(name, _device_name(array_or_device), 0, *type_shape_and_address)
        else:
            self._binding.bind_cpu_input(name, array_or_device)

    def bind_output(self, name: str, device: Any, *type_shape_and_address: Any) -> None:
        self._binding.bind_output(name, _device_name(device), 0, *type_shape_and_address)

    def get_outputs(self) -> OrtValueVector:
        return self._binding.get_outputs_as_ortvaluevector()
