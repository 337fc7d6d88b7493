"""Ferrule as a plug-in execution provider for ONNX Runtime 1.23 and later.

>>> onnxruntime.register_execution_provider_library("ferrule", ferrule.ort.get_library_path())
>>> devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == ferrule.ort.get_ep_name()]
>>> options = onnxruntime.SessionOptions()
>>> options.add_provider_for_devices(devices, {})
>>> session = onnxruntime.InferenceSession("model.onnx", options)
"""

from pathlib import Path

__all__ = ["get_ep_name", "get_ep_names", "get_library_path"]


def get_library_path() -> str:
    """The plug-in's shared library, for `onnxruntime.register_execution_provider_library`."""
    return str(Path(__file__).absolute().parent / "lib" / "libferrule_ort.so")


def get_ep_name() -> str:
    """The `ep_name` of the plug-in's device among `onnxruntime.get_ep_devices()`."""
    return "FerruleExecutionProvider"


def get_ep_names() -> list[str]:
    """The names of all the providers in the library."""
    return [get_ep_name()]
