"""ONNX Runtime has this as another name for its extension module."""

from ferrule.capi.onnxruntime_pybind11_state import *  # noqa: F403
