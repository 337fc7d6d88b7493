"""Noticing that weights have changed, in a few microseconds for each hundred of them."""

import ctypes
from collections.abc import Sequence

import torch

_SAMPLE_BYTES = 32
_MOST_COMPARED_BYTES = 16 << 10


def _is_unversioned_buffer(tensor: torch.Tensor) -> bool:
    return tensor.is_inference() and not isinstance(tensor, torch.nn.Parameter)


def can_watch(tensor: torch.Tensor) -> bool:
    """A buffer made in inference mode, such as a cache, has no version and may be written anywhere."""
    return not _is_unversioned_buffer(tensor) or tensor.nbytes <= _MOST_COMPARED_BYTES


class Snapshot:
    """Each tensor's address, version and a sample of its bytes. It keeps no tensor alive.

    The sample is for writes that leave the version alone: those through `.data` or NumPy, to tensors made in inference
    mode, and to a batch norm's statistics.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._versioned = [index for index, tensor in enumerate(tensors) if not tensor.is_inference()]
        self._addresses = list(map(torch.Tensor.data_ptr, tensors))
        self._versions = [tensors[index]._version for index in self._versioned]
        self._windows = [_windows(tensor) for tensor in tensors]
        self._all_windows = [window for windows in self._windows for window in windows]
        self._samples = [b"".join(windows) for windows in self._windows]
        self._all_samples = b"".join(self._samples)

    def changed(self, tensors: Sequence[torch.Tensor]) -> set[int]:
        """The positions of those that differ now. A window is read only if its tensor is still at that address."""
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        versions = [tensors[index]._version for index in self._versioned]
        same_facts = addresses == self._addresses and versions == self._versions
        if same_facts and b"".join(self._all_windows) == self._all_samples:
            return set()
        written = {
            index for index, now, then in zip(self._versioned, versions, self._versions, strict=True) if now != then
        }
        return written | {
            index
            for index, address in enumerate(addresses)
            if address != self._addresses[index] or b"".join(self._windows[index]) != self._samples[index]
        }


def _windows(tensor: torch.Tensor) -> list[memoryview]:
    """Views of the start, the middle and the end of the tensor's memory, or of all of a small unversioned buffer."""
    if not tensor.numel():
        return []
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    extent = (last + 1) * tensor.element_size()
    size = extent if _is_unversioned_buffer(tensor) and can_watch(tensor) else min(extent, _SAMPLE_BYTES)
    starts = sorted({0, (extent - size) // 2, extent - size})
    return [memoryview((ctypes.c_char * size).from_address(tensor.data_ptr() + start)) for start in starts]
