"""OrtValue, over NumPy arrays. It is in the host's memory, whatever device is named."""

import ctypes
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from .. import _native, _values
from .._errors import InvalidArgumentError, UnsupportedError, misuse
from .._values import Array, narrow_bits
from . import dlpack
from .memory import get_ort_device_type

_ONNX_NAMES = {"float32": "float", "float64": "double", "float8_e8m0fnu": "float8e8m0", "float4_e2m1fn": "float4e2m1"}
_BFLOAT16 = 16


def _code_of(element_type: Any) -> int:
    """Takes NumPy's type, or ONNX's number for one."""
    code = element_type if isinstance(element_type, int) else _values.code_of(np.dtype(element_type))
    if code == _values.STRING or not _native.dtype_name(code):
        raise misuse(f"{element_type!r} is not one of ONNX's types of numbers")
    return code


@functools.cache
def _storage_of(code: int) -> np.dtype[Any]:
    """NumPy's own type, or else unsigned integers of the same size."""
    return _values.numpy_dtype(code) if _values.is_numpys_own(code) else np.dtype("u2" if code == _BFLOAT16 else "u1")


def _type_name(code: int) -> str:
    name = _native.dtype_name(code) or "undefined"
    return _ONNX_NAMES.get(name, name.replace("_", ""))


