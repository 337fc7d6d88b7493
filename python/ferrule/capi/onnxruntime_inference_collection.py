"""The classes that ONNX Runtime writes in Python."""

from ferrule._compat import IOBinding, OrtDevice, OrtDeviceVendorId, OrtValue, copy_tensors
from ferrule._compat.memory import get_ort_device_type
from ferrule._compat.session import CompatibleSession as Session
from ferrule._session import InferenceSession
from ferrule.capi import _pybind_state as C

__all__ = [
    "C",
    "IOBinding",
    "InferenceSession",
    "OrtDevice",
    "OrtDeviceVendorId",
    "OrtValue",
    "Session",
    "copy_tensors",
    "get_ort_device_type",
]
