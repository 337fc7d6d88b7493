"""The submodules of `onnxruntime.capi` that programs import from.

Their imports are absolute, so that they give the same classes when they are loaded again under that name.
"""

from ferrule.capi import _pybind_state as _pybind_state
from ferrule.capi import onnxruntime_inference_collection as onnxruntime_inference_collection
from ferrule.capi import onnxruntime_pybind11_state as onnxruntime_pybind11_state
