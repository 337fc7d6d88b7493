"""Tensors in a device's memory: Ferrule's own, and those that other libraries lend through DLPack."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, final

import numpy as np

from . import _native, _values
from ._errors import InvalidArgumentError

OutputDevice = str | Mapping[str, str] | None

_CPU, _CUDA, _CUDA_PINNED, _OPENCL, _CUDA_MANAGED = 1, 2, 3, 4, 13  # DLPack's kinds of device
_KINDS = {"cuda": _CUDA, "opencl": _OPENCL}
_LEGACY_DEFAULT_STREAM = 1


@final
class DeviceTensor:
    """A tensor in a GPU's memory. Any session takes it as an input, and `torch.from_dlpack` shares its memory."""

    __slots__ = ("_is_lent", "_value")

    def __init__(self, value: _native.Value) -> None:
        self._value = value
        self._is_lent = False

    def _for_reading(self) -> _native.Value:
        """The library waits for CUDA's default stream before it reads a lent tensor. PyTorch may be writing on another,
        which the default stream is made to wait for, as it is when PyTorch lends a tensor of its own."""
        torch = sys.modules.get("torch")
        if self._is_lent and torch and self.device.startswith("cuda:") and torch.cuda.is_initialized():
            torch.cuda.default_stream(self.device).wait_stream(torch.cuda.current_stream(self.device))
        return self._value

    @property
    def device(self) -> str:
        return _native.describe_tensor(self._value)[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return _values.numpy_dtype(_native.describe_tensor(self._value)[1])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(_native.describe_tensor(self._value)[2])

    def numpy(self) -> _values.Array:
        """A copy on the host."""
        array: _values.Array = _native.copy_tensor(self._for_reading())
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> _values.Array:
        if copy is False:
            raise ValueError(f"a tensor on {self.device} cannot be an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        backend, _, ordinal = self.device.partition(":")
        return _KINDS[backend], int(ordinal)

    def __dlpack__(
        self,
        *,
        stream: Any = None,  # it need not wait, since Ferrule has finished writing the tensor
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        own = self.__dlpack_device__()
        if dl_device == (_CPU, 0) and copy is not False:
            return self.numpy().__dlpack__()
        if copy or dl_device not in (None, own):
            raise BufferError(f"a tensor on {self.device} is lent as it is, or as a copy on the host")
        self._is_lent = True
        return _native.to_dlpack(self._value, own, max_version is not None and max_version[0] >= 1)

    def __repr__(self) -> str:
        return f"DeviceTensor({self.dtype.name}, shape={self.shape}, device={self.device!r})"


def borrow(session: _native.Session, tensor: Any) -> _native.Value | None:
    """A Value over the tensor's device memory, or None if it is not in any."""
    if isinstance(tensor, DeviceTensor):
        return tensor._for_reading()
    if isinstance(tensor, np.ndarray) or not hasattr(tensor, "__dlpack_device__"):
        return None
    try:
        kind, ordinal = tensor.__dlpack_device__()
        if kind in (_CPU, _CUDA_PINNED):
            return None
        if kind not in (_CUDA, _CUDA_MANAGED):
            raise BufferError(f"it is on a device of kind {int(kind)}, and only CUDA's memory can be shared")
        return _native.from_dlpack(session, f"cuda:{ordinal}", _export(tensor, ordinal))
    except (BufferError, ValueError) as error:
        if isinstance(error, InvalidArgumentError):
            raise
        raise InvalidArgumentError(f"the {type(tensor).__name__} cannot be read through DLPack: {error}") from error


def _export(tensor: Any, ordinal: int) -> Any:
    torch = sys.modules.get("torch")  # which exports only from its current device
    with torch.cuda.device(ordinal) if torch and isinstance(tensor, torch.Tensor) else contextlib.nullcontext():
        try:
            return tensor.__dlpack__(stream=_LEGACY_DEFAULT_STREAM, max_version=(1, 0))
        except TypeError:  # older than DLPack 1.0
            return tensor.__dlpack__(stream=_LEGACY_DEFAULT_STREAM)


def place_outputs(request: _native.Request, names: Sequence[str], devices: OutputDevice) -> None:
    if devices is None:
        return
    if not isinstance(devices, str | Mapping):
        raise InvalidArgumentError(f"output_device is a device's name, or a dict of them by output, not {devices!r}")
    for name, device in (dict.fromkeys(names, devices) if isinstance(devices, str) else devices).items():
        request.set_output_device(name, device)
