"""Checks of one operator at a time, on both of Ferrule's own backends."""

import numpy as np
import pytest
from support import assert_close, make_model, node, run_ferrule, run_onnxruntime

import ferrule

MICROSOFT = "com.microsoft"


def single_model(op, inputs, constant=False, outputs=1, opset=22, **attributes):
    """The model and its feed. Inputs that are None are left out, and no rank is declared.

    With `constant`, every input but the first is a weight. `outputs` is a count, or names with "" for those left out.
    """
    arrays = {f"in{i}": np.asarray(array) for i, array in enumerate(inputs) if array is not None}
    names = [f"in{i}" if array is not None else "" for i, array in enumerate(inputs)]
    results = [f"out{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    feed = {"in0": arrays["in0"]} if constant else arrays
    weights = {name: array for name, array in arrays.items() if name not in feed}
    declared = {name: (array.dtype, None) for name, array in feed.items()}
    nodes = [node(op, names, results, **attributes)]
    return make_model(nodes, declared, [name for name in results if name], weights, opset), feed


def run_everywhere(op, inputs, **keywords):
    """Yields the outputs on `reference` with every input fed, then on `cpu` with weights."""
    for backend in ("reference", "cpu"):
        yield run_ferrule(*single_model(op, inputs, backend == "cpu", **keywords), backends=[backend])


def check(op, inputs, expected=None, tolerance=1e-5, **keywords):
    """Compares with `expected`, a list of arrays, or else with ONNX Runtime."""
    oracle = expected is None
    if oracle:
        expected = run_onnxruntime(*single_model(op, inputs, True, **keywords))
    for outputs in run_everywhere(op, inputs, **keywords):
        assert_close(outputs, expected, tolerance)
        assert not oracle or [each.dtype for each in outputs] == [each.dtype for each in expected]


def check_refused(op, inputs, message, **keywords):
    """It is an error, at load or when it runs, and the message matches."""
    for backend in ("reference", "cpu"):
        with pytest.raises(ferrule.Error, match=message):
            run_ferrule(*single_model(op, inputs, **keywords), backends=[backend])


def integers(dtype, *shape, low=None, high=None, seed=0):
    """Uniform over [low, high], which is the whole type unless given."""
    low, high = np.iinfo(dtype).min if low is None else low, np.iinfo(dtype).max if high is None else high
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype, endpoint=True))


def scales(*shape, around=0.02, seed=0):
    return np.asarray(around * np.random.default_rng([seed, *shape]).uniform(0.5, 1.5, shape), np.float32)


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)


def i64(*values):
    return np.array(values, np.int64)
