"""Stock ONNX Runtime with Ferrule's plug-in."""

import functools

import onnx
import onnxruntime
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


def open_hosted(model, optimise=False, entries=None, **options):
    """The host changes nothing unless told to `optimise`, and an error in the plug-in does not make it fall back."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    if not optimise:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for entry in ({"session.record_ep_graph_assignment_info": "1"} | (entries or {})).items():
        settings.add_session_config_entry(*entry)
    options = {"threads": 1, "compile_mode": "strict"} | options
    settings.add_provider_for_devices(plugin_devices(), {name: str(value) for name, value in options.items()})
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, settings, enable_fallback=False)


def groups(session):
    """The sorted operators of each group that Ferrule took, by the host's own account."""
    parts = session.get_provider_graph_assignment_info()
    return sorted(sorted(node.op_type for node in part.get_nodes()) for part in parts if part.ep_name == NAME)
