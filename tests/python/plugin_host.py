"""Stock ONNX Runtime with Ferrule's plug-in."""

import ctypes
import functools

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper
from support import missing

import ferrule

NAME = ferrule.ort.get_ep_name()


@functools.cache
def plugin_devices():
    try:
        onnxruntime.register_execution_provider_library("ferrule", ferrule.ort.get_library_path())
    except ferrule.UnavailableError as error:
        missing(str(error))
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME]


def host_settings(optimise=False, entries=None):
    """The host changes nothing unless told to `optimise`."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 4
    if not optimise:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for entry in ({"session.record_ep_graph_assignment_info": "1"} | (entries or {})).items():
        settings.add_session_config_entry(*entry)
    return settings


def open_alone(model, settings=None):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, settings or host_settings(), ["CPUExecutionProvider"])


def open_hosted(model, optimise=False, entries=None, settings=None, **options):
    """An error in the plug-in does not make the host fall back."""
    settings = settings or host_settings(optimise, entries)
    options = {"threads": 1, "compile_mode": "strict"} | options
    given = {name: str(value) for name, value in options.items() if value is not None}
    settings.add_provider_for_devices(plugin_devices(), given)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, settings, enable_fallback=False)


def groups(session):
    """The sorted operators of each group that Ferrule took, by the host's own account."""
    parts = session.get_provider_graph_assignment_info()
    return sorted(sorted(node.op_type for node in part.get_nodes()) for part in parts if part.ep_name == NAME)


def _is_unusual(value):
    """Whether it has elements that NumPy itself lacks, and which the host therefore takes only as bytes."""
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes"


def _to_host(array):
    stored = numpy_helper.from_array(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), stored.data_type)
    assert value.tensor_size_in_bytes() == len(stored.raw_data)
    ctypes.memmove(value.data_ptr(), stored.raw_data, len(stored.raw_data))
    return value


def _from_host(value):
    element = TensorProto.DataType.Value(value.data_type().removeprefix("tensor(").removesuffix(")").upper())
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(TensorProto(data_type=element, dims=value.shape(), raw_data=raw))


def run_any_type(session, feed):
    """As `session.run`, but also for bfloat16, float8 and elements of under a byte."""
    usual = ("float)", "double", "float16", "int8", "int16", "int32", "int64", "bool", "string")
    if all(any(name in port.type for name in usual) and "bfloat" not in port.type for port in session.get_outputs()):
        return session.run(None, {name: _to_host(each) if _is_unusual(each) else each for name, each in feed.items()})
    values = session.run_with_ort_values(None, {name: _to_host(each) for name, each in feed.items()})
    return [_from_host(value) for value in values]
