"""Ferrule's answers beside ONNX Runtime's."""

import copy

import numpy as np
import onnx
import onnxruntime
import stages
from catalogue import MODELS, fetch
from support import node, relative_error

import ferrule

TOLERANCE = 1e-4
# How much further from its float32 original a float16 model may be than it is under ONNX Runtime.
FLOAT16_FACTOR = 1.2

OUR_OPTIONS = {"backends": ["cpu", "reference"], "compile_mode": "strict"}
# By default, ONNX Runtime's integer products saturate on CPUs without VNNI.
EXACT_MODE = {"session.x64quantprecision": "1"}


def open_ferrule(path, threads, **options):
    return ferrule.InferenceSession(path, threads=threads, **OUR_OPTIONS, **options)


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


def with_float16_operands(path):
    """The model with the operands of every product rounded to float16."""
    model, nodes = onnx.load(path), []
    for index, each in enumerate(model.graph.node):
        for slot in range(2) if each.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm") else ():
            narrow, wide = f"narrow_{index}_{slot}", f"wide_{index}_{slot}"
            nodes.append(node("Cast", [each.input[slot]], narrow, to=onnx.TensorProto.FLOAT16))
            nodes.append(node("Cast", narrow, wide, to=onnx.TensorProto.FLOAT))
            each.input[slot] = wide
        nodes.append(copy.copy(each))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model.SerializeToString()


def staged_error(name):
    """The largest relative error of a real, or the share of levels that differ; infinite if one is two levels away."""
    path, feeds = fetch(name)
    model = onnx.load(path)
    names = stages.rounded_values(model)
    oracle = open_onnxruntime(stages.with_outputs(model, names).SerializeToString(), 1)
    errors = []
    for feed in feeds:
        expected = oracle.run(None, feed)
        staged, given = stages.cut(model, dict(zip(names, expected[-len(names) :], strict=True)))
        pairs = list(zip(open_ferrule(staged, 2).run(None, feed | given), expected, strict=True))
        errors += [relative_error(ours, theirs) for ours, theirs in pairs if theirs.dtype.kind == "f"]
        steps = [(ours.astype(np.int16) - theirs).ravel() for ours, theirs in pairs if theirs.dtype.kind != "f"]
        steps = np.abs(np.concatenate(steps))
        errors.append(steps.mean() if steps.max() <= 1 else np.inf)
    return max(errors)


def error_and_bound(name, ours, theirs):
    """The largest error over every output and feed, and the most that is allowed."""
    model, feeds = MODELS[name], fetch(name)[1]
    if model.quantised:
        return staged_error(name), TOLERANCE
    if not model.original:
        return worst_error(ours, theirs, feeds), TOLERANCE
    original = open_onnxruntime(fetch(model.original)[0], 1)
    return worst_error(ours, original, feeds), FLOAT16_FACTOR * worst_error(theirs, original, feeds)