class OrtValue:
    """An input or an output."""

    _theirs: Any = None
    _value: Any  # an array, a list, a dict or None
    _code: int

    def __init__(self, value: Any, code: int = 0) -> None:
        """With a `code`, `value` has the bytes of a tensor of that type as ONNX Runtime lays them out, and its shape.

        So a type that NumPy lacks needs no ml_dtypes until its numbers are looked at.
        """
        self._value, self._code = (value._value, value._code) if isinstance(value, OrtValue) else (value, code)
        if _values.is_numpys_own(code):
            self._code = 0  # the array's own type says it

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """For any device but "cpu" it is a copy, as it would be there."""
        is_on_host = not isinstance(device_type, str) or not get_ort_device_type(device_type)
        return cls(np.asarray(numpy_obj, order="C") if is_on_host else np.array(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> Self:
        """Reads the array's memory as elements of ONNX's type. Those narrower than a byte are packed at its start."""
        code = _code_of(onnx_element_type)
        storage = _storage_of(code)
        if not isinstance(data, np.ndarray) or data.itemsize != storage.itemsize or data.dtype.hasobject:
            raise misuse(f"a tensor of {_type_name(code)} needs an array whose elements have {storage.itemsize} bytes")
        return cls(np.asarray(data, order="C").view(storage), code)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: object = None,
    ) -> Self:
        code = _code_of(element_type)
        return cls(np.zeros(shape, _storage_of(code)), code)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """Shares the memory of a contiguous tensor, or of a DLPack capsule."""
        return cls(*dlpack.borrow(data))

    @classmethod
    def _at(cls, address: int, device_type: str, element_type: Any, shape: Sequence[int] | None) -> Self:
        if get_ort_device_type(device_type):
            raise UnsupportedError(
                f"an address on {device_type} cannot be bound; feed the tensor itself to `run`, and use `output_device`"
            )
        if element_type is None or shape is None or min(shape, default=0) < 0:
            raise misuse("binding an address needs its element type and its whole shape")
        code, count = _code_of(element_type), math.prod(shape)
        if narrow_bits(code):
            raise UnsupportedError(f"an address of {_type_name(code)} cannot be bound; bind an OrtValue")
        if count and not address:
            raise misuse("the address to bind is null")
        storage = _storage_of(code)
        memory: Any = (ctypes.c_char * (count * storage.itemsize)).from_address(address) if count else bytearray()
        return cls(np.ndarray(shape, storage, memory), code)

    # ---- What it is ----

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and all(isinstance(item, np.ndarray) for item in self._value[:1])

    def is_sparse_tensor(self) -> bool:
        return False

    def element_type(self) -> int:
        """ONNX's number for the type of the tensor's elements, or of those of the sequence's tensors."""
        array = self._value[0] if isinstance(self._value, list) and self._value else self._value
        if not isinstance(array, np.ndarray):
            raise misuse(f"the value is not a tensor, but a {type(self._value).__name__}")
        return self._code or _values.code_of(array.dtype)

    def data_type(self) -> str:
        if isinstance(self._value, list) and self._value:
            return f"seq({OrtValue(self._value[0]).data_type()})"
        if isinstance(self._value, Mapping) and self._value:
            key, value = next(iter(self._value.items()))
            names = {str: "string", int: "int64", float: "float"}
            return f"map({names[type(key)]},tensor({names[type(value)]}))"
        return f"tensor({_type_name(self.element_type())})"

    def shape(self) -> list[int]:
        return list(self._array().shape)

    def device_name(self) -> str:
        return "cpu"

    def tensor_size_in_bytes(self) -> int:
        bits = narrow_bits(self.element_type())
        return -(-self._array().size * bits // 8) if bits else self._array().nbytes

    # ---- Its elements ----

    def _array(self) -> Array:
        if not isinstance(self._value, np.ndarray):
            raise misuse(f"the value is not a tensor, but a {type(self._value).__name__}")
        return self._value

    def _unpacked(self) -> Array:
        """Its memory, or a copy with a byte for each element if they are packed."""
        array = self._array()
        if not (bits := narrow_bits(self._code)):
            return array
        stream = np.unpackbits(array.reshape(-1), count=array.size * bits, bitorder="little")
        return np.packbits(stream.reshape(-1, bits), axis=1, bitorder="little").reshape(array.shape)

    def numpy(self) -> Array:
        """Its own memory, unless that is packed. A type that NumPy lacks is that of ml_dtypes."""
        return self._unpacked().view(_values.numpy_dtype(self._code)) if self._code else self._array()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def data_ptr(self) -> int:
        if not self._code and narrow_bits(self.element_type()):
            raise UnsupportedError(f"this {self.data_type()} is not packed as ONNX Runtime's would be; use numpy()")
        return self._array().ctypes.data

    def update_inplace(self, data: "Array | OrtValue") -> None:
        """Takes as many elements as it has. For a type that NumPy lacks, they may be their bits as integers."""
        target = self._array()
        if type(data) is np.ndarray and data.dtype == target.dtype and data.shape == target.shape:
            target[...] = data
            return
        if not isinstance(data, np.ndarray | OrtValue):
            raise misuse(f"the new value is an array or an OrtValue, not {type(data).__name__}", TypeError)
        given = OrtValue(data)
        source = given._array()
        is_bits = self._code and isinstance(data, np.ndarray) and source.dtype.kind in "iu"
        fits = source.itemsize == target.itemsize if is_bits else given.element_type() == self.element_type()
        if source.size != target.size or not fits:
            raise misuse(
                f"the new value is {given.data_type()} {given.shape()}, "
                f"but its place is {self.data_type()} {self.shape()}"
            )
        if is_bits or (self._code and given._code):
            target[...] = source.reshape(target.shape).view(target.dtype)
        else:
            self._store(given.numpy())

    def _store(self, result: Array) -> None:
        """Copies in an array with as many elements, of the type that `numpy` gives."""
        target = self._array()
        if bits := narrow_bits(self._code):
            stream = np.unpackbits(result.reshape(-1, 1).view(np.uint8), axis=1, count=bits, bitorder="little")
            packed = np.packbits(stream, bitorder="little")
            target.reshape(-1)[: packed.size] = packed
        else:
            np.copyto(self.numpy(), result.reshape(target.shape))

    def __dlpack__(self, *, stream: Any = None, **keywords: Any) -> Any:
        return dlpack.export(self._array(), self.element_type(), **keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU_DEVICE

    # ---- For sessions ----

    def _fed(self) -> Any:
        """What a feed takes in its place."""
        return self._tensor() if self._code else self._value

    def _tensor(self) -> _native.Value:
        if not self._code:
            return _values.to_value(self._array(), "", _values.UNDEFINED)
        tensor = _native.make_tensor(self._unpacked(), self._code)
        if tensor is None:
            raise InvalidArgumentError(f"the memory of a {self.data_type()} is not aligned to its elements")
        return tensor

    def _to_write(self, output: str) -> _native.Value | None:
        """Its memory as the library's tensor, or None if a result must be copied there."""
        array = self._array()
        if not array.flags.writeable:
            raise misuse(f"output {output!r} is bound to an array that is read-only")
        if self._code:
            return None if narrow_bits(self._code) else _native.make_tensor(array, self._code)
        return _values.view(array)

    def _for_onnxruntime(self, real: Any) -> Any:
        """The same memory as the class of `real`, which is the onnxruntime package.

        It is kept, since ONNX Runtime's add_initializer holds only a pointer to it.
        """
        if self._theirs is None:
            self._theirs = self._new_for_onnxruntime(real)
        return self._theirs

    def _new_for_onnxruntime(self, real: Any) -> Any:
        code = self.element_type()
        if _values.is_numpys_own(code) or code == _values.STRING:
            return real.OrtValue.ortvalue_from_numpy(self._array())
        if narrow_bits(code) and not self._code:
            raise UnsupportedError(f"this {self.data_type()} is not packed as ONNX Runtime's would be")
        return real.OrtValue.ortvalue_from_numpy_with_onnx_type(self._array(), code)

    # One class stands for both of ONNX Runtime's: the public one, and that of its extension, which it wraps.

    def _get_c_value(self) -> Self:
        return self

    _ortvalue = property(_get_c_value)
    to_dlpack = __dlpack__


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise misuse(f"there are {len(src)} tensors to copy, but {len(dst)} places for them")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


class OrtValueVector:
    """The list that `run_with_ortvaluevector` takes and fills."""

    def __init__(self, values: Sequence[OrtValue] = ()) -> None:
        self._values = list(values)

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[OrtValue]:
        return iter(self._values)

    def __getitem__(self, index: int) -> OrtValue:
        return self._values[index]

    def push_back(self, value: Any) -> None:
        """Takes an OrtValue or a DLPack capsule."""
        self._values.append(value if isinstance(value, OrtValue) else OrtValue.from_dlpack(value))

    def push_back_batch(
        self,
        tensors: Sequence[object],
        data_ptrs: Sequence[int],
        element_types: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        devices: Sequence[Any],
    ) -> None:
        """The caller keeps the tensors alive."""
        for address, element_type, shape, device in zip(data_ptrs, element_types, shapes, devices, strict=True):
            self._values.append(OrtValue._at(address, "gpu" if device.device_type() else "cpu", element_type, shape))

    def reserve(self, count: int) -> None:
        """Not needed: a list manages its own room."""

    def shrink_to_fit(self) -> None:
        """Not needed: a list manages its own room."""

    def element_type_at(self, index: int) -> int:
        return self[index].element_type()

    def dlpack_at(self, index: int) -> Any:
        return self[index].__dlpack__()

    def to_dlpacks(self, to_tensor: Any) -> list[Any]:
        """`to_tensor`, unless it is None, makes a tensor of each capsule."""
        capsules = [value.__dlpack__() for value in self]
        return capsules if to_tensor is None else list(map(to_tensor, capsules))
