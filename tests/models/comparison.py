"""Ferrule's answers beside ONNX Runtime's."""

import onnxruntime
from catalogue import MODELS, fetch
from support import relative_error

import ferrule

TOLERANCE = 1e-4
# How much further from its float32 original a quantised or float16 model may be than it is under ONNX Runtime.
LOW_PRECISION_FACTOR = 1.2

OUR_OPTIONS = {"backends": ["cpu", "reference"], "compile_mode": "strict"}
# By default, ONNX Runtime's integer products saturate on CPUs without VNNI.
EXACT_MODE = {"session.x64quantprecision": "1"}


def open_ferrule(path, threads):
    return ferrule.InferenceSession(path, threads=threads, **OUR_OPTIONS)


def open_onnxruntime(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    for entry in EXACT_MODE.items():
        options.add_session_config_entry(*entry)
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def worst_error(session, oracle, feeds):
    pairs = (zip(session.run(None, feed), oracle.run(None, feed), strict=True) for feed in feeds)
    return max(relative_error(got, expected) for outputs in pairs for got, expected in outputs)


def error_and_bound(name, ours, theirs):
    """The largest relative error over every output and feed, and the most that is allowed."""
    feeds = fetch(name)[1]
    if not MODELS[name].original:
        return worst_error(ours, theirs, feeds), TOLERANCE
    original = open_onnxruntime(fetch(MODELS[name].original)[0], 1)
    return worst_error(ours, original, feeds), LOW_PRECISION_FACTOR * worst_error(theirs, original, feeds)
