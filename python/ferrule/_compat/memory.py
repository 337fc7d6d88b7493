"""ONNX Runtime's descriptions of devices' memory and of allocators. They describe, and allocate nothing."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Self

from .._errors import misuse
from .enums import OrtAllocatorType, OrtDeviceMemoryType, OrtDeviceVendorId, OrtMemoryInfoDeviceType, OrtMemType

# For each name of a device, the number of its type and the vendor that the name implies.
_DEVICES = {
    "cpu": (0, OrtDeviceVendorId.NONE),
    "cuda": (1, OrtDeviceVendorId.NVIDIA),
    "gpu": (1, OrtDeviceVendorId.NONE),
    "webgpu": (1, OrtDeviceVendorId.NONE),
    "fpga": (2, OrtDeviceVendorId.NONE),
    "cann": (3, OrtDeviceVendorId.HUAWEI),
    "npu": (3, OrtDeviceVendorId.NONE),
    "dml": (1, OrtDeviceVendorId.MICROSOFT),
}


def get_ort_device_type(device_type: str) -> int:
    if device_type not in _DEVICES:
        raise misuse(f"there is no type of device called {device_type!r}; there are {', '.join(_DEVICES)}")
    return _DEVICES[device_type][0]


def _type_of(name: str) -> Callable[[], int]:
    """A static method that gives the number of the device's type."""
    return staticmethod(lambda: get_ort_device_type(name))


class OrtDevice:
    """It stands for both of ONNX Runtime's classes of this name: the public one, and that of its extension."""

    def __init__(self, device_type: int, memory_type: int, *vendor_and_id: int) -> None:
        *vendor, self._id = vendor_and_id
        self._type, self._memory, self._vendor = device_type, memory_type, vendor[0] if vendor else 0

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> Self:
        device_type = get_ort_device_type(ort_device_name)
        return cls(device_type, 0, int(_DEVICES[ort_device_name][1] if vendor_id < 0 else vendor_id), device_id)

    def _get_c_device(self) -> Self:
        return self

    def device_id(self) -> int:
        return self._id

    def device_type(self) -> int:
        return self._type

    def vendor_id(self) -> int:
        return self._vendor

    def mem_type(self) -> int:
        return self._memory

    device_vendor_id, device_mem_type = vendor_id, mem_type

    @staticmethod
    def default_memory() -> int:
        return 0

    cpu, cuda, gpu, webgpu = map(_type_of, ("cpu", "cuda", "gpu", "webgpu"))
    fpga, cann, npu, dml = map(_type_of, ("fpga", "cann", "npu", "dml"))


@dataclasses.dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0

    @classmethod
    def create_v2(
        cls,
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> Self:
        mem_type = OrtMemType.CPU if device_mem_type == OrtDeviceMemoryType.HOST_ACCESSIBLE else OrtMemType.DEFAULT
        return cls(name, allocator_type, device_id, mem_type, device_mem_type, vendor_id)


HOST_MEMORY = OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)


class OrtArenaCfg:
    """Takes the first four fields in order, or a dict of any of them."""

    max_mem: int = 0
    arena_extend_strategy: int = -1
    initial_chunk_size_bytes: int = -1
    max_dead_bytes_per_chunk: int = -1
    initial_growth_chunk_size_bytes: int = -1
    max_power_of_two_extend_bytes: int = -1

    def __init__(self, first: int | Mapping[str, int], *rest: int) -> None:
        fields = OrtArenaCfg.__annotations__
        given = first if isinstance(first, Mapping) else dict(zip(fields, (first, *rest), strict=False))
        if unknown := given.keys() - fields.keys():
            raise misuse(f"an arena has no setting {min(unknown)!r}")
        vars(self).update(given)
