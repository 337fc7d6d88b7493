"""What the Python tests share: small models, the two runtimes to run them on, and facts about this machine."""

import functools
import importlib.util
import os
import platform
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from unsigned_weights import with_unsigned_weights

import ferrule

ROOT = Path(__file__).parents[2]
BUILD = Path(ferrule.__file__).parents[2]
CLI = Path(ferrule.__file__).parent / "bin" / "ferrule"

if worker := os.environ.get("PYTEST_XDIST_WORKER"):  # PoCL can crash when two processes compile one kernel in one cache
    os.environ.setdefault("POCL_CACHE_DIR", str(BUILD / f"pocl-{worker}"))


def node(op, inputs, outputs, **attributes):
    """`node("Add", "a b", "c")`. Names come as a list or separated by spaces; `name` and `domain` may be given."""
    inputs, outputs = (names.split() if isinstance(names, str) else names for names in (inputs, outputs))
    return helper.make_node(op, inputs, outputs, **attributes)


def value_info(name, like):
    """`like` is an array, a `(dtype, shape)` pair whose shape may hold names or be None, a TypeProto, or None."""
    if like is None:
        return helper.make_empty_tensor_value_info(name)
    if isinstance(like, onnx.TypeProto):
        return helper.make_value_info(name, like)
    dtype, shape = like if isinstance(like, tuple) else (like.dtype, like.shape)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def make_graph(nodes, inputs, outputs, weights=None, name="graph"):
    """`inputs` maps names to what `value_info` takes. So does `outputs`, or it gives the names alone."""
    if not isinstance(outputs, dict):
        outputs = dict.fromkeys(outputs.split() if isinstance(outputs, str) else outputs)
    return helper.make_graph(
        nodes,
        name,
        [value_info(*item) for item in inputs.items()],
        [value_info(*item) for item in outputs.items()],
        [numpy_helper.from_array(np.asarray(array), key) for key, array in (weights or {}).items()],
    )


def make_model(nodes, inputs, outputs, weights=None, opset=21, opsets=None):
    """A model of `make_graph`'s graph. Other domains are imported at version 1, unless `opsets` says otherwise."""
    versions = {each.domain: 1 for each in nodes} | {"": opset} | (opsets or {})
    imports = [helper.make_opsetid(*item) for item in versions.items()]
    ir_version = max(7, helper.find_min_ir_version_for(imports, ignore_unknown=True))
    return helper.make_model(make_graph(nodes, inputs, outputs, weights), opset_imports=imports, ir_version=ir_version)


def random(*shape, seed=0, dtype=np.float32):
    """Unit normal values, the same for the same shape and seed."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def open_session(model, **options):
    """One thread and `strict` unless told otherwise, so that no stand-in hides the backend under test."""
    return ferrule.InferenceSession(model, **({"threads": 1, "compile_mode": "strict"} | options))


def run_ferrule(model, feed, **options):
    return open_session(model, **options).run(None, feed)


def run_whole(backend, model, feed, **options):
    """Fails unless that backend runs every node."""
    return run_ferrule(model, feed, backends=[backend], require_full=True, **options)


def open_onnxruntime(model):
    """The model as written, with no fusions and exact integer arithmetic."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = with_unsigned_weights(model).SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def run_onnxruntime(model, feed):
    return open_onnxruntime(model).run(None, feed)


def relative_error(got, expected):
    """||got - expected|| / ||expected||; infinite if the shapes, the NaNs or the infinities differ."""
    got, expected = np.asarray(got).astype(np.float64), np.asarray(expected).astype(np.float64)
    if got.shape != expected.shape:
        return np.inf
    finite = np.isfinite(got) & np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return np.inf
    return float(np.linalg.norm(got[finite] - expected[finite]) / (np.linalg.norm(expected[finite]) or 1))


def assert_close(got, expected, tolerance=1e-5):
    """Compares two arrays, or two lists of outputs. Integers, booleans and strings must be equal."""
    if isinstance(got, list):
        for one, other in zip(got, expected, strict=True):
            assert_close(one, other, tolerance)
        return
    expected = np.asarray(expected)
    assert got.shape == expected.shape, f"shape {got.shape}, expected {expected.shape}"
    if got.dtype.kind in "biuOSU":
        np.testing.assert_array_equal(got, expected)
    else:
        error = relative_error(got, expected)
        assert error <= tolerance, f"relative error {error:.2e} is over {tolerance:.0e}"


def _cpu_isas():
    if platform.machine() == "aarch64":
        return ["portable", "neon"]
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"portable": "", "avx2": "avx2 fma", "avx512": "avx512f avx512bw avx512dq avx512vl"}
    return [isa for isa, needed in needs.items() if flags.issuperset(needed.split())]


CPU_ISAS = _cpu_isas()


def missing(reason):
    """Skips the test, or fails it where FERRULE_REQUIRE_BACKENDS=1 says that everything is installed."""
    if os.environ.get("FERRULE_REQUIRE_BACKENDS") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


_devices = functools.cache(ferrule.devices)


def require_backend(name):
    devices = [device for device in _devices() if device["backend"] == name]
    if not any(device["available"] for device in devices):
        missing(f"backend {name} is unavailable: {devices[0]['reason'] if devices else 'it was not built'}")


def require_package(name):
    if importlib.util.find_spec(name) is None:
        missing(f"the Python package {name} is not installed")


def wheel_folder(name):
    return Path(importlib.util.find_spec(name).origin).parent


def run_cli(*arguments, expect=0, **keywords):
    """Runs `ferrule ARGUMENTS`, checks its exit code, and returns the CompletedProcess with text output."""
    result = subprocess.run([CLI, *map(str, arguments)], capture_output=True, text=True, timeout=120, **keywords)
    assert result.returncode == expect, f"exit code {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result
