"""DLPack in the host's memory. NumPy does the work, and a type that it lacks passes as unsigned integers."""

from typing import Any

import numpy as np

from .. import _native, _values
from .._errors import UnsupportedError, misuse
from .._values import Array

CPU_DEVICE = (1, 0)
_BFLOAT16, _UINT8, _UINT16 = 16, 2, 4


def export(array: Array, code: int, **keywords: Any) -> Any:
    """`code` is the element type. The keywords are those of `__dlpack__`."""
    if not array.flags.writeable and not keywords.get("max_version"):
        array = array.copy()  # DLPack 0 cannot say that memory is read-only
    is_numpys = _values.is_numpys_own(code)
    try:
        capsule = (array if is_numpys else array.view(f"u{array.itemsize}")).__dlpack__(**keywords)
        if not is_numpys:
            _native.retype_dlpack(capsule, code)
    except (BufferError, TypeError) as error:  # a borrower takes a TypeError as the sign to try fewer keywords
        raise misuse(
            f"the tensor cannot be lent through DLPack: {error}", RuntimeError, BufferError, TypeError
        ) from error
    return capsule


class _Capsule:
    """A capsule, as numpy.from_dlpack takes one."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **keywords: Any) -> Any:
        return self._capsule


class _Writable:
    """The memory of an array that NumPy made read-only just because DLPack 0 does not say whether it is."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def borrow(data: Any) -> tuple[Array, int]:
    """An array over the memory of a tensor or a capsule, and its element type."""
    if hasattr(data, "__dlpack_device__") and data.__dlpack_device__()[0] != CPU_DEVICE[0]:
        raise UnsupportedError("an OrtValue is in the host's memory; feed a GPU's tensor itself to `run`")
    capsule = data.__dlpack__() if hasattr(data, "__dlpack__") else data
    try:
        code = _native.retype_dlpack(capsule)
        if not _values.is_numpys_own(code):
            _native.retype_dlpack(capsule, _UINT16 if code == _BFLOAT16 else _UINT8)
        array = np.from_dlpack(_Capsule(capsule))
    except (BufferError, RuntimeError) as error:
        raise misuse(
            f"{type(data).__name__} cannot be read through DLPack: {error}", TypeError, RuntimeError
        ) from error
    if not array.flags.c_contiguous:
        raise misuse("a tensor that is lent through DLPack must be contiguous")
    return (np.asarray(_Writable(array)) if array.size else array), code
