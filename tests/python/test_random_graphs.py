"""`cpu` against `reference`, and `reference` against ONNX Runtime, on random graphs.

FERRULE_RANDOM_GRAPHS=FIRST:END picks the seeds, such as 0:20000.
"""

import os

import numpy as np
import onnx
import pytest
from cpu_support import guarded
from graph_builder import OPSET, size_of
from random_graphs import random_graph
from support import CPU_ISAS, make_model, open_session, run_onnxruntime

SEEDS = range(*map(int, os.environ.get("FERRULE_RANDOM_GRAPHS", "0:120").split(":")))
TOLERANCE = 2e-4


def difference(got, expected, poison=None, tolerance=TOLERANCE):
    """What is wrong with an output, or None. Errors count against its largest ordinary value."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"{got.dtype} {got.shape} instead of {expected.dtype} {expected.shape}"
    if got.dtype.kind != "f":
        return None if np.array_equal(got, expected) else "other values"
    if poison == np.inf:  # which of NaN and infinity comes of it depends on the order of the arithmetic
        got, expected = (np.where(np.isinf(each), np.nan, each) for each in (got, expected))
    margin = tolerance * max(1, size_of(expected[np.abs(expected) < 1e30]))
    wrong = ~np.isclose(got, expected, rtol=tolerance, atol=margin, equal_nan=True)
    return (
        f"{wrong.sum()} of {wrong.size} differ: {got[wrong][:3]} instead of {expected[wrong][:3]}"
        if wrong.any()
        else None
    )


def assert_same(graph, model, outputs, who):
    for info, got in zip(model.graph.output, outputs, strict=True):
        fault = difference(got, graph.values[info.name], graph.poison)
        assert not fault, f"{who}: {info.name}: {fault}\n{onnx.printer.to_text(model.graph)[-4000:]}"


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed):
    """The expected values come from `reference`, one node at a time, so they have been through no graph pass."""
    graph = random_graph(seed)
    model, ordinary = (
        graph.model(),
        all(np.isfinite(each).all() for each in graph.values.values() if each.dtype.kind == "f"),
    )
    assert_same(graph, model, open_session(model, backends=["reference"]).run(None, graph.feed), "reference")
    for isa in CPU_ISAS:
        # Winograd's method spreads a NaN over its whole tile, and is not exact on small integers.
        options = {
            "cpu_isa": isa,
            "winograd": ordinary and not graph.needs_exact_sums,
            "threads": graph.pick(1, 1, 2),
            "vnni": graph.chance(0.5),
        }
        session = open_session(model, backends=["cpu"], compile_mode=graph.pick("strict", "frozen"), **options)
        assert_same(graph, model, session.run(None, guarded(graph.feed)), isa)
        assert not any(segment["failures"] for segment in session.report()["segments"]), "cpu fell back"
    # ONNX Runtime drops NaN in Max, Relu and pooling, and refuses or leaves unwritten some empty cases.
    if ordinary and all(each.size for each in graph.values.values()):
        assert_same(graph, model, run_onnxruntime(model, graph.feed), "onnxruntime")


def retyped(graph, outputs, dtype):
    """The model and feed with every float32 rounded to float16, and then held as `dtype`."""
    factors = {each.input[2] for each in graph.nodes if each.op_type == "Resize"}

    def convert(arrays):
        chosen = {name: array for name, array in arrays.items() if array.dtype == np.float32 and name not in factors}
        return arrays | {name: array.astype(np.float16).astype(dtype) for name, array in chosen.items()}

    feed = convert(graph.feed)
    return make_model(graph.nodes, feed, outputs, convert(graph.weights), OPSET), feed


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_random_graph_in_float16(seed):
    """The tolerance allows for rounding to float16 between nodes, so this finds only gross faults."""
    graph = random_graph(seed, quantises=False)
    outputs = [each.name for each in graph.model().graph.output]
    with np.errstate(over="ignore"):
        (wide, wide_feed), (narrow, feed) = (retyped(graph, outputs, dtype) for dtype in (np.float32, np.float16))
    expected = open_session(wide, backends=["reference"]).run(None, wide_feed)
    session = open_session(narrow, backends=["cpu"], cpu_isa=graph.pick(*CPU_ISAS), winograd=False)
    for name, got, exact in zip(outputs, session.run(None, guarded(feed)), expected, strict=True):
        with np.errstate(over="ignore"):  # a result beyond float16's range is an infinity
            nearest = exact.astype(got.dtype).astype(exact.dtype)
        fault = difference(got.astype(exact.dtype), nearest, graph.poison, 0.02)
        assert not fault, f"{name}: {fault}"
